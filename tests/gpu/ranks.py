"""Run a test's function on ranks that have GPUs."""

import torchcrew as tc
from tests.support.ranks import on_ranks


def on_gpus(world_size, function, *args, **kwargs):
    """Like `on_ranks`, and it fails unless the ranks use CUDA and NCCL."""
    return on_ranks(world_size, _checked, function, args, kwargs)


def _checked(function, args, kwargs):
    from tests.gpu.device import assert_cuda_and_nccl

    assert_cuda_and_nccl(tc.get_device())
    return function(*args, **kwargs)
