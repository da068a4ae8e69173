import dataclasses
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from torchcrew.runtime.nested import leaves, map_leaves


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


@pytest.mark.parametrize(
    "hold",
    [
        Slotted,
        Frozen,
        torch.distributions.Exponential,
        lambda x: deque([x]),
        lambda x: SimpleNamespace(parts={"a": [Slotted(x)]}, layer=nn.Linear(1, 1), name="b"),
    ],
)
def test_tensors_are_replaced_in_a_copy_of_any_object(hold):
    value = hold(torch.tensor(1.0))
    mapped = map_leaves(lambda tensor: tensor * 2, value)
    assert type(mapped) is type(value)
    assert (leaves(value), leaves(mapped)) == ([1], [2])
    assert map_leaves(lambda tensor: tensor, value) is value


def test_objects_may_refer_to_each_other():
    first, second = SimpleNamespace(x=torch.tensor(1)), SimpleNamespace(x=torch.tensor(2))
    first.other, second.other = second, first
    mapped = map_leaves(torch.neg, [first, second])
    assert [each.x for each in mapped] == [-1, -2]
    assert mapped[0].other is mapped[1]


def test_leaves_are_those_that_mapping_reaches_in_the_same_order():
    a, b, c = torch.arange(3)
    shared, circle = [a, (), "text"], {"b": b}
    circle["itself"] = circle
    value = (shared, c, circle, Slotted(shared), c, deque([{0: a}]), nn.Linear(1, 1), None)
    reached = []
    map_leaves(lambda tensor: reached.append(tensor) or tensor, value)
    assert leaves(value) == reached == [0, 2, 1, 2, 0]
