"""Shard a model with FSDP2, so that it trains as it would under DDP."""

import copy
import dataclasses
import functools
import gc
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from torchcrew.errors import UsageError
from torchcrew.models.batchnorm import is_synchronised
from torchcrew.models.fsdp import calls
from torchcrew.models.fsdp.paths import Paths
from torchcrew.models.fsdp.sharding import Sharding
from torchcrew.models.fsdp.units import Companion, Unit
from torchcrew.models.meshes import copy_from_first
from torchcrew.models.meta import allocate
from torchcrew.models.places import Place, all_places_in, copy_attributes, places_in
from torchcrew.models.wrapped import reshard, shard_like
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.identity import get_world_size
from torchcrew.torch_private import old_fsdp
from torchcrew.torch_private.layers import batchnorm_layers, unsaved_buffers
from torchcrew.torch_private.sharding import draw_whole_tensors

_AUTOCAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
_LARGE_MATRIX = 1 << 16

_Kind = tuple[torch.dtype, bool]  # A weight's type, and whether it is gathered in a narrower one.


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a model is sharded. `options` go to fully_shard."""

    mesh: DeviceMesh
    paths: Paths
    dtype: torch.dtype | None
    mp_policy: MixedPrecisionPolicy | None
    broadcast_buffers: bool
    options: dict[str, Any]


def check_shardable(model: nn.Module, mesh: DeviceMesh) -> None:
    for name, layer in model.named_modules():
        is_sparse = isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
        if is_sparse and any(parameter.requires_grad for parameter in layer.parameters()):
            raise UsageError(
                f"FSDP cannot reduce the sparse gradients of {name or 'the model'}. Build it with "
                'sparse=False, or use strategy="ddp"'
            )
    if mesh.size() != get_world_size():
        return
    tensors = {place.name: place.get() for place in all_places_in(model)}
    first, *others = all_gather({name: (t.shape, t.dtype) for name, t in tensors.items()})
    for rank, other in enumerate(others, 1):
        if different := sorted(dict(first.items() ^ other.items())):
            raise UsageError(
                f"The model on rank {rank} differs from rank 0's in {', '.join(different)}. "
                "Build the same model on every rank"
            )


def shard_model(
    model: nn.Module,
    blocks: list[nn.Module],
    mesh: DeviceMesh,
    dtype: torch.dtype | None,
    *,
    broadcast_buffers: bool = True,
    static_graph: bool = False,
    mp_policy: MixedPrecisionPolicy | None = None,
    **options: Any,
) -> None:
    """Shard `blocks` and then the rest of `model`, in place. `options` go to fully_shard."""
    old_fsdp.gather_for_recomputation()
    old_fsdp.average_by_summing()
    if mesh.device_type == "cpu":
        old_fsdp.enable_on_cpu()
        draw_whole_tensors()
    paths = Paths(mesh, static_graph)
    settings = Settings(mesh, paths, dtype, mp_policy, broadcast_buffers, options)
    tensors = [*model.parameters(), *model.buffers()]
    inner = list(dict.fromkeys(t.device_mesh for t in tensors if isinstance(t, DTensor)))
    del tensors  # Each whole weight is freed once it is sharded.
    prepare = functools.partial(_start_alike, mesh, inner)
    prepare(places_in(model, buffers=True))
    with _optimizers_follow(model):
        _shard(model, blocks, settings, prepare)


def _shard(
    model: nn.Module,
    blocks: list[nn.Module],
    settings: Settings,
    prepare: Callable[[list[Place]], None],
) -> None:
    """`prepare` gets the parameters just before they are sharded, a unit at a time."""
    mesh = settings.mesh
    units = {
        module: Unit(name or "the model", module, [])
        for name, module in model.named_modules()
        if module is model or module in blocks
    }
    unit_of = dict(_nearest_units(model, units[model], units))
    ignored = set(map(id, settings.options.get("ignored_params") or ()))
    places = [place for place in places_in(model) if id(place.get()) not in ignored]
    scalars = [place for place in places if not place.get().dim()]
    for place in places:
        if place.get().dim():
            unit_of[place.holders[0][0]].places.append(place)
    kinds, companions = _split_by_kind(list(units.values()), settings)

    prepare(scalars)
    for scalar in (place.get() for place in scalars):
        scalar.data = scalar.data if scalar.is_meta else scalar.data.to(mesh.device_type)
    with ExitStack() as stack:
        _hide(scalars, stack)
        if isinstance(model, nn.ModuleList | nn.ModuleDict):  # FSDP refuses these.
            stack.callback(setattr, model, "__class__", type(model))
            model.__class__ = nn.Module  # type: ignore[assignment]
        for unit in [*companions, *(units[block] for block in blocks), units[model]]:
            prepare(unit.places)
            unit.shard(mesh=mesh, mp_policy=_policy(kinds.get(unit), settings), **settings.options)
            if unit in companions:
                _hide(unit.places, stack)
    for module, unit in unit_of.items():
        calls.intercept_calls(module, unit)
        vars(module)["__deepcopy__"] = functools.partial(_copy, module)
    before_pass = _buffer_broadcast(model, mesh) if settings.broadcast_buffers else lambda: None
    sharding = Sharding([*units.values()], companions, scalars, mesh, settings.paths, before_pass)
    sharding.settings = settings


def _nearest_units(
    module: nn.Module, unit: Unit, units: dict[nn.Module, Unit]
) -> Iterator[tuple[nn.Module, Unit]]:
    """Each module that has parameters inside it, with the innermost unit around it."""
    yield module, unit
    for child in module.children():
        if next(child.parameters(), None) is not None:
            unit.has_inner |= child in units
            yield from _nearest_units(child, units.get(child, unit), units)


def _split_by_kind(
    units: list[Unit], settings: Settings
) -> tuple[dict[Unit, _Kind], list[Companion]]:
    """Leave each unit the kind of weights that it has most of, and move the rest to companions."""
    main: dict[Unit, _Kind] = {}
    others: dict[_Kind, list[Place]] = {}
    for unit in units:
        floats = [place for place in unit.places if place.get().is_floating_point()]
        kinds = {place: (place.get().dtype, _is_narrowed(place, settings)) for place in floats}
        sizes: Counter[_Kind] = Counter()
        for place, kind in kinds.items():
            sizes[kind] += place.get().numel()
        for place, kind in kinds.items():
            if kind != main.setdefault(unit, sizes.most_common(1)[0][0]):
                unit.places.remove(place)
                others.setdefault(kind, []).append(place)
    companions = {Companion(f"the {kind[0]} weights", others[kind]): kind for kind in others}
    return main | companions, list(companions)


def _is_narrowed(place: Place, settings: Settings) -> bool:
    layers, weight = [module for module, _ in place.holders], place.get()
    if settings.mp_policy:
        # BatchNorm refuses weights of another type than its running statistics.
        return bool(settings.mp_policy.param_dtype) and layers[0] not in batchnorm_layers(layers[0])
    # Autocast alone would keep a whole 16-bit copy of every matrix until backward. What it does
    # not cast, such as a norm's gain or a table of angles, may need all its digits.
    if not settings.dtype or weight.dtype == torch.float64:
        return False
    if any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers):
        return False
    is_large = weight.dim() > 1 and weight.numel() >= _LARGE_MATRIX
    return is_large or all(isinstance(layer, _AUTOCAST_LAYERS) for layer in layers)


def _policy(kind: _Kind | None, settings: Settings) -> MixedPrecisionPolicy:
    is_narrowed, asked = kind is not None and kind[1], settings.mp_policy
    if asked:
        gathered, reduced = asked.param_dtype if is_narrowed else None, asked.reduce_dtype
    else:
        gathered, reduced = (settings.dtype, torch.float32) if is_narrowed else (None, None)
    return MixedPrecisionPolicy(gathered, reduced, cast_forward_inputs=False)


def _hide(places: list[Place], stack: ExitStack) -> None:
    """Keep fully_shard from finding these parameters."""
    for place in places:
        stack.callback(place.put, place.get())
        place.put(None)


@torch.no_grad()
def _start_alike(mesh: DeviceMesh, inner: list[DeviceMesh], places: list[Place]) -> None:
    """Take the first rank's values, also for what this rank has on the meta device."""
    if not places:
        return
    is_meta = torch.tensor([place.get().is_meta for place in places], device="cpu")
    copy_from_first([is_meta], mesh)
    tensors: list[Tensor] = []
    for place, stays_meta in zip(places, is_meta.tolist(), strict=True):
        if not stays_meta:
            allocate(place, mesh.device_type)
            tensors.append(place.get())
        elif not place.get().is_meta:
            place.refill(torch.empty_like(place.get(), device="meta"))
        if isinstance(place.get(), nn.Parameter) and not place.get().is_contiguous():
            place.get().data = place.get().contiguous()  # FSDP refuses channels_last.
    plain = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
    split = [tensor.to_local() for tensor in tensors if isinstance(tensor, DTensor)]
    # Tensor parallelism assumes that what it did not split is equal on its ranks.
    for inner_mesh in inner:
        copy_from_first(plain, inner_mesh)
    copy_from_first(plain + split, mesh)


@contextmanager
def _optimizers_follow(model: nn.Module) -> Iterator[None]:
    """FSDP replaces the parameters, so an optimizer built before it would train nothing."""
    places = {id(place.get()): place for place in places_in(model)}
    held = [
        (found, group["params"], index, places[id(parameter)])
        for found in _all_optimizers()  # A parameter does not know its optimizers.
        for group in vars(found).get("param_groups", ())
        for index, parameter in enumerate(group["params"])
        if id(parameter) in places
    ]
    yield
    for optimizer, parameters, index, place in held:
        state, shard = optimizer.state.pop(parameters[index], {}), place.get()
        parameters[index] = shard
        for key, value in state.items():
            is_alike = isinstance(value, Tensor) and value.shape == shard.shape
            optimizer.state[shard][key] = shard_like(value, shard) if is_alike else value


def _all_optimizers() -> list[Any]:
    """Not from a list of all objects: older torch warns if Gloo frees a tensor that is in one."""
    kinds: list[type] = [Optimizer]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]


def _buffer_broadcast(model: nn.Module, mesh: DeviceMesh) -> Callable[[], None]:
    """As under DDP, each forward pass starts from the first rank's buffers."""
    owned = [
        (module, name)
        for module in model.modules()
        for name, _ in module.named_buffers(recurse=False)
        if name not in unsaved_buffers(module) and not is_synchronised(module)
    ]

    def broadcast() -> None:
        buffers = [getattr(module, name) for module, name in owned]
        copy_from_first((b for b in buffers if type(b) is Tensor), mesh)

    return broadcast


def _copy(model: Any, memo: dict[int, Any]) -> nn.Module:
    """The deep copy of a sharded model, or of a part of one: a model that is sharded alike.

    It needs no other rank.
    """
    sharding = model.torchcrew_unit.sharding
    reshard(model)
    for shard in (each for each in model.parameters() if id(each) not in memo):
        memo[id(shard)] = nn.Parameter(shard.detach().clone(), shard.requires_grad)
        copy_attributes(memo[id(shard)], shard)
    blanks = {
        id(memo[id(place.get())]): blank
        for unit in [*sharding.units, *sharding.companions]
        for place, blank in zip(unit.places, unit.blanks, strict=True)
        if id(place.get()) in memo
    }
    with as_plain(model):
        twin: nn.Module = copy.deepcopy(model, memo)
    inside = set(model.modules()) - {model}
    blocks = [memo[id(unit.module)] for unit in reversed(sharding.units) if unit.module in inside]
    with ExitStack() as stack:  # FSDP takes the shards that it finds at the first call.
        for place in places_in(twin):
            if (blank := blanks.get(id(place.get()))) is not None:
                stack.callback(place.put, place.get())
                place.put(nn.Parameter(blank, place.get().requires_grad))
        _shard(twin, blocks, sharding.settings, lambda places: None)
    return twin


@contextmanager
def as_plain(model: nn.Module) -> Iterator[None]:
    """For a moment, take away the classes, hooks and attributes that sharding has added."""

    def is_added(hook: object) -> bool:
        home = getattr(hook, "__module__", None) or ""
        return home == calls.__name__ or home.startswith("torch.distributed.fsdp")

    added = "torchcrew_unit", "__deepcopy__", "__composable_api"
    saved = {module: (type(module), dict(vars(module))) for module in model.modules()}
    try:
        for module, (_, members) in saved.items():
            module.__class__ = calls.plain_class(module)
            for name, value in members.items():
                if name.startswith(added):
                    del vars(module)[name]
                elif name.endswith("_hooks") and isinstance(value, OrderedDict):
                    kept = {key: hook for key, hook in value.items() if not is_added(hook)}
                    vars(module)[name] = OrderedDict(kept) if len(kept) < len(value) else value
        yield
    finally:
        for module, (kind, members) in saved.items():
            module.__class__ = kind
            vars(module).update(members)
