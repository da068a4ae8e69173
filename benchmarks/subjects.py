"""The scripts that the launch benchmarks watch. The first argument names one."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from five_steps import train

RANK = int(os.environ["RANK"])


def hold():
    dist.init_process_group("gloo")
    _model = train()
    dist.barrier()
    if RANK == 0:
        print("holding")
    time.sleep(600)


def fail_once():
    """Prints the time of the failure, and that of the next attempt's first steps."""
    attempt, size = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["WORLD_SIZE"])
    # torchrun keeps its store between attempts, and the old keys would mislead the new ranks.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(attempt, store), rank=RANK, world_size=size
    )
    _model = train()
    if RANK == 1:
        print(time.time())
        if attempt == "0":
            raise ValueError("bad batch")
    dist.barrier()
    os._exit(0)


def fail_among_the_deaf():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.init_process_group("gloo")
    dist.barrier()
    if RANK == 1:
        print(time.time())
        raise ValueError("bad batch")
    time.sleep(600)


def steady():
    """Prints a line when its steps have become steady, and one after the last."""
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
    batch = torch.randn(256, 512)
    for step in range(int(sys.argv[2])):
        model(batch).sum().backward()
        if step == 20 and RANK == 0:
            print("steady")
    if RANK == 0:
        print("done")
    time.sleep(0.5)  # For the reading of this process's clocks.
    os._exit(0)


def flood():
    for _ in range(int(sys.argv[2])):
        print("x" * 199)
    print("flooded")
    time.sleep(600)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
