"""Print the benchmark tables. Each ratio comes from one run on this machine."""

import argparse
from importlib import import_module
from pathlib import Path

from benchmarks.measure import DATA

# Each table's module and function, and the option that it takes. Only those that run are imported.
TABLES = {
    "sparse": ("layers", "sparse_rows", None),
    "specialists": ("specialists", "rows", None),
    "structures": ("layers", "structure_rows", None),
    "batches": ("batches", "rows", "device"),
    "doors": ("batches", "door_rows", "device"),
    "completion": ("large", "completion_rows", None),
    "large": ("large", "door_rows", None),
    "imaging": ("large", "imaging_rows", None),
    "inference": ("inference", "main", None),
    "altest": ("responses", "loop_rows", None),
    "tuning": ("tuning", "rows", None),
    "folds": ("tuning", "fold_rows", None),
    "digits": ("tuning", "digits_rows", None),
    "geometry": ("geometry", "rows", None),
    "survey": ("survey", "rows", "data"),
    "operators": ("survey", "operator_rows", None),
    "solvers": ("survey", "solver_rows", None),
    "peers": ("peers", "rows", "data"),
    "regression": ("real_data", "regression_rows", "data"),
    "volcano": ("real_data", "completion_rows", "data"),
    "responses": ("responses", "real_rows", "data"),
}


def main() -> None:
    """Run the tables named on the command line."""
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of public data sets")
    parser.add_argument(
        "--device", help="run batches and doors on this device, with the Python on PATH"
    )
    options = parser.parse_args()
    known = ["batches", "doors"] if options.device else list(TABLES)
    if unknown := set(options.tables) - set(known):
        parser.error(f"the table {unknown.pop()!r} is not among {', '.join(known)}")
    for name in options.tables or known:
        module, function, option = TABLES[name]
        if option == "data" and not options.data.is_dir():
            print(f"\nSkipping {name}: {options.data} is absent")
            continue
        arguments = [getattr(options, option)] if option else []
        getattr(import_module(f"benchmarks.{module}"), function)(*arguments)


if __name__ == "__main__":
    main()
