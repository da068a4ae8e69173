"""Plain torch scripts whose CPU runs ahead of the GPU."""

import textwrap

_START = """\
import time, torch, torch.distributed as dist
from tests.gpu import device
from torchcrew.runtime.activity import expected_wait
device.run_ahead()
with expected_wait():  # Starting CUDA and NCCL can take longer than a test's stall timeout.
    gpu, rank = device.join(), dist.get_rank()
    x = torch.ones(2).to(gpu)
    dist.all_reduce(x)
    x.tolist()
device.assert_cuda_and_nccl(gpu)
"""


def script(place, body):
    """`body` runs after all_reduce #1, of `x`, has finished over NCCL. It has `rank` and `gpu`."""
    return place.write("job.py", _START + textwrap.dedent(body).lstrip("\n")).name
