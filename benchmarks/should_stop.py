"""What calling `should_stop()` at every step adds to a 50 ms training step.

Each rank's step is 50 ms of waiting, as for an accelerator, and ends in an all-reduce, as under
DDP. Steps take turns among three endings: nothing, `should_stop()`, and the usual hand-written
all-reduce of a flag. The time is that of the whole step on rank 0, and what is added is
the median difference within a turn. On several hosts, `should_stop()` is such an all-reduce.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist

import torchcrew as tc
from tests.support.ranks import on_ranks

STEP_SECONDS = 0.05


def _by_hand() -> bool:
    flag = torch.zeros(1)
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)


def _median_steps(rounds: int) -> list[float]:
    endings = (lambda: False, tc.should_stop, _by_hand)
    gradient = torch.zeros(1000)
    samples: list[list[float]] = [[] for _ in endings]
    tc.should_stop()
    for _ in range(rounds):
        for ending, seconds in zip(endings, samples, strict=True):
            tc.barrier()  # So that no step pays for the one before it.
            start = time.perf_counter()
            time.sleep(STEP_SECONDS)
            dist.all_reduce(gradient)
            ending()
            seconds.append(time.perf_counter() - start)
    plain = samples[0]
    added = ([b - a for a, b in zip(plain, other, strict=True)] for other in samples[1:])
    return [statistics.median(plain) + extra for extra in (0, *map(statistics.median, added))]


def measure(quick: bool = False) -> str:
    lines = [
        "| ranks | step | with `should_stop` | added | all-reduce by hand adds |",
        "|---|---|---|---|---|",
    ]
    for ranks in (2, 4):
        plain, ours, by_hand = on_ranks(ranks, _median_steps, 3 if quick else 300)[0]
        lines.append(
            f"| {ranks} | {plain * 1e3:.2f} ms | {ours * 1e3:.2f} ms | {ours / plain - 1:.2%} "
            f"| {by_hand / plain - 1:.2%} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
