"""Losses that are no plain mean over a rank's samples give one CPU process's weights."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchcrew as tc
from tests.gpu.ranks import on_gpus
from tests.support.models import assert_same, make_data, make_loader, make_net


def ignoring_a_class(logits, y, gather):
    return nn.functional.cross_entropy(logits, y, ignore_index=0)


def masked_by_hand(logits, y, gather):
    mask = y != 0
    return (nn.functional.cross_entropy(logits, y, reduction="none") * mask).sum() / mask.sum()


def contrastive(logits, y, gather):
    return (logits @ gather(logits).T).logsumexp(1).mean()


def train(model, batches, loss, gather):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches:
        optimizer.zero_grad()
        loss(model(x), y, gather).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("loss", [ignoring_a_class, masked_by_hand, contrastive])
def test_the_weights_match_one_cpu_process(loss, strategy):
    def run():
        model = tc.wrap_model(make_net().cuda(), strategy=strategy)
        train(model, make_loader(36), loss, lambda logits: torch.cat(tc.all_gather(logits)))
        return tc.full_state_dict(model)

    alone = train(make_net(), DataLoader(make_data(36), 12), loss, lambda logits: logits)
    assert_same(on_gpus(2, run)[0], alone.state_dict(), 1e-6)
