"""Small models, and the gradients that one process computes for them."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchcrew as tc

both_transports = pytest.mark.parametrize("shared", [True, False], ids=["shared", "gloo"])
gloo_only_in_integration = pytest.mark.parametrize(
    "shared", [True, pytest.param(False, marks=pytest.mark.integration)], ids=["shared", "gloo"]
)
TINY_BUCKETS = tc.BucketConfig(max_bucket_size_mb=0.0002)


def mlp(width=8, depth=3):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


class Branches(nn.Module):
    """A trunk, and heads that a call may leave out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, heads="ab"):
        x = self.trunk(x)
        return sum(getattr(self, head)(x) for head in heads)


def batch(rank=None, step=0, shape=(4, 8)):
    rank = tc.get_rank() if rank is None else rank
    return torch.randn(shape, generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(model, rank=None, step=0):
    return model(batch(rank, step)).square().mean()


def gradients_of(model):
    return {
        name: None if p.grad is None else p.grad.to_dense().clone()
        for name, p in getattr(model, "module", model).named_parameters()
    }


def expected_gradients(model, loss=loss_of, ranks=None):
    """The gradients of the mean of `loss(model, rank)` over the ranks, in one process."""
    alone = copy.deepcopy(getattr(model, "module", model))
    alone.zero_grad()
    ranks = ranks or range(tc.get_world_size())
    (sum(loss(alone, rank) for rank in ranks) / len(ranks)).backward()
    return gradients_of(alone)


def assert_step_is_right(model, loss=loss_of, ranks=None, **tolerance):
    expected = expected_gradients(model, loss, ranks)
    model.zero_grad()
    loss(model, tc.get_rank()).backward()
    torch.testing.assert_close(gradients_of(model), expected, **tolerance)


def assert_training_is_right(model, loss=loss_of, ranks=None):
    """Three steps: torch's reducer treats its first and second unlike the rest."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        assert_step_is_right(model, loss, ranks)
        optimizer.step()


def wrap(module, shared, **options):
    model = tc.DistributedDataParallel(module, shared_memory=shared, **options)
    assert model._transport() == ("shared memory" if shared else "gloo")
    return model


def reductions_so_far(model):
    """All collectives of the transport that the model uses."""
    if model._transport() == "shared memory":
        return model._shm._exchange.started
    return dist.group.WORLD._get_sequence_number_for_group()
