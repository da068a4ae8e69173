"""Loss scaling for models that compute in float16, where small gradients would round to zero."""

import functools
import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchcrew.errors import UsageError
from torchcrew.models.losses import backward, terms
from torchcrew.models.losses.backward import Roots, Run
from torchcrew.runtime.identity import get_world_size

_FIRST_SCALE = 2.0**11  # Few models overflow at it, so that few lose their first steps.
_LARGEST_SCALE = 2.0**24
_STEPS_TO_GROW = 2000


@dataclass
class _Scale:
    """The factor, which is a power of two and so changes no digit."""

    factor: float = _FIRST_SCALE
    good_steps: int = 0
    is_applied: bool = False
    awaits_step: bool = False  # Other steps may be one rank's alone.


_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_scale = _Scale()


def scale_losses_of(model: object, *, is_copy: bool = False) -> None:
    """Scale each backward pass that reaches `model`, and hand back unscaled gradients."""
    _install()
    if isinstance(model, nn.Module):
        _models.add(model)
    if not is_copy:  # One rank alone may make a copy, and the ranks' factors must stay equal.
        _scale.factor, _scale.good_steps = _FIRST_SCALE, 0


@functools.cache
def _install() -> None:
    backward.around_backward(_scaled, first=False)
    register_optimizer_step_pre_hook(_before_step)


def _scaled(roots: Roots, options: dict[str, Any], run: Run) -> None:
    is_wanted = _models and not (options.get("create_graph") or _has_own_scale(roots))
    reached, forwards = _reach(roots) if is_wanted else ({}, [])
    if not any(id(p) in reached for model in _models for p in model.parameters() if reached):
        run()
        return
    factor, covered = _scale.factor, {}

    def cover(tensors: dict[int, Tensor]) -> None:
        """Gradients that are already there must have the scale of those that are added."""
        new = [tensor for key, tensor in tensors.items() if key not in covered]
        covered.update(tensors)
        _multiply(new, factor)

    cover(reached)
    roots[:] = [(root, (torch.ones_like(root) if g is None else g) * factor) for root, g in roots]
    backward.inner_watchers.append(lambda inner: cover(_reach(inner)[0]))
    _scale.is_applied = True
    try:
        run()
    finally:
        _scale.is_applied = False
        backward.inner_watchers.pop()
        gradients = _multiply(list(covered.values()), 1 / factor)
    # Until DDP has reduced them, an overflow is known to one rank only.
    is_shared = get_world_size() == 1 or (forwards and all(each.is_synced for each in forwards))
    _scale.awaits_step |= bool(is_shared)
    if is_shared and factor > 1 and _overflowed(gradients):
        _scale.factor, _scale.good_steps = factor / 2, 0
        for gradient in gradients:
            gradient.zero_()


def _has_own_scale(roots: Roots) -> bool:
    """Whether the loss's last operation is a GradScaler's, or a large power of two."""
    node: Any = roots[0][0].grad_fn
    factor = terms.constant_of(node, "Mul") if terms.kind_of(node) == "Mul" else None
    if factor is None or (torch.is_tensor(factor) and factor.numel() != 1):
        return False
    is_scalers = getattr(factor, "dtype", None) == torch.float32
    return math.frexp(factor)[0] == 0.5 and bool(is_scalers or factor >= terms.SMALLEST_LOSS_SCALE)


def _reach(roots: Roots) -> tuple[dict[int, Tensor], list[Any]]:
    """The tensors that may get a gradient, by their id, and the forward passes on the way."""
    nodes = list(terms.walk([root.grad_fn for root, _ in roots], set()))
    forwards = list(filter(None, map(terms.mark_of, nodes)))
    tensors = [node.variable for node in nodes if hasattr(node, "variable")]
    for model in {forward.model() for forward in forwards} - {None}:
        tensors += model.parameters()  # FSDP's shards are not in the graph.
    return {id(tensor): tensor for tensor in tensors}, forwards


@torch.no_grad()
def _multiply(tensors: list[Tensor], factor: float) -> list[Tensor]:
    return [tensor.grad.mul_(factor) for tensor in tensors if tensor.grad is not None]


def _overflowed(gradients: list[Any]) -> bool:
    if not gradients:
        return False
    sharded = [gradient for gradient in gradients if hasattr(gradient, "device_mesh")]
    own = [each.to_local() if hasattr(each, "device_mesh") else each for each in gradients]
    total = torch.stack([each.sum(dtype=torch.float32).to(own[0].device) for each in own]).sum()
    for mesh in dict.fromkeys(gradient.device_mesh for gradient in sharded):
        for group in mesh.get_all_groups():
            dist.all_reduce(total, group=group)
    return not total.isfinite()


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if _scale.is_applied:
        raise UsageError(
            "With dtype=torch.float16 the gradients are scaled until backward() returns, so an "
            "optimizer cannot step inside it. Step afterwards, or use torch.bfloat16"
        )
    if not _scale.awaits_step:
        return
    _scale.good_steps, _scale.awaits_step = _scale.good_steps + 1, False
    if _scale.good_steps % _STEPS_TO_GROW == 0:
        _scale.factor = min(2 * _scale.factor, _LARGEST_SCALE)
