"""What watching for stragglers adds to a 20 ms step.

Two ranks train with torch's DDP, and each step keeps its core busy for about 20 ms. The cost is
too small to show in the difference of two runs, so it is added up instead: all CPU time of the
rank's two watching threads, as if the script stood still for it, and the time of the hook that
counts the optimizer's steps. The hub's own time, in another process, is shown beside it. The
target is under 0.5%. What asking a GPU costs is not measured.
"""

import json
import sys
import time
from pathlib import Path

from benchmarks.commands import ours, run, table

STEP_SECONDS = 0.02


def _watchers_seconds():
    from torchcrew.system.processes import WATCHER_THREAD

    threads = Path("/proc/self/task").iterdir()
    ids = [int(t.name) for t in threads if (t / "comm").read_text().strip() == WATCHER_THREAD]
    assert len(ids) == 2, "the monitor and the sampler"
    return sum(time.clock_gettime(~each << 3 | 6) for each in ids)  # Linux's clock of a thread.


def _time_the_hook():
    """The list to which the CPU time of each of its calls goes, with that of reading the clock."""
    hooks, times = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks, []
    [(key, hook)] = hooks.items()

    def timed(*args):
        start = time.thread_time()
        hook(*args)
        times.append(time.thread_time() - start)

    hooks[key] = timed
    return times


def _rank(seconds):
    import psutil
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch, hub = torch.randn(64, 256), psutil.Process().parent().parent()

    def train(steps):
        for _ in range(steps):
            end = time.perf_counter() + STEP_SECONDS
            while time.perf_counter() < end:
                batch @ model.module.weight.detach()
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def clocks():
        return time.perf_counter(), _watchers_seconds(), sum(hub.cpu_times()[:2])

    train(100)
    in_hook, before = _time_the_hook(), clocks()
    train(round(seconds / STEP_SECONDS))
    wall, threads, in_hub = (b - a for a, b in zip(before, clocks(), strict=True))
    hook = sum(in_hook) / len(in_hook) / STEP_SECONDS
    if dist.get_rank() == 0:
        print("shares", json.dumps([threads / wall, hook, in_hub / wall]))
    dist.barrier()


def measure(quick: bool = False) -> str:
    printed = run(ours(2, "-m", "benchmarks.watching", "--rank", "5" if quick else "60")).stdout
    threads, hook, hub = json.loads(printed.partition("shares")[2])
    rows = [
        (name, f"{share * STEP_SECONDS * 1e6:.0f} µs", f"{share:.2%}")
        for name, share in (
            ("the watching threads", threads),
            ("the optimizer's hook", hook),
            ("the rank in all", threads + hook),
            ("the hub, for both ranks", hub),
        )
    ]
    return table(("part", "for each step", "of 20 ms"), *rows)


if __name__ == "__main__":
    if "--rank" in sys.argv:
        _rank(float(sys.argv[-1]))
    else:
        print(measure(quick="--quick" in sys.argv))
