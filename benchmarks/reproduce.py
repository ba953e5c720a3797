"""Draw the figures of the docs, and print their tables."""

import argparse
import sys
from pathlib import Path

from benchmarks import reproduce_altest, reproduce_geometry


def main() -> None:
    """Run the experiments named on the command line; fail if one misses its bounds."""
    figures = reproduce_altest.FIGURES | reproduce_geometry.FIGURES
    parser = argparse.ArgumentParser(prog="scripts/reproduce", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(figures)}; all by default")
    folder = Path(__file__).resolve().parents[1] / "docs" / "figures"
    parser.add_argument("--out", type=Path, default=folder, help="the folder for the pictures")
    options = parser.parse_args()
    if unknown := set(options.names) - set(figures):
        parser.error(f"there is no experiment {unknown.pop()!r}")
    options.out.mkdir(parents=True, exist_ok=True)
    missed = [miss for name in options.names or figures for miss in figures[name](options.out)]
    if missed:
        sys.exit("\nOutside their bounds:\n  " + "\n  ".join(missed))


if __name__ == "__main__":
    main()
