"""A plain mean that is like the last step's is not read again, and any change in it counts."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchcrew as tc
from tests.models.test_losses import differing, of_logits, trained
from tests.support.ranks import on_ranks
from torchcrew.models.losses import terms

STEPS, BATCH, LENGTH, WORDS = 24, 4, 3, 5


def tokens(rest):
    """Whole sentences, except for one rank's in a late step. `rest` are left for the last step."""
    generator, size = torch.Generator().manual_seed(0), STEPS * BATCH + rest
    x = torch.randn(size, LENGTH, 2, generator=generator, dtype=torch.float64)
    y = torch.randint(WORDS, (size, LENGTH), generator=generator)
    y[(STEPS - 3) * BATCH - 1, 1:] = -100
    return tc.shard(DataLoader(TensorDataset(x, y), BATCH // tc.get_world_size()))


def by_a_scaled_mask(logits, y):
    mask = (y >= 0).double()
    return (logits.square().sum(-1) * (mask / mask.mean())).mean()


LOSSES = {
    "ignored": lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()),
    "chosen": lambda logits, y: logits[y >= 0].square().mean(),
    "squared": lambda logits, y: F.mse_loss(logits, torch.ones_like(logits)),
    "scaled mask": by_a_scaled_mask,
}


def _train(strategy, rest):
    weights, readings = {}, {}
    for name, loss in LOSSES.items():
        torch.manual_seed(0)
        model = tc.wrap_model(
            nn.Sequential(nn.Linear(2, WORDS), nn.Tanh()).double(), strategy=strategy
        )
        with mock.patch.object(terms, "read_loss", wraps=terms.read_loss) as read_loss:
            weights[name] = trained(model, tokens(rest), of_logits(loss))
        readings[name] = read_loss.call_count
    return weights, readings


# One sample leaves a rank with a repeat, and three divide unevenly.
@pytest.mark.parametrize(("strategy", "rest"), [("ddp", 1), ("ddp", 3), ("fsdp", 3)])
def test_a_late_change_on_one_rank_is_weighed(strategy, rest):
    weights, readings = on_ranks(2, _train, strategy, rest)[0]
    assert differing(weights, _train(strategy, rest)[0]) == {}
    assert [name for name, count in readings.items() if count > STEPS] == ["scaled mask"]
