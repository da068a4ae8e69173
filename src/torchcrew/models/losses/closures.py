"""Show an optimizer's closure the loss of the global batch."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchcrew.models.losses import exchange
from torchcrew.models.losses.curves import Number
from torchcrew.models.losses.tracing import tracer


@dataclass
class Closure:
    """What the backward passes inside an optimizer's closure have shown."""

    groups: Sequence[exchange.Group] = ()
    correction: Number = 0.0  # From this rank's loss to its part of the joined one.


running: list[Closure] = []


def _join_closure(optimizer: Any, args: Any, kwargs: Any) -> Any:
    """L-BFGS chooses its steps by the loss, so every rank must see that of the global batch."""
    if not torch.compiler.is_compiling() and tracer.is_stacked:
        tracer.leave_stack()
    if not isinstance(optimizer, torch.optim.LBFGS):
        return None
    if "closure" in kwargs:
        return args, {**kwargs, "closure": functools.partial(_joined_loss, kwargs["closure"])}
    return (args[0], *(functools.partial(_joined_loss, each) for each in args[1:])), kwargs


def _joined_loss(closure: Callable[[], Any]) -> Any:
    running.append(seen := Closure())
    try:
        loss = closure()
    finally:
        running.pop()
    if not seen.groups:
        return loss
    with torch.no_grad():
        parts, _ = exchange.gather(float(loss + seen.correction), seen.groups)
    joined = math.fsum(parts) / len(parts)
    return torch.full_like(loss, joined) if torch.is_tensor(loss) else joined


# Not with the rest: the first forward pass may be inside a step already.
register_optimizer_step_pre_hook(_join_closure)
