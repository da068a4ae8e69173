"""Prepare a model to train on all ranks."""

import inspect
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parameter import is_lazy

from torchcrew.errors import UsageError
from torchcrew.models.blocks import Layers, find_blocks
from torchcrew.models.ddp import DistributedDataParallel
from torchcrew.models.meshes import check_mesh, default_mesh, groups_of, place_in
from torchcrew.models.precision import compute_in, lower_precision
from torchcrew.models.wrapped import is_dtensor, is_sharded, require_module, unwrap
from torchcrew.runtime.devices import get_device
from torchcrew.runtime.identity import get_world_size
from torchcrew.runtime.shares import set_data_split

_STRATEGIES = ("ddp", "fsdp", "hsdp")
# One process leaves no wrapper to recognise, but should refuse what several would.
_wrapped: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def wrap_model(
    model: nn.Module,
    *,
    strategy: str = "ddp",
    sync_batchnorm: bool = True,
    dtype: torch.dtype | str | None = None,
    mesh: DeviceMesh | None = None,
    shard_layers: Layers | None = None,
    **options: Any,
) -> nn.Module:
    """Prepare `model` to train on all ranks, starting from rank 0's weights.

    Call it on every rank, use the model that it returns, and build the optimizer afterwards.
    At world size 1 it returns `model` itself.

    Args:
        strategy: "ddp" keeps a copy on each rank. "fsdp" shards weights, gradients and optimizer
            state over all ranks. "hsdp" shards within a host and copies across hosts.
        sync_batchnorm: Train BatchNorm layers on the joined batch of all ranks.
        dtype: torch.bfloat16 or torch.float16 to compute in. The weights keep their type, and
            the outputs come back as float32.
        mesh: The data-parallel ranks, if not all: `mesh["dp"]` beside tensor parallelism.
            Sharded loaders then split the data over this mesh.
        shard_layers: The classes, or class names, that FSDP gathers one at a time. By default
            it takes the repeated blocks.
        **options: Passed to DistributedDataParallel, or to torch's `fully_shard`.
    """
    _check_model(model)
    _check_options(strategy, options)
    if mesh is not None:
        check_mesh(mesh, strategy)
    compute_dtype = lower_precision(dtype)
    bare = unwrap(model)
    blocks = find_blocks(bare, shard_layers)
    device = _device_of(model) if strategy == "ddp" else get_device()
    if get_world_size() == 1:
        if strategy != "ddp" and _device_of(model).type == "cpu":
            model.to(device)  # FSDP would have moved it.
        if compute_dtype:
            compute_in(bare, compute_dtype, device.type)
    else:
        _check_ready(model, strategy)
        if strategy != "ddp" and mesh is None:
            mesh = default_mesh(strategy, device.type)
        if strategy == "ddp":
            _prepare(bare, mesh, device, sync_batchnorm, compute_dtype)
            model = _replicate(model, mesh, device, options)
        else:
            _shard(bare, blocks, mesh, sync_batchnorm, compute_dtype, options)
        set_data_split(*place_in(mesh))
    _wrapped.add(bare)
    return model


# The modules imported inside these functions load torch._dynamo or FSDP, which takes seconds
# that a single process need not spend.


def _prepare(
    model: nn.Module,
    mesh: DeviceMesh | None,
    device: torch.device,
    sync_batchnorm: bool,
    dtype: torch.dtype | None,
) -> None:
    from torchcrew.models.batchnorm import batchnorm_layers, synchronise

    for layer in batchnorm_layers(model):
        if sync_batchnorm or isinstance(layer, nn.SyncBatchNorm):
            synchronise(layer, groups_of(mesh), device.type)
    if dtype:
        compute_in(model, dtype, device.type)


def _replicate(
    model: nn.Module, mesh: DeviceMesh | None, device: torch.device, options: dict[str, Any]
) -> nn.Module:
    from torchcrew.models.weighting import weigh_by_samples

    if mesh is not None:
        options = {"process_group": mesh.get_group(), **options}
    if device.type != "cpu" and len({p.device for p in model.parameters()}) == 1:
        options = {"device_ids": [device], **options}
    replica = DistributedDataParallel(model, **options)
    weigh_by_samples(replica)
    return replica


def _shard(
    model: nn.Module,
    blocks: list[nn.Module],
    mesh: DeviceMesh | None,
    sync_batchnorm: bool,
    dtype: torch.dtype | None,
    options: dict[str, Any],
) -> None:
    from torchcrew.models.fsdp import check_shardable, shard_model
    from torchcrew.models.weighting import weigh_by_samples

    assert mesh is not None
    check_shardable(model, mesh)
    _prepare(model, mesh, torch.device(mesh.device_type), sync_batchnorm, dtype)
    shard_model(model, blocks, mesh, dtype, **options)
    weigh_by_samples(model)


def _device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), get_device())


def _check_model(model: nn.Module) -> None:
    require_module(model, "wrap_model")
    for name, module in model.named_modules():
        replicated = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        if replicated or is_sharded(module) or module in _wrapped:
            part = f"The model's layer {name!r}" if name else "The model"
            raise UsageError(
                f"{part} ({type(module).__name__}) is already wrapped. Call wrap_model once, "
                "on a newly built model"
            )


def _check_ready(model: nn.Module, strategy: str) -> None:
    if not dist.is_initialized():
        raise UsageError("wrap_model needs the other ranks: call torchcrew.setup() first")
    if lazy := [name for name, parameter in model.named_parameters() if is_lazy(parameter)]:
        raise UsageError(
            f"These lazy parameters have no shape yet: {', '.join(lazy)}. "
            "Run one batch through the model before wrap_model"
        )
    if strategy == "ddp" and any(map(is_dtensor, model.parameters())):
        raise UsageError(
            'DDP cannot hold tensor-parallel weights. Pass strategy="fsdp" and mesh=mesh["dp"]'
        )


def _check_options(strategy: str, options: dict[str, Any]) -> None:
    """Refuse at every world size what only several ranks would pass on."""
    if strategy not in _STRATEGIES:
        raise UsageError(f'Unknown strategy {strategy!r}: use "ddp", "fsdp" or "hsdp"')
    if not options:
        return
    if strategy == "ddp":
        known = {
            *inspect.signature(DistributedDataParallel).parameters,
            *inspect.signature(nn.parallel.DistributedDataParallel).parameters,
        }
    else:
        from torch.distributed.fsdp import fully_shard

        known = {*inspect.signature(fully_shard).parameters, "broadcast_buffers"}
    known -= {"module", "mesh", "args", "kwargs"}
    if unknown := sorted(options.keys() - known):
        raise UsageError(
            f"wrap_model has no option {', '.join(unknown)} for strategy {strategy!r}. "
            f"Its options are {', '.join(sorted(known))}"
        )
