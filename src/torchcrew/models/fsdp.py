"""Shard a model with FSDP2, so that it trains as it would under DDP."""

import dataclasses
import gc
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from torchcrew.errors import UsageError
from torchcrew.models.batchnorm import is_synchronised
from torchcrew.models.meshes import copy_from_first
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.groups import backends
from torchcrew.runtime.identity import get_world_size
from torchcrew.runtime.nested import map_leaves
from torchcrew.torch_private import old_fsdp
from torchcrew.torch_private.autograd import may_be_view
from torchcrew.torch_private.layers import batchnorm_layers, unsaved_buffers


def check_shardable(model: nn.Module, mesh: DeviceMesh) -> None:
    shapes = {name: tuple(tensor.shape) for name, tensor in _tensors(model)}
    if mesh.size() == get_world_size():
        first, *others = all_gather(shapes)
        for rank, other in enumerate(others, 1):
            if different := sorted(dict(first.items() ^ other.items())):
                raise UsageError(
                    f"The model on rank {rank} differs from rank 0's in {', '.join(different)}. "
                    "Build the same model on every rank"
                )
    if scalars := [name for name, parameter in model.named_parameters() if not parameter.dim()]:
        raise UsageError(
            f"FSDP cannot shard a parameter without dimensions: {', '.join(scalars)}. "
            'Give it the shape (1,), or use strategy="ddp"'
        )


def shard_model(
    model: nn.Module,
    blocks: list[nn.Module],
    mesh: DeviceMesh,
    dtype: torch.dtype | None,
    *,
    broadcast_buffers: bool = True,
    mp_policy: MixedPrecisionPolicy | None = None,
    **options: Any,
) -> None:
    """Shard `blocks` and then the rest of `model`, in place. `options` go to fully_shard."""
    if mesh.device_type == "cpu":
        old_fsdp.enable_on_cpu()
    _start_alike(model, mesh)
    _guard_earlier_optimizers(model)
    root_policy = policy = mp_policy or MixedPrecisionPolicy()
    if dtype and not mp_policy:
        # Autocast alone would keep a whole 16-bit copy of every block until backward.
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        root_policy = dataclasses.replace(policy, cast_forward_inputs=False)
        _match_norm_inputs(model, mesh.device_type)
    policies = dict.fromkeys(blocks, policy) | {model: root_policy}
    if policy.param_dtype:
        # BatchNorm refuses weights of another type than its running statistics.
        norms = {layer: MixedPrecisionPolicy() for layer in batchnorm_layers(model) if layer.affine}
        policies = norms | {unit: policies[unit] for unit in policies if unit not in norms}
    over_gloo = backends(mesh.get_group(mesh.ndim - 1)).get(mesh.device_type) == "gloo"
    for unit, unit_policy in policies.items():
        unit.register_forward_hook(_copy_views)
        fully_shard(unit, mesh=mesh, mp_policy=unit_policy, **options)
        if over_gloo:
            old_fsdp.average_by_summing(unit)
    model.register_forward_hook(_reshard_after_evaluation)
    if broadcast_buffers:
        _keep_buffers_alike(model, mesh)


def _tensors(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


@torch.no_grad()
def _start_alike(model: nn.Module, mesh: DeviceMesh) -> None:
    tensors = [tensor for _, tensor in _tensors(model) if not tensor.is_meta]
    plain = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
    split = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    # Tensor parallelism assumes that what it did not split is equal on its ranks.
    for inner_mesh in dict.fromkeys(tensor.device_mesh for tensor in split):
        copy_from_first(plain, inner_mesh)
    copy_from_first(plain + [tensor.to_local() for tensor in split], mesh)


def _guard_earlier_optimizers(model: nn.Module) -> None:
    """FSDP replaces the parameters, so an optimizer built before it would silently do nothing."""
    own = set(map(id, model.parameters()))

    def refuse(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # Only now: the script may never use it again, or may have given it the new parameters.
        if _held_by(optimizer) & (own - set(map(id, model.parameters()))):
            raise UsageError(
                f"This {type(optimizer).__name__} was built before wrap_model, and FSDP has "
                "replaced its parameters, so it would train nothing. Build it after wrap_model"
            )

    for found in gc.get_objects():  # A parameter does not know its optimizers.
        if issubclass(type(found), Optimizer) and _held_by(found) & own:
            found.register_step_pre_hook(refuse)


def _held_by(optimizer: Optimizer) -> set[int]:
    return {id(p) for group in vars(optimizer).get("param_groups", ()) for p in group["params"]}


def _keep_buffers_alike(model: nn.Module, mesh: DeviceMesh) -> None:
    """As under DDP, each forward pass starts from the first rank's buffers."""
    owned = [
        (module, name)
        for module in model.modules()
        for name, _ in module.named_buffers(recurse=False)
        if name not in unsaved_buffers(module) and not is_synchronised(module)
    ]

    @torch.compiler.disable
    def broadcast(model: nn.Module, args: Any) -> None:
        buffers = [getattr(module, name) for module, name in owned]
        copy_from_first((b for b in buffers if type(b) is torch.Tensor), mesh)

    if owned:
        model.register_forward_pre_hook(broadcast)


def _match_norm_inputs(model: nn.Module, device_type: str) -> None:
    """On CPU, autocast leaves these layers alone, and they refuse inputs wider than weights."""

    def cast(layer: nn.Module, args: Any) -> Any:
        return map_leaves(lambda tensor: tensor.to(layer.weight.dtype), args)

    for layer in model.modules() if device_type == "cpu" else ():
        if isinstance(layer, nn.LayerNorm | nn.GroupNorm) and layer.weight is not None:
            layer.register_forward_pre_hook(cast)


@torch.compiler.disable
def _copy_views(unit: nn.Module, args: Any, output: Any) -> Any:
    # An in-place operation on a view, such as ReLU(inplace=True) after a Linear, drops the hook
    # with which FSDP gathers the weights for backward.
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if tensor.requires_grad and may_be_view(tensor) else tensor

    return map_leaves(copy, output)


@torch.compiler.disable
def _reshard_after_evaluation(model: Any, args: Any, output: Any) -> None:
    # The root stays gathered for its backward. Without one, it would miss the next update.
    if not torch.is_grad_enabled():
        model.reshard()
