"""A cold launch, against torchrun.

The script is `benchmarks/five_steps.py`: five steps of plain DDP on Gloo. Each time runs from the
start of the command to its exit, and is the median of seven turns at 4 ranks, and of three
otherwise. "One import" is the time of one process that imports `torch` and `torch._dynamo` with
the collector off and exits without tearing them down. A launch finds what an earlier one has kept
of its imports, as any but a host's first does.
Memory is the proportional set size (PSS) of all processes together, after the fifth step.

The ratio to torchrun depends on the number of cores: torchrun imports torch in every rank, and
with a core for each it does so in parallel. CPU seconds show the work, whatever the cores.
"""

import sys

from benchmarks.commands import (
    FIVE_STEPS,
    HERE,
    TORCHCREW,
    interleaved,
    megabytes,
    ours,
    table,
    torchrun,
)

FLOOR = "import gc, os; gc.disable(); import torch, torch._dynamo; os._exit(0)"


def measure(quick: bool = False) -> str:
    rows, hold = [], [HERE / "subjects.py", "hold"]
    for ranks, turns in ({2: 1} if quick else {2: 3, 4: 7, 8: 3}).items():
        commands = [
            ours(ranks, FIVE_STEPS),
            torchrun(ranks, FIVE_STEPS),
            [sys.executable, "-c", FLOOR],
        ]
        (wall, cpu), (their_wall, their_cpu), (floor, _) = interleaved(commands, turns)
        memory, theirs = megabytes(ours(ranks, *hold)), megabytes(torchrun(ranks, *hold))
        rows.append(
            (
                ranks,
                f"{wall:.2f} s ({cpu:.1f} CPU s)",
                f"{their_wall:.2f} s ({their_cpu:.1f} CPU s)",
                f"{their_wall / wall:.2f}",
                f"{wall / floor:.2f}",
                f"{memory:,.0f} MB ({memory / theirs:.0%})",
                f"{theirs:,.0f} MB",
            )
        )
    heading = (
        "ranks",
        "torchcrew",
        "torchrun",
        "times as fast",
        "times one import",
        "memory",
        "torchrun's",
    )
    (helps, _), (bare, _) = interleaved([[*TORCHCREW, "--help"], [sys.executable, "-c", ""]], 30)
    return (
        f"{table(heading, *rows)}\n\n`torchcrew --help` takes {helps * 1e3:.0f} ms, which is "
        f"{helps / bare:.1f} times a bare Python start."
    )


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
