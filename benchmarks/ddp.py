"""Training steps against torch's DistributedDataParallel.

Whole steps (forward, backward and SGD) on two CPU ranks of one host, with one thread each. Copies
of a model take turns of about 0.1 s, in an order that rotates. Our class reduces through shared
memory, and "over Gloo" is with `shared_memory=False`. `wrap_model` adds the weighing of losses,
each rank's random stream and the checks. It compares the losses through Unix sockets; on several
hosts that is one more Gloo collective. The bare model does not communicate, and so is the limit.
A turn counts as long as its slower rank took. Each figure is torch's time divided by the other's in
the same round, so higher is faster: the median of the rounds, with the quartiles in brackets.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
from time import perf_counter
from unittest import mock

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

import torchcrew as tc
from benchmarks.commands import table

TURN_SECONDS = 0.1
SECONDS_PER_MODEL = 30
WARM_UP_STEPS = 10  # torch's reducer rebuilds its buckets, and ours watches the first steps.
PLAIN_BACKWARD = torch.autograd.backward


def _mlp():
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers)


def _wide():
    first, second, third = (nn.Linear(2048, 2048) for _ in range(3))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)


def _transformer():
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers)


# How to build it, and the shape of a rank's batch.
MODELS = {
    "MLP 784-256-256-10, batch 64": (_mlp, (64, 784)),
    "three 2048-wide layers, batch 32": (_wide, (32, 2048)),
    "4-layer transformer, width 256, 4 x 64 tokens": (_transformer, (4, 64, 256)),
}
WRAPPERS = {
    "torch": nn.parallel.DistributedDataParallel,
    "our class": tc.DistributedDataParallel,
    "our class over Gloo": lambda model: tc.DistributedDataParallel(model, shared_memory=False),
    "`wrap_model`": tc.wrap_model,
    "`wrap_model` over Gloo": lambda model: tc.wrap_model(model, shared_memory=False),
    "bare": lambda model: model,
}


@contextlib.contextmanager
def as_without_wrap_model():
    """It wraps backward and hooks all optimizers, which the other models must not pay for."""
    with (
        mock.patch("torch.autograd.backward", PLAIN_BACKWARD),
        mock.patch.dict(_global_optimizer_pre_hooks, clear=True),
        mock.patch.dict(_global_optimizer_post_hooks, clear=True),
    ):
        yield


def _seconds_per_step(model, optimizer, batch, is_wrapped, steps):
    with contextlib.nullcontext() if is_wrapped else as_without_wrap_model():
        tc.barrier()
        start = perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        seconds = perf_counter() - start
    return tc.all_reduce(seconds / steps, op="max")


def _race(build, shape, quick):
    """Each wrapper's seconds per step, round by round. All ranks get the same numbers."""
    torch.manual_seed(1 + tc.get_rank())
    batch, runners = torch.randn(shape), {}
    for name, wrap in WRAPPERS.items():
        torch.manual_seed(0)
        model = wrap(build())
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        runners[name] = model, optimizer, batch, "wrap_model" in name
        _seconds_per_step(*runners[name], WARM_UP_STEPS)
    if runners["our class"][0].get_overlap_stats()["transport"] != "shared memory":
        raise SystemExit("Shared memory is not available here, so there is nothing to compare")
    steps = max(2, round(TURN_SECONDS / _seconds_per_step(*runners["torch"], WARM_UP_STEPS)))
    order, times, spent = list(runners), {name: [] for name in runners}, 0.0
    while len(times["torch"]) < 2 or (spent < SECONDS_PER_MODEL and not quick):
        for name in order:
            times[name].append(_seconds_per_step(*runners[name], steps))
            spent += times[name][-1] * steps
        order.append(order.pop(0))
    return times


def _run_rank(quick):
    tc.setup(device="cpu")
    torch.set_num_threads(1)
    times = {name: _race(build, shape, quick) for name, (build, shape) in MODELS.items()}
    tc.log(json.dumps(times))


def _speed_up(times, name):
    ratios = [stock / other for stock, other in zip(times["torch"], times[name], strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def measure(quick: bool = False) -> str:
    command = [
        sys.executable,
        "-m",
        "torchcrew",
        "launch",
        "-n",
        "2",
        "-m",
        __spec__.name,
        "--rank",
    ]
    output = subprocess.check_output(
        command + ["--quick"] * quick,
        env={**os.environ, "TORCHCREW_DEVICE": "cpu"},
        text=True,
        timeout=600,
    )
    results = json.loads(output[output.index("{") : output.rindex("}") + 1])
    _, *others = WRAPPERS
    rows = [
        (
            name,
            f"{statistics.median(times['torch']) * 1e3:.1f} ms",
            *(_speed_up(times, each) for each in others),
        )
        for name, times in results.items()
    ]
    return table(("model", "torch's step", *others), *rows)


if __name__ == "__main__":
    if "--rank" in sys.argv:
        _run_rank(quick="--quick" in sys.argv)
    else:
        print(measure(quick="--quick" in sys.argv))
