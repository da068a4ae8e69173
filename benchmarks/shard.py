"""A pass over `shard(loader)`, against a DataLoader with DistributedSampler.

Two ranks draw shuffled batches of 32 and do nothing with them. The samples are tensors in memory,
so loading is as cheap as it gets and overheads show most. The loaders take 100 passes each, in
turn. The speed is the median, over those pairs, of the peer's time on rank 0 divided by ours.
"""

import statistics
import sys
from time import perf_counter

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchcrew as tc

# A name, the number of samples, their shape, and each rank's workers.
CASES = (
    ("16 numbers", 32_000, (16,), 0),
    ("3x32x32 images", 16_000, (3, 32, 32), 0),
    ("3x32x32 images", 4_000, (3, 32, 32), 1),
)


def _median_passes(size: int, shape: tuple[int, ...], workers: int, rounds: int) -> list[float]:
    data = TensorDataset(torch.ones(size, *shape), torch.arange(size))
    options = {"batch_size": 32, "num_workers": workers, "persistent_workers": workers > 0}
    sampler = DistributedSampler(data)
    loaders = [
        DataLoader(data, sampler=sampler, **options),
        tc.shard(DataLoader(data, shuffle=True, **options)),
    ]
    samples: list[list[float]] = [[], []]
    for epoch in range(rounds + 1):
        sampler.set_epoch(epoch)
        for side in (0, 1) if epoch % 2 else (1, 0):
            tc.barrier()
            start = perf_counter()
            for _ in loaders[side]:
                pass
            samples[side].append(perf_counter() - start)
    speeds = [peer / ours for peer, ours in zip(*samples, strict=True)]
    return [statistics.median(each[1:]) for each in (*samples, speeds)]


def measure(quick: bool = False) -> str:
    lines = [
        "| samples | workers | DistributedSampler | `shard` | speed |",
        "|---|---|---|---|---|",
    ]
    for name, size, shape, workers in CASES:
        run = tc.parallelize(2, backend="gloo")(_median_passes)
        peer, ours, speed = run(size // 50 if quick else size, shape, workers, 1 if quick else 100)
        lines.append(
            f"| {name} | {workers} | {peer * 1e3:.0f} ms | {ours * 1e3:.0f} ms | {speed:.2f}x |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
