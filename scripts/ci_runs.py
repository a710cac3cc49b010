"""Prints the arguments of scripts/test for each run of CI, one run to a line."""

import argparse
import sys
from pathlib import Path

from maintenance.ci import JOBS, TURNS, runs_of, turn_of


def main() -> None:
    parser = argparse.ArgumentParser(prog=".ci/run", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--all", action="store_true", help="run every test on every version, which takes three times as long"
    )
    choice.add_argument("--turn", type=int, choices=range(TURNS), metavar="N", help="default: drawn from the sources")
    options = parser.parse_args()
    if options.all:
        runs = [job.arguments for job in JOBS]
    else:
        turn = turn_of(Path(__file__).resolve().parent.parent) if options.turn is None else options.turn
        print(f"To repeat these runs on any commit: .ci/run --turn {turn}", file=sys.stderr)
        runs = runs_of(turn)
    print(*runs, sep="\n")


if __name__ == "__main__":
    main()
