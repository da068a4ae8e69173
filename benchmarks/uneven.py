"""A training script with a seeded delay, for the benchmark and the tests of stragglers.

Its steps sleep, so that many runs fit on a few cores. It takes one JSON object, with the fields
of `Case`.
"""

import itertools
import json
import random
import sys
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn


class Case(NamedTuple):
    kind: str = "balanced"  # Or load, forward, backward, moving, warm-up, evaluation, save.
    strategy: str = "ddp"  # Or fsdp, shared memory.
    rank: int = 0  # The one that is late.
    step: float = 0.1  # Seconds, without the delay.
    delay: float = 0.05
    seed: int = 0


def load():
    time.sleep(case.step * jitter.uniform(0.25, 0.35))
    if is_late("load") or is_late("moving") or is_late("warm-up"):
        time.sleep(case.delay)  # load
    return torch.randn(4, 8)


class Network(nn.Linear):
    def forward(self, x):
        time.sleep(case.step * jitter.uniform(0.6, 0.8))
        if is_late("forward"):
            time.sleep(case.delay)  # forward
        y = super().forward(x)
        y.register_hook(in_backward)
        return y


def in_backward(gradient):
    if is_late("backward"):
        time.sleep(case.delay)  # backward


def is_late(kind):
    if kind != case.kind or (kind == "warm-up" and time.monotonic() > began + 10):
        return False
    if kind == "moving":  # At each step, or after as many as 30.
        turn = step // (1, 3, 30)[case.seed % 3]
        order = random.Random(case.seed).sample(range(size), size)
        return rank == (order[turn % size] if case.seed % 3 else common.randrange(size))
    return rank == case.rank


def wrap(model):
    if case.strategy == "shared memory":
        import torchcrew as tc

        tc.setup()
        return tc.wrap_model(model)
    dist.init_process_group("gloo")
    if case.strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


if __name__ == "__main__":
    case = Case(**json.loads(sys.argv[1]))
    model = wrap(Network(8, 8))
    rank, size = dist.get_rank(), dist.get_world_size()
    common, jitter = random.Random(case.seed), random.Random(f"{case.seed} {rank}")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    every = {"evaluation": common.randint(8, 40), "save": common.randint(40, 80)}.get(case.kind)
    began = time.monotonic()
    if rank == 0:
        print("training", flush=True)
    for step in itertools.count(1):
        model(load()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if every and step % every == 0:
            if rank == 0:
                time.sleep(every * case.delay)
            if case.kind == "save":
                dist.barrier()
