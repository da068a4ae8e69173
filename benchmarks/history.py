"""What History costs.

`update` is given five 0-d tensors that have a graph. It is timed in place, after each step of a
model that is sized to take about 5 ms, so its caches are cold; the peer is the usual `.item()` on
each tensor, interleaved with it. Collectives are counted by torch's profiler on two ranks; a small
flush needs fewer, as its data fits in the exchange of sizes. For memory, one rank logs two metrics
and flushes every 1,000 steps, and its resident size is compared before and after each run.
`finalize` is timed on both of those runs: were it worse than linear, the longer would take more
than ten times as long.
"""

import contextlib
import io
import statistics
import sys
import tempfile
from time import perf_counter

import psutil
import torch
from torch import nn

import torchcrew as tc
from benchmarks.commands import table
from tests.support.ranks import on_ranks

STEP_SECONDS = 0.005


def _timed(action, *args):
    start = perf_counter()
    action(*args)
    return perf_counter() - start


def _update_cost(rounds):
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(batch):
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return {f"metric{index}": loss * index for index in range(5)}

    batch = torch.randn(128, 256)
    for _ in range(3):
        seconds = statistics.median(_timed(step, batch) for _ in range(9))
        batch = torch.randn(max(1, round(len(batch) * STEP_SECONDS / seconds)), 256)

    history, kept = tc.History(), []
    loggers = {
        "ours": lambda metrics: history.update(metrics, weight=len(batch)),
        "peer": lambda metrics: kept.append({k: v.item() for k, v in metrics.items()}),
    }
    times = {"step": [], "ours": [], "peer": []}
    for _ in range(rounds):
        for name, log in loggers.items():
            start = perf_counter()
            metrics = step(batch)
            times["step"].append(perf_counter() - start)
            times[name].append(_timed(log, metrics))
    return [statistics.median(values) for values in times.values()]


def _collectives(sizes):
    history, counts = tc.History(), []
    history.flush()
    for steps, keys in sizes:
        for _ in range(steps):
            history.update({f"metric{key}": 1.0 for key in range(keys)})
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            history.flush()
        counts.append(sum(event.name.startswith("c10d::") for event in profile.events()))
    return counts


def _long_run(steps):
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        history = tc.History(directory)
        before = psutil.Process().memory_info().rss
        for step in range(1, steps + 1):
            history.update({"loss": 1 / step, "accuracy": step % 100 / 100})
            if step % 1000 == 0:
                history.flush()
        resident = psutil.Process().memory_info().rss
        return (resident - before) / 2**20, _timed(history.finalize)


def measure(quick: bool = False) -> str:
    step, ours, peer = on_ranks(1, _update_cost, 20 if quick else 400)[0]
    sizes = [(1, 1), (100, 10), (200 if quick else 2000, 100)]
    counts = on_ranks(2, _collectives, sizes)[0]
    short, long = (1000, 10_000) if quick else (100_000, 1_000_000)
    (small, brief), (large, slow) = (on_ranks(1, _long_run, steps)[0] for steps in (short, long))
    flushes = ", ".join(f"{steps:,} x {keys}" for steps, keys in sizes)
    lengths = f"{short:,} and {long:,} steps"
    return table(
        ("what", "measured"),
        (
            f"`update` of five tensors, in a {step * 1e3:.1f} ms step",
            f"{ours * 1e6:.1f} us (`.item()` alone: {peer * 1e6:.1f} us)",
        ),
        (f"collectives in a flush of {flushes} steps x keys", ", ".join(map(str, counts))),
        (f"memory gained in {lengths}", f"{small:.0f} MB, {large:.0f} MB"),
        (f"`finalize` of {lengths}", f"{brief:.1f} s, {slow:.1f} s"),
    )


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
