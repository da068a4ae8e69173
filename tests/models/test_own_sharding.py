"""A model that the script shards itself gets the ranks' mean gradient."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import torchcrew as tc
from tests.support.ranks import on_ranks


def _gradient():
    model = torch.nn.Linear(2, 2, bias=False)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    model(torch.full((1, 2), 1.0 + tc.get_rank())).sum().backward()
    return model.weight.grad.full_tensor().tolist()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch's own FSDP needs an accelerator")
def test_gloo_averages_the_gradients():
    assert on_ranks(2, _gradient) == [[[1.5, 1.5]] * 2] * 2
