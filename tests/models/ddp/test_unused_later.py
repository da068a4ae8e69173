"""A parameter that is first left out after the steps that hooks follow."""

import torch
from torch import nn

import torchcrew as tc
from tests.support.ranks import on_ranks


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.early = nn.Linear(2, 1), nn.Linear(2, 1)

    def forward(self, x, is_early):
        return self.always(x) + self.early(x) if is_early else self.always(x)


def _train():
    model = tc.wrap_model(Branches(), shared_memory=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 12):
        optimizer.zero_grad()
        before = model.module.always.weight.tolist()
        model(torch.full((1, 2), 1.0 + tc.get_rank()), step < 11 or tc.is_main()).sum().backward()
        try:
            optimizer.step()
        except RuntimeError as error:
            return step, str(error), model.module.always.weight.tolist() == before
    return None


def test_the_optimizer_does_not_step_and_no_rank_is_left_waiting():
    first, (step, message, is_unchanged) = on_ranks(2, _train)
    assert (first, step, is_unchanged) == (None, 11, True)
    assert "early.weight, early.bias on rank 1" in message
