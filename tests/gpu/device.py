"""For use inside a rank: what a test does to its GPU, be that a card or a stand-in."""

import ctypes
import os
import sys

import torch
import torch.distributed as dist

STAND_IN = "stand_ins.kernels" in sys.modules
_CYCLES_PER_SECOND = 1.7e9


def join(**options):
    """Join over NCCL as a plain torch script does, and return this rank's GPU."""
    torch.cuda.set_device(own_gpu())
    dist.init_process_group("nccl", **options)
    return own_gpu()


def own_gpu():
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def assert_cuda_and_nccl(device):
    """`setup()` falls back to the CPU and Gloo, where most checks would pass too."""
    assert device.type == "cuda"
    assert isinstance(dist.group.WORLD._get_backend(device), dist.ProcessGroupNCCL)


def run_ahead():
    """Let the CPU run ahead of the GPU past any operator, as it always does with a card.

    The stand-in then computes no operator. Copies and collectives still give the right values.
    """
    if STAND_IN:
        sys.modules["stand_ins.kernels"].uninstall()


def keep_busy(seconds):
    """Queue a kernel that takes about this long."""
    if STAND_IN:
        ctypes.CDLL("libcudart.so.13").standInBusy(round(seconds * 1000))
    else:
        torch.cuda._sleep(round(seconds * _CYCLES_PER_SECOND))


def fail_an_assertion():
    """Queue a kernel that triggers a device-side assert."""
    if STAND_IN:
        ctypes.CDLL("libcudart.so.13").standInAssert()
    else:
        torch.zeros(2, device="cuda")[torch.full((1,), 9, device="cuda")]
