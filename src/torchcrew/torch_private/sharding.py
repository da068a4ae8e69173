"""What sharding needs of tensors, and torch does not tell publicly. This module imports torch."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_torchs_own: list[object] = []  # DTensor's __torch_function__, while ours stands in for it.


def computed_after(tensor: Tensor, other: Tensor) -> bool:
    """Whether autograd recorded `tensor` later than `other`. True if it does not tell."""
    nodes: Any = tensor.grad_fn, other.grad_fn
    if not all(hasattr(node, "_sequence_nr") for node in nodes):
        return tensor.grad_fn is not None
    return bool(nodes[0]._sequence_nr() > nodes[1]._sequence_nr())


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """What `register_hook` was given."""
    return list((getattr(tensor, "_backward_hooks", None) or {}).values())


def accumulation_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """What `register_post_accumulate_grad_hook` was given."""
    return list((getattr(tensor, "_post_accumulate_grad_hooks", None) or {}).values())


def intercept_dtensors(run: Callable[[Any, Any, Any], Any] | None) -> bool:
    """Pass each torch function on a DTensor to `run(function, args, kwargs)`, or stop doing so.

    Returns whether they were intercepted before.
    """
    kind: Any = sys.modules["torch.distributed.tensor"].DTensor
    plainly: Any = getattr(torch._C, "DisableTorchFunctionSubclass", None)
    was_on = bool(_torchs_own)

    def intercept(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with plainly():
            return run(function, args, kwargs or {})  # type: ignore[misc]

    if run and plainly and not was_on:
        _torchs_own.append(kind.__torch_function__)
        kind.__torch_function__ = classmethod(intercept)
    elif was_on and not run:
        kind.__torch_function__ = _torchs_own.pop()
    return was_on


def draw_whole_tensors() -> None:
    """Make a random fill of a sharded tensor draw what it would draw for the whole one.

    On CPU, torch lets each rank fill its shard from its own generator, so ranks that were seeded
    alike get equal shards. It warns of that, which is all that remains if this cannot be done.
    """
    from torch.distributed.tensor import DTensor, distribute_tensor

    @torch.no_grad()
    def draw(operation: Any, args: Any, kwargs: Any) -> Tensor:
        target, *rest = args
        local = target.to_local()
        if not local.is_meta:
            whole = operation(local.new_empty(target.shape), *rest, **kwargs)
            drawn = distribute_tensor(whole, target.device_mesh, target.placements)
            local.copy_(drawn.to_local())
        return target  # type: ignore[no-any-return]

    handlers = getattr(getattr(DTensor, "_op_dispatcher", None), "_custom_op_handlers", {})
    for operation in torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default:
        handlers.setdefault(operation, draw)
