"""Plain torch scripts whose CPU runs ahead of the GPU."""

import textwrap

_START = """\
import time, torch, torch.distributed as dist
from tests.gpu import device
device.run_ahead()
gpu, rank = device.join(), dist.get_rank()
device.assert_cuda_and_nccl(gpu)
x = torch.ones(2).to(gpu)
"""


def script(place, body):
    """`body` runs after the ranks have joined over NCCL, with `rank`, `gpu` and `x` at hand."""
    return place.write("job.py", _START + textwrap.dedent(body).lstrip("\n")).name
