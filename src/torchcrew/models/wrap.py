"""Prepare a model to train on all ranks."""

import inspect
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parameter import is_lazy

from torchcrew.errors import UsageError
from torchcrew.models.batchnorm import Groups, synchronise, tracking_instance_norms
from torchcrew.models.consistency.monitor import watch
from torchcrew.models.ddp.agreement import torch_shortfall
from torchcrew.models.ddp.config import group_of
from torchcrew.models.ddp.parallel import DistributedDataParallel
from torchcrew.models.encoders import keep_padding_zero
from torchcrew.models.fsdp.blocks import Layers, find_blocks
from torchcrew.models.losses.compiled import watch_compiled_code
from torchcrew.models.losses.marking import weigh_by_hooks
from torchcrew.models.meshes import check_mesh, default_mesh, groups_of, place_in
from torchcrew.models.meta import Unfilled, allocate, meta_names
from torchcrew.models.places import all_places_in
from torchcrew.models.precision import compute_in, lower_precision
from torchcrew.models.wrapped import is_dtensor, is_sharded, require_module, unit_of, unwrap
from torchcrew.runtime.devices import get_device
from torchcrew.runtime.identity import get_world_size
from torchcrew.runtime.objects import gather_by_rank
from torchcrew.runtime.rank_streams import fork_in_forward
from torchcrew.runtime.shares import set_data_split
from torchcrew.text import say_once
from torchcrew.torch_private.groups import keep
from torchcrew.torch_private.layers import batchnorm_layers

_STRATEGIES = ("ddp", "fsdp", "hsdp")
_OUR_OPTIONS = ("bucket_config", "overlap_config", "shared_memory")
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

    Call it on every rank, and use the model that it returns. At world size 1 that is `model`
    itself. Only rank 0 needs the weights: the others may build the model on the meta device.

    Args:
        strategy: "ddp" keeps a copy on each rank. "fsdp" shards weights, gradients and optimizer
            state over all ranks. "hsdp" shards within a host and copies across hosts.
        sync_batchnorm: Train BatchNorm layers on the global batch of all ranks.
        dtype: torch.bfloat16 or torch.float16 to compute in. The weights keep their type, and
            the outputs come back as float32.
        mesh: The data-parallel ranks, if not all: `mesh["dp"]` beside tensor parallelism.
            Sharded loaders then split the data over this mesh.
        shard_layers: The classes, or class names, that FSDP gathers one at a time. By default
            it takes the repeated blocks.
        **options: Passed to DistributedDataParallel, or to torch's `fully_shard`. FSDP also
            takes `broadcast_buffers` and `static_graph`.
    """
    require_module(model, "wrap_model")
    _check_options(strategy, options)
    if _is_ready_copy(model, strategy, lower_precision(dtype)) and not (options or shard_layers):
        return model
    _check_unwrapped(model)
    if mesh is not None:
        check_mesh(mesh, strategy)
    compute_dtype = lower_precision(dtype)
    bare = unwrap(model)
    blocks = find_blocks(bare, shard_layers)
    device = _device_of(model) if strategy == "ddp" else get_device()
    is_unfilled = bool(meta_names(bare))
    if get_world_size() == 1:
        if strategy != "ddp" and not is_unfilled and _device_of(model).type == "cpu":
            model.to(device)  # FSDP would have moved it.
        if compute_dtype:
            compute_in(bare, compute_dtype, device.type)
    else:
        _check_ready(model, strategy)
        if strategy != "ddp" and mesh is None:
            mesh = default_mesh(strategy, device.type)
        kind = mesh.device_type if mesh is not None and strategy != "ddp" else device.type
        changes = _Changes(bare, Groups(groups_of(mesh)), kind, sync_batchnorm, compute_dtype)
        if strategy == "ddp":
            model = _replicate(model, mesh, device, changes, options)
        else:
            _shard(bare, blocks, mesh, changes, options)
            is_unfilled = bool(meta_names(bare))  # The first rank may have had the values.
        set_data_split(*place_in(mesh))
        fork_in_forward(model)
        if get_world_size() > 1:
            watch_compiled_code()
        keep_padding_zero(model)
        watch(model, mesh, options)
    if is_unfilled:
        Unfilled(model)
    _wrapped.add(bare)
    return model


@dataclass
class _Changes:
    """What wrap_model changes in the model itself.

    The model's own pickle leaves these out. A wrapper's holds this, which makes them again.
    """

    model: nn.Module
    peers: Groups
    device_type: str
    sync_batchnorm: bool
    dtype: torch.dtype | None

    def apply(self) -> None:
        for layer in (*batchnorm_layers(self.model), *tracking_instance_norms(self.model)):
            if self.sync_batchnorm or isinstance(layer, nn.SyncBatchNorm):
                synchronise(layer, self.peers, self.device_type)
        if self.dtype:
            compute_in(self.model, self.dtype, self.device_type)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.apply()


def _replicate(
    model: nn.Module,
    mesh: DeviceMesh | None,
    device: torch.device,
    changes: _Changes,
    options: dict[str, Any],
) -> nn.Module:
    if mesh is not None:
        options = {"process_group": mesh.get_group(), **options}
    if device.type != "cpu" and {p.device for p in model.parameters() if not p.is_meta} <= {device}:
        options = {"device_ids": [device], **options}
    group = group_of(options)
    assert group is not None
    reports = gather_by_rank(group, (torch_shortfall(), meta_names(model))).values()
    shortfalls, empty = zip(*reports, strict=True)
    shortfall = next(filter(None, shortfalls), None)
    if any(empty):
        _fill_from_first(model, group, device)
    changes.apply()
    if not any(p.is_floating_point() or p.is_complex() for p in model.parameters()):
        return model  # There will never be a gradient.
    replica: nn.Module
    if shortfall:
        replica = _replicate_by_torch(model, group, options, shortfall)
    else:
        replica = DistributedDataParallel(model, **options)
        replica._weighs_samples = True
    vars(replica)["_changes"] = changes
    return replica


def _fill_from_first(model: nn.Module, group: dist.ProcessGroup, device: torch.device) -> None:
    """For what is on the meta device. DDP sends the parameters, but not always the buffers."""
    for place in all_places_in(model):
        allocate(place, device)
    for buffer in model.buffers():
        sent = buffer.to(device).contiguous()
        dist.broadcast(sent.view(-1).view(torch.uint8), dist.get_global_rank(group, 0), group)
        buffer.copy_(sent)


def _replicate_by_torch(
    model: nn.Module, group: dist.ProcessGroup, options: dict[str, Any], shortfall: str
) -> nn.Module:
    if asked := [name for name in _OUR_OPTIONS if options.get(name)]:
        raise UsageError(
            f"{shortfall}, which {asked[0]} needs. Leave that option out, or upgrade torchcrew"
        )
    if group.rank() == 0:
        say_once(
            f"{shortfall}, so wrap_model uses torch's own DistributedDataParallel. "
            "`torchcrew doctor` says what is lost"
        )
    keep(group)
    options = {name: value for name, value in options.items() if name not in _OUR_OPTIONS}
    replica = nn.parallel.DistributedDataParallel(model, **options)
    weigh_by_hooks(replica)
    return replica


def _shard(
    model: nn.Module,
    blocks: list[nn.Module],
    mesh: DeviceMesh | None,
    changes: _Changes,
    options: dict[str, Any],
) -> None:
    # Importing FSDP takes seconds, which other runs need not spend.
    from torchcrew.models.fsdp.setup import check_shardable, shard_model

    assert mesh is not None
    check_shardable(model, mesh)
    changes.apply()
    shard_model(model, blocks, mesh, changes.dtype, **options)
    weigh_by_hooks(model, changes.peers)


def _device_of(model: nn.Module) -> torch.device:
    return next((p.device for p in model.parameters() if not p.is_meta), get_device())


def forget_wrapped() -> None:
    """Let a lone process wrap its models again, as the new ranks of each @parallelize call can."""
    _wrapped.clear()


def _is_ready_copy(model: nn.Module, strategy: str, dtype: torch.dtype | None) -> bool:
    """Whether it is a deep copy of a model that was wrapped like this. One process has no such."""
    if unwrap(model) in _wrapped:
        return False
    if strategy == "ddp":
        settings = vars(model).get("_changes")
    else:
        unit = unit_of(model)
        settings = unit.sharding.settings if unit and unit is unit.sharding.units[0] else None
    return settings is not None and dtype in (None, settings.dtype)


def _check_unwrapped(model: nn.Module) -> None:
    for name, module in model.named_modules():
        replicated = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        if replicated or is_sharded(module) or module in _wrapped or unit_of(module):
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

        known = {*inspect.signature(fully_shard).parameters, "broadcast_buffers", "static_graph"}
    known -= {"module", "mesh", "args", "kwargs"}
    if unknown := sorted(options.keys() - known):
        raise UsageError(
            f"wrap_model has no option {', '.join(unknown)} for strategy {strategy!r}. "
            f"Its options are {', '.join(sorted(known))}"
        )
