"""What autograd and the compiler know and do not tell publicly. This module imports torch."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from torchcrew.torch_private.features import Feature, available

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """Keep torch.compile out of `function`.

    The public decorator imports the compiler at once, which takes seconds, and slows each call.
    A mark on the code does neither. torch 2.6 has none, but a decorator that imports it late.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        disabled: _Function = getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)
        return disabled
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True  # A traced caller must not inline it.
    return function


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends. It needs Feature.BACKWARD_CALLBACK."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    """Whether this thread is inside a node of a backward pass. It needs the same feature."""
    return torch._C._current_autograd_node() is not None


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor of which this is a view, if any. It needs Feature.VIEW_BASE."""
    return tensor._base


def may_be_view(tensor: Tensor) -> bool:
    return not available(Feature.VIEW_BASE) or base_of(tensor) is not None


def may_share_memory(tensor: Tensor) -> bool:
    return not available(Feature.STORAGE_USERS) or _users_of(tensor.untyped_storage()) > _one_user()


def sharing_memory(tensors: list[Tensor]) -> list[Tensor]:
    """Those that may share it with a tensor or an array. `numpy()` fixes a storage's size."""
    if not available(Feature.STORAGE_USERS):
        return tensors
    one, pairs = _one_user(), zip(tensors, map(Tensor.untyped_storage, tensors), strict=True)
    return [t for t, storage in pairs if _users_of(storage) > one or not storage.resizable()]


def _users_of(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


@functools.cache
def _one_user() -> int:
    tensor = torch.empty(1, device="cpu")
    return _users_of(tensor.untyped_storage())


def saved(node: Node, name: str) -> Any:
    """What `node` keeps for backward under `name`, or None."""
    return getattr(node, f"_saved_{name}", None)
