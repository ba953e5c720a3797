"""Print the benchmark tables. Each ratio comes from one run on this machine."""

import argparse
from functools import partial
from pathlib import Path

from benchmarks import inference, large, layers, real_data, responses, specialists, tuning
from benchmarks.measure import DATA


def main() -> None:
    """Run the tables named on the command line."""
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    tables = {
        "sparse": layers.sparse_rows,
        "specialists": specialists.rows,
        "structures": layers.structure_rows,
        "completion": large.completion_rows,
        "imaging": large.imaging_rows,
        "inference": inference.main,
        "altest": responses.loop_rows,
        "tuning": tuning.rows,
        "folds": partial(tuning.grid_rows, 5),
        "digits": tuning.digits_rows,
    }
    on_data = {
        "regression": real_data.regression_rows,
        "volcano": real_data.completion_rows,
        "responses": responses.real_rows,
    }
    names = [*tables, *on_data]
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of public data sets")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(names):
        parser.error(f"there is no table {unknown.pop()!r}")
    for name, table in on_data.items():
        skip = partial(print, f"\nSkipping {name}: {options.data} is absent")
        tables[name] = partial(table, options.data) if options.data.is_dir() else skip
    for name in options.tables or names:
        tables[name]()


if __name__ == "__main__":
    main()
