"""Let a sharded weight meet plain tensors, as in a penalty on the weights. torch would raise.

It costs a check in each operation on a DTensor, so it is on only while a loss may be computed.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchcrew.models.wrapped import shard_like
from torchcrew.runtime.nested import leaves, map_leaves
from torchcrew.torch_private.sharding import intercept_dtensors


def allow_mixing(allowed: bool) -> bool:
    """Switch it for the whole process. Returns whether it was on."""
    return intercept_dtensors(_run if allowed else None)


def place_gradient(shard: Any) -> None:
    """A hook. Autograd may place a gradient unlike its parameter, which optimizers refuse."""
    if shard.grad.placements != shard.placements:
        shard.grad = shard.grad.redistribute(placements=shard.placements)


def _run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return function(*args, **kwargs)
    # torch itself mixes in single numbers, but then sends DTensors back into the plain graph.
    with_grad = torch.is_grad_enabled()
    tensors = [t for t in leaves((args, kwargs)) if t.dim() or (with_grad and t.requires_grad)]
    is_mixed = len({isinstance(tensor, DTensor) for tensor in tensors}) == 2
    in_place = name == "__setitem__" or name.startswith("__i")
    in_place |= name.endswith("_") and not name.endswith("__")
    if in_place and any(isinstance(tensor, DTensor) for tensor in leaves(args[:1])):
        if is_mixed and name == "copy_":  # Other changes raise, since a copy would lose them.
            args = (args[0], shard_like(args[1].expand(args[0].shape), args[0]), *args[2:])
        return function(*args, **kwargs)
    if not is_mixed:
        try:
            return function(*args, **kwargs)
        except NotImplementedError:  # torch cannot shard every operation.
            pass
    args, kwargs = map_leaves(_whole, (args, kwargs), lambda value: isinstance(value, DTensor))
    return function(*args, **kwargs)


def _whole(shard: DTensor) -> Tensor:
    mesh = shard.device_mesh

    def average(gradient: Tensor) -> Tensor:
        mean = gradient.contiguous() / mesh.size()
        for group in mesh.get_all_groups():
            dist.all_reduce(mean, group=group)
        return mean

    whole = shard.full_tensor()
    if whole.requires_grad:
        whole.register_hook(average)
    return whole
