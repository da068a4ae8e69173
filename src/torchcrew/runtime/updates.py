"""What the optimizers have done: how many steps, and which gradients those have used."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchcrew.torch_private.autograd import untraced
from torchcrew.torch_private.gradients import version_of

# Set on the gradient itself: a reference would keep its memory, and torch refuses to convert a
# tensor that has a weak one.
_USED_AT = "torchcrew_used_at"

counts: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()
total = 0  # Unlike the sum of those, it does not fall when an optimizer is collected.

# Also those that have not ended, from the first call of autosave on.
begun: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()


@functools.cache
def watch() -> None:
    """Follow every optimizer of this process from now on."""
    register_optimizer_step_post_hook(untraced(_after_step))


def steps_begun(optimizers: Iterable[Optimizer]) -> int:
    return sum(begun.get(optimizer, 0) for optimizer in optimizers)


def is_waiting(gradient: Tensor | None) -> bool:
    """Whether there is a gradient, and no step has used it as it is now."""
    return gradient is not None and vars(gradient).get(_USED_AT) != version_of(gradient)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    global total
    total += 1
    counts[optimizer] = counts.get(optimizer, 0) + 1
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                vars(gradient)[_USED_AT] = version_of(gradient)
