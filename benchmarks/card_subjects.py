"""The scripts that card.py starts on two ranks. The first argument names one."""

import json
import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ATTEMPT = os.environ["TORCHELASTIC_RESTART_COUNT"]
TURN_SECONDS = 0.1


def _report(**result):
    if RANK == 0:
        print("result", json.dumps(result), flush=True)


def _step_once():
    """The time at which one step of plain DDP had finished on the GPU."""
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    # torchrun keeps its store between attempts, and the old keys would mislead the new ranks.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group(
        "nccl", store=dist.PrefixStore(ATTEMPT, store), rank=RANK, world_size=SIZE
    )
    model = nn.parallel.DistributedDataParallel(nn.Linear(10, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(4, 10).cuda()).square().mean().backward()
    optimizer.step()
    torch.cuda.synchronize()
    return time.time()


def _launcher_megabytes():
    """What the launcher's processes hold on the GPUs, or None if nvidia-smi cannot tell."""
    import psutil

    ranks = [None] * SIZE
    dist.all_gather_object(ranks, os.getpid())
    query = "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"
    rows = subprocess.check_output(["nvidia-smi", *query], text=True, timeout=60).splitlines()
    held = [(int(pid), size) for pid, size in (row.split(", ") for row in rows)]
    if not set(ranks) <= {pid for pid, _ in held}:
        return None
    family = psutil.Process(int(os.environ["BENCHMARK_PID"])).children(recursive=True)
    launcher = {each.pid for each in family} - set(ranks)
    return sum(int(size) for pid, size in held if pid in launcher)


def first_step():
    _report(stepped=_step_once())
    dist.destroy_process_group()


def fail_once():
    if ATTEMPT != "0":
        return first_step()
    stepped, launcher_mb = _step_once(), _launcher_megabytes()
    dist.barrier()
    _report(stepped=stepped, launcher_mb=launcher_mb, ended=time.time())
    if RANK == 0:
        raise ValueError("bad batch")
    time.sleep(600)


def _mlp():
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers)


def _transformer():
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers)


# How to build it, and the shape of a rank's batch.
MODELS = {"a small MLP": (_mlp, (64, 784)), "a 4-layer transformer": (_transformer, (4, 64, 256))}


def race():
    import torchcrew as tc

    tc.setup(device="cuda", backend="nccl")

    plain_backward = torch.autograd.backward  # wrap_model wraps it, which torch must not pay for.

    def seconds_per_step(model, optimizer, batch, steps):
        is_ours = isinstance(model, tc.DistributedDataParallel)
        backward = torch.autograd.backward if is_ours else plain_backward
        tc.synchronize()
        tc.barrier()
        began = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            backward(model(batch).square().mean())
            optimizer.step()
        tc.synchronize()
        return tc.all_reduce((time.perf_counter() - began) / steps, op="max")

    quick = "quick" in sys.argv
    wrappers = {"torch": nn.parallel.DistributedDataParallel, "torchcrew": tc.wrap_model}
    for title, (build, shape) in MODELS.items():
        batch, runners = torch.randn(shape, device=tc.get_device()), {}
        for name, wrap in wrappers.items():
            model = wrap(build().to(tc.get_device()))
            runners[name] = model, torch.optim.SGD(model.parameters(), lr=1e-3), batch
            seconds_per_step(*runners[name], 1 if quick else 20)
        steps = max(1, round(TURN_SECONDS / seconds_per_step(*runners["torch"], 1 if quick else 5)))
        times, order = {name: [] for name in runners}, list(runners)
        for _ in range(2 if quick else 50):
            for name in order:
                times[name].append(seconds_per_step(*runners[name], steps))
            order.reverse()
        _report(model=title, **times)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
