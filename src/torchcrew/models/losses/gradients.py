"""Change the gradients that pass through a loss's graph, for one backward pass."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torchcrew.errors import UsageError
from torchcrew.models.losses.terms import Term


def change_gradient(
    register: Callable[..., Any], place: int, change: Callable[[Tensor], Tensor], undo: ExitStack
) -> None:
    """`register` is a node's method for hooks, and `place` that of one of the hook's gradients."""

    def hook(gradients: Any, *_: Any) -> Any:
        if gradients[place] is None:
            return None
        return (*gradients[:place], change(gradients[place]), *gradients[place + 1 :])

    undo.callback(register(hook).remove)


def scale_terms(found: list[Term], factors: list[Any], undo: ExitStack) -> None:
    edges: dict[object, list[tuple[Term, Any]]] = {}
    for term, factor in zip(found, factors, strict=True):
        edges.setdefault((term.parent, term.node, term.output), []).append((term, factor))
    for branches in edges.values():
        term, factor = branches[0]
        if len(branches) > 1:
            factor = _scale_branches(branches, undo)
        if getattr(factor, "is_cpu", True) and factor == 1:
            continue
        node, place = term.parent or (term.node, term.output)
        register = node.register_hook if term.parent else node.register_prehook
        change_gradient(register, place, functools.partial(times, factor=factor), undo)


def _scale_branches(branches: list[tuple[Term, Any]], undo: ExitStack) -> Any:
    """The factor for a compiled loss of several terms. A stored divisor is changed instead."""
    fixed = [factor for term, factor in branches if term.stored is None]
    common, *others = fixed or [sum(factor for _, factor in branches) / len(branches)]
    if any(abs(other - common) > 1e-6 for other in others):
        raise UsageError(
            "This loss adds up means whose divisors differ between the ranks, and torch.compile "
            "has fused them, so they cannot be weighed apart. Compute the loss outside the "
            "compiled code, or return each mean by itself and add them up there"
        )
    for stored, factor in {t.stored: f for t, f in branches if t.stored is not None}.items():
        undo.callback(stored.data.copy_, stored.clone())
        ratio = torch.ones_like(stored, dtype=torch.float64) * common / factor
        stored.data.mul_(ratio.nan_to_num(1.0, 1.0))
    return common


def times(value: Tensor, factor: Any) -> Tensor:
    """A factor of 0 gives 0, also of the NaN that a rank without any token has."""
    if not torch.is_tensor(factor):
        return value * factor if factor else torch.zeros_like(value)
    return torch.where(factor == 0, 0, value * factor).to(value.dtype)
