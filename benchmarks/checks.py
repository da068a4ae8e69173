"""What the checks between ranks cost in 1,000 steps.

The transformer of the DDP benchmark trains with SGD on two CPU ranks of one host, with one thread
each. A clock runs while a rank is in a check, or in the hook that follows each optimizer step, and
so includes its waits for the other rank. The figures are those of the rank that spent most there.
"""

import functools
import sys
from time import perf_counter

import torch

import torchcrew as tc
from benchmarks.commands import table
from benchmarks.ddp import MODELS
from tests.support.ranks import on_ranks
from torchcrew.models.consistency.monitor import ModelMonitor
from torchcrew.models.consistency.optimizers import OptimizerRecord

WAYS = {
    "DDP": {},
    "DDP over Gloo": {"shared_memory": False},
    "FSDP": {"strategy": "fsdp"},
}


def _time_calls(owner, name):
    function, seconds = getattr(owner, name), []

    @functools.wraps(function)
    def timed(*args, **kwargs):
        start = perf_counter()
        function(*args, **kwargs)
        seconds.append(perf_counter() - start)

    setattr(owner, name, timed)
    return seconds


def _train(options, steps):
    checks = _time_calls(ModelMonitor, "after_reduction")
    others = (
        _time_calls(ModelMonitor, "before_forward"),
        _time_calls(OptimizerRecord, "before_step"),
    )
    ((build, shape),) = (each for name, each in MODELS.items() if "transformer" in name)
    model = tc.wrap_model(build(), **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    torch.manual_seed(tc.get_rank())
    batch, start = torch.randn(shape), perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return sum(map(sum, (checks, *others))), perf_counter() - start, len(checks)


def measure(quick: bool = False) -> str:
    rows = []
    for name, options in WAYS.items():
        spent, whole, count = max(on_ranks(2, _train, options, 8 if quick else 1000))
        cells = f"{whole:.0f} s", count, f"{spent * 1e3:.0f} ms", f"{spent / whole:.2%}"
        rows.append((name, *cells))
    return table(("strategy", "the run", "checks", "time in them", "share"), *rows)


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
