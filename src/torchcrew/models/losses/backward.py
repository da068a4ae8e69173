"""A place to stand around `loss.backward()`. torch has no hook that is shown the loss."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchcrew.torch_private.autograd import untraced

# The tensors that backward starts from, each with its gradient. A wrapper may change the list.
Roots = list[tuple[Tensor, Tensor | None]]
Run = Callable[[], None]
Wrapper = Callable[[Roots, dict[str, Any], Run], None]

_OPTIONS = ("retain_graph", "create_graph", "grad_variables", "inputs")

_wrappers: list[Wrapper] = []
_running = threading.Lock()
# Called with the roots of a backward pass inside another, as a reentrant checkpoint runs one.
inner_watchers: list[Callable[[Roots], None]] = []


def around_backward(wrapper: Wrapper, *, first: bool = True) -> None:
    """From now on, `wrapper(roots, options, run)` runs each outermost backward pass by `run()`."""
    if not _wrappers:
        ours = functools.partial(_backward, torch.autograd.backward)
        torch.autograd.backward = functools.update_wrapper(ours, torch.autograd.backward)
    _wrappers.insert(0 if first else len(_wrappers), wrapper)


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
    try:
        options = dict(zip(_OPTIONS, args, strict=False)) | kwargs

        def run() -> None:
            backward(*zip(*roots, strict=True), **options)

        for wrapper in reversed(_wrappers):
            run = functools.partial(wrapper, roots, options, run)
        return run()
    finally:
        _running.release()


def _roots(tensors: Any, gradients: Any) -> Roots:
    """Empty for anything but the usual arguments, which torch then deals with alone."""
    if isinstance(tensors, Tensor):
        if gradients is None:
            return [(tensors, None)] if tensors.grad_fn else []
        tensors = [tensors]
    if type(tensors) not in (list, tuple):
        return []
    if gradients is None or isinstance(gradients, Tensor):
        gradients = [gradients] * (len(tensors) if gradients is None else 1)
    is_usual = type(gradients) in (list, tuple) and len(gradients) == len(tensors)
    if not (is_usual and all(getattr(tensor, "grad_fn", None) for tensor in tensors)):
        return []
    return list(zip(tensors, gradients, strict=True))
