"""Running again on warm ranks, against torchrun.

The script is `benchmarks/five_steps.py` at 4 ranks: five steps of plain DDP on Gloo. `run_spmd()`
and `torchcrew run` run it on a served job, the latter timed from the start of the command to its
exit. `@parallelize` calls its training function, after one call that imports torch. Each
round runs torchrun once and each warm way five times, and the medians are compared. On a GPU,
every run also pays for the CUDA context and NCCL, which this does not show.
"""

import os
import statistics
import sys
import tempfile
from contextlib import redirect_stdout
from time import perf_counter
from unittest.mock import patch

import torchcrew as tc
from benchmarks.commands import ENV, FIVE_STEPS, TORCHCREW, run, table, timed, torchrun
from benchmarks.five_steps import train

RANKS = 4


def _seconds(action) -> float:
    start = perf_counter()
    action()
    return perf_counter() - start


def _medians(job_file: str, rounds: int, repeats: int) -> tuple[float, list[float]]:
    with tc.serve(torchrun(RANKS, FIVE_STEPS), state_path=job_file) as job:
        shell = [*TORCHCREW, "run", "--job", job_file]
        ways = (job.run_spmd, tc.parallelize(RANKS)(train), lambda: run(shell))
        for way in ways:
            way()
        theirs, ours = [], []
        for _ in range(rounds):
            theirs.append(timed(torchrun(RANKS, FIVE_STEPS))[0])
            ours += [[_seconds(way) for way in ways] for _ in range(repeats)]
    return statistics.median(theirs), [statistics.median(own) for own in zip(*ours, strict=True)]


def measure(quick: bool = False) -> str:
    with (
        tempfile.TemporaryDirectory() as folder,
        open(os.devnull, "w") as nowhere,
        redirect_stdout(nowhere),
        patch.dict(os.environ, ENV, clear=True),  # One environment, so that one template serves.
    ):
        theirs, ours = _medians(os.path.join(folder, "job.json"), *((1, 1) if quick else (4, 5)))
    names = (
        "a warm `run_spmd()`",
        "a second `@parallelize` call",
        "`torchcrew run` from the shell",
    )
    rows = [
        (name, f"{seconds:.3f} s", f"{theirs:.2f} s", f"{theirs / seconds:.1f}")
        for name, seconds in zip(names, ours, strict=True)
    ]
    return table(("way", "torchcrew", "torchrun", "times as fast"), *rows)


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
