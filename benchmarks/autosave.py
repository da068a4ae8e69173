"""What `autosave` costs, in a call that does not save and over a run.

The transformer of the DDP benchmark trains with AdamW on two CPU ranks, with one thread each, and
calls `autosave(step)` after every step until the clock has brought three saves, into the temporary
directory. A step and a call that does not save are mean times. The share of the run is the time of
the second and third saves, in the call and in the writing thread, over the time from the first
save to the third. The figures are those of the rank whose calls took longest.
"""

import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import torch

import torchcrew as tc
from benchmarks.commands import table
from benchmarks.ddp import MODELS
from tests.support.ranks import on_ranks
from torchcrew.checkpoint import autosave, saving

SAVES = 3


def _train(folder, strategy, quick):
    if quick:
        autosave.FIRST_SECONDS, autosave.MOST_SECONDS = 2, 10
    ((build, shape),) = (each for name, each in MODELS.items() if "transformer" in name)
    model = tc.wrap_model(build(), strategy=strategy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.manual_seed(tc.get_rank())
    batch, began = torch.randn(shape), perf_counter()
    checkpointer = tc.Checkpointer(folder, model=model, optimizer=optimizer)
    steps, calls, saves = [], [], {}  # By its thread: a save's start, and its time in the call.
    while len(saves) < SAVES:
        start = perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        steps.append((called := perf_counter()) - start)
        checkpointer.autosave(len(steps))
        seconds = perf_counter() - called
        if (thread := saving.background_save(folder)) and thread not in saves:
            saves[thread] = called, seconds
        else:
            calls.append(seconds)
    checkpointer.steps()  # Waits for the last save.
    first, *_, last = (start for start, _ in saves.values())
    cost = statistics.mean([seconds + each.seconds for each, (_, seconds) in saves.items()][1:])
    apart = (last - first) / (SAVES - 1)
    return statistics.mean(calls), statistics.mean(steps), first - began, cost, apart


def measure(quick: bool = False) -> str:
    rows = []
    for strategy in ("ddp", "fsdp"):
        with tempfile.TemporaryDirectory() as folder:
            figures = on_ranks(2, _train, Path(folder).resolve(), strategy, quick)
        call, step, first, cost, apart = max(figures)
        a_call = f"{step * 1e3:.0f} ms", f"{call * 1e3:.2f} ms", f"{call / step:.2%}"
        a_run = f"{first:.0f} s", f"{cost * 1e3:.0f} ms each {apart:.0f} s", f"{cost / apart:.2%}"
        rows.append((strategy.upper(), *a_call, *a_run))
    of_a_call = "a step", "a call that does not save", "share of a step"
    return table(("strategy", *of_a_call, "first save", "later saves", "share of the run"), *rows)


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
