"""A place to stand around `loss.backward()`. torch has no hook that is shown the loss."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from torchcrew.torch_private.autograd import untraced

# The tensors that backward starts from, each with its gradient. A context may change the list.
Roots = list[tuple[Tensor, Tensor | None]]
Context = Callable[[Roots, dict[str, Any]], AbstractContextManager[None]]

_OPTIONS = ("retain_graph", "create_graph", "grad_variables", "inputs")

_contexts: list[Context] = []
_running = threading.Lock()
# Called with the roots of a backward pass inside another, as a reentrant checkpoint runs one.
inner_watchers: list[Callable[[Roots], None]] = []


def around_backward(context: Context, *, first: bool = True) -> None:
    """Run every outermost backward pass inside `context(roots, options)`, from now on."""
    if not _contexts:
        wrapper = functools.partial(_backward, torch.autograd.backward)
        torch.autograd.backward = functools.update_wrapper(wrapper, torch.autograd.backward)
    _contexts.insert(0 if first else len(_contexts), context)


def is_running() -> bool:
    return _running.locked()


@untraced
def _backward(
    backward: Callable[..., None], tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
) -> None:
    roots = _roots(tensors, grad_tensors)
    if not roots or not _running.acquire(blocking=False):
        for watcher in inner_watchers:
            watcher(roots)
        return backward(tensors, grad_tensors, *args, **kwargs)
    with ExitStack() as stack:
        stack.callback(_running.release)
        options = dict(zip(_OPTIONS, args, strict=False)) | kwargs
        for context in _contexts:
            stack.enter_context(context(roots, options))
        return backward(*zip(*roots, strict=True), **options)


def _roots(tensors: Any, gradients: Any) -> Roots:
    """Empty for anything but the usual arguments, which torch then deals with alone."""
    tensors = [tensors] if isinstance(tensors, Tensor) else tensors
    if type(tensors) not in (list, tuple):
        return []
    if gradients is None or isinstance(gradients, Tensor):
        gradients = [gradients] * (len(tensors) if gradients is None else 1)
    is_usual = type(gradients) in (list, tuple) and len(gradients) == len(tensors)
    if not (is_usual and all(getattr(tensor, "grad_fn", None) for tensor in tensors)):
        return []
    return list(zip(tensors, gradients, strict=True))
