"""Compare seeded compositions with one plain process: `python -m tests.differential 0:2000`."""

import argparse
import os
import sys

from tests.differential.comparison import diverges, faults_of, report
from tests.differential.compositions import compose, simpler

_AT_ONCE = 250


def _seeds(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def _shrunk(c, fault):
    """A composition that fails too, and passes with any one thing less."""
    while faults := faults_of(simpler(c) or [c]):
        if c in faults:
            break
        c, fault = next(iter(faults.items()))
    return c, fault


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=_seeds, help="a seed, or FIRST:END")
    parser.add_argument("--shrink", action="store_true", help="simplify what fails")
    arguments = parser.parse_args()
    os.environ["TORCHCREW_DEVICE"] = "cpu"
    compositions = [compose(seed) for seeds in arguments.seeds for seed in seeds]
    passed, failed = set(), 0
    for start in range(0, len(compositions), _AT_ONCE):
        lot = compositions[start : start + _AT_ONCE]
        faults = faults_of(lot)
        passed |= {str(c) for c in lot if c not in faults}
        for c, fault in faults.items():
            if diverges(c):
                print(f"Seed {c.seed} diverges in one process too, and is left out")
                continue
            failed += 1
            print(report(*_shrunk(c, fault) if arguments.shrink else (c, fault)))
        print(f"{len(passed)} distinct compositions pass, and {failed} fail", flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
