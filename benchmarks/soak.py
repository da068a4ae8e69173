"""Launches in a row.

Cold launches of the five-step script at four ranks. One that takes a minute counts as a hang.
After each, the process table and the socket folder are searched for what it has left.
"""

import subprocess
import sys
import tempfile

from benchmarks.commands import FIVE_STEPS, ours, table
from tests.support.commands import Workplace


def measure(quick: bool = False) -> str:
    launches, hangs, failures, leftovers = 3 if quick else 200, 0, 0, 0
    for _ in range(launches):
        place = Workplace(tempfile.gettempdir())
        try:
            done = place.execute(ours(4, FIVE_STEPS), timeout=60)
            failures += bool(done.returncode or done.stderr or "loss" not in done.stdout)
            leftovers += len([*place.processes(), *place.sockets.iterdir()])
        except subprocess.TimeoutExpired:
            hangs += 1
        place.close()
    return table(
        ("launches", "hangs", "failures", "leftovers"), (launches, hangs, failures, leftovers)
    )


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
