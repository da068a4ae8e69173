"""A step leaves no tensor or graph to the cycle collector, and revives none that is being freed."""

import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import Node

import torchcrew as tc
from tests.support.models import make_loader, make_net
from tests.support.ranks import on_ranks

LOSSES = {
    "mean": F.cross_entropy,
    "root": lambda logits, y: logits.square().mean().sqrt(),
    "masked": lambda logits, y: (logits[:, 0] * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
    "dice": lambda logits, y: (logits[:, 0].sigmoid() * y).sum() / (logits.sigmoid().sum() + 1),
}


def _left_to_the_collector(options):
    found = {}
    for name, loss in LOSSES.items():
        model, loader = tc.wrap_model(make_net(), **options), make_loader(12 + 5)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in loader:
            gc.collect()
            gc.set_debug(gc.DEBUG_SAVEALL)
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
            gc.collect()
            gc.set_debug(0)
        found[name] = [type(each) for each in gc.garbage if isinstance(each, torch.Tensor | Node)]
        gc.garbage.clear()
    return {name: [each.__name__ for each in kinds] for name, kinds in found.items() if kinds}


@pytest.mark.parametrize("options", [{}, {"shared_memory": False}], ids=str)
def test_even_and_uneven_steps_leave_nothing(options):
    assert on_ranks(2, _left_to_the_collector, options) == [{}, {}]


def _revived_tensors():
    """torch calls this method for each tensor that it takes from a weak reference."""
    model, x, y = tc.wrap_model(make_net()), *next(iter(make_loader(12)))
    loss, revived = F.cross_entropy(logits := model(x), y), []
    with mock.patch.object(torch.Tensor, "_fix_weakref", lambda each: revived.append(id(each))):
        loss.backward()
    return id(logits) in revived


def test_backward_revives_no_tensor_that_gloo_may_be_freeing():
    assert on_ranks(2, _revived_tensors) == [False, False]
