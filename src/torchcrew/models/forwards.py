"""Replacing a module's forward in place."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import nn


class Replacement(functools.partial[Any]):
    """A forward that stands in for another. A copy of the module keeps it.

    A pickle holds the other one, so that it opens without torchcrew.
    """

    __wrapped__: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        original, args = copy.deepcopy((self.__wrapped__, self.args), memo)
        return self.of(original, self.func, *args)

    @classmethod
    def of(cls, original: Callable[..., Any], function: Any, *args: Any) -> Callable[..., Any]:
        # Hugging Face's generate() reads the signature of forward.
        return functools.update_wrapper(cls(function, *args), original, updated=())


def replace_forward(module: nn.Module, function: Callable[..., Any], *args: Any) -> None:
    """Make `module` call `function(*args, ...)` in place of its forward."""
    module.forward = Replacement.of(module.forward, function, *args)


def is_replaced(module: nn.Module, function: Callable[..., Any]) -> bool:
    """Whether `function` is among the replacements of the module's forward."""
    forward = vars(module).get("forward")
    while forward is not None and getattr(forward, "func", None) is not function:
        forward = getattr(forward, "__wrapped__", None)
    return forward is not None
