"""Make every way of calling a sharded model work: its forward, its layers and its methods."""

import functools
import inspect
import math
import time
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.rnn import PackedSequence

from torchcrew.errors import UsageError
from torchcrew.models.forwards import is_replaced
from torchcrew.models.fsdp.sharding import is_recomputing
from torchcrew.models.fsdp.units import Unit
from torchcrew.models.losses import marking
from torchcrew.models.losses.tracing import tracer
from torchcrew.models.precision import autocast_forward
from torchcrew.models.wrapped import full_state_dict, shard_like
from torchcrew.runtime import rank_streams
from torchcrew.runtime.nested import map_leaves

_ARRIVAL_SECONDS = 15


def intercept_calls(module: nn.Module, unit: Unit) -> None:
    """Open `unit` whenever `module`, which is its own or a layer inside that, is called."""
    vars(module)["torchcrew_unit"] = unit
    unit.layers.append(module)
    is_own = module is unit.module
    before, after = (_before, _after) if is_own else (_before_layer, _after_layer)
    module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
    module.register_forward_hook(after, always_call=True)
    module.register_load_state_dict_pre_hook(_take_shards)
    if is_own:
        module.__class__ = _sharded_class(plain_class(module))


def plain_class(module: nn.Module) -> type:
    return type(module).__mro__[2] if isinstance(module, FSDPModule) else type(module)


# These two do nothing in an ordinary forward pass, and torch.compile can see that.
def _before_layer(layer: Any, args: Any, kwargs: Any) -> Any:
    return None if layer.torchcrew_unit.in_own_call else _before(layer, args, kwargs)


def _after_layer(layer: Any, args: Any, output: Any) -> Any:
    return None if layer.torchcrew_unit.in_own_call else _after(layer, args, output)


@torch.compiler.disable
def _before(module: Any, args: Any, kwargs: Any) -> Any:
    unit = module.torchcrew_unit
    if unit.depth:
        unit.depth += 1
        return None
    sharding, inputs = unit.sharding, (args, kwargs)
    is_outermost, settings = not sharding.calls, sharding.settings
    if is_outermost and sharding.mesh.device_type != "cpu":
        inputs = _to_device(inputs, sharding.mesh.device_type)
    if settings.mp_policy and settings.mp_policy.cast_forward_inputs:
        inputs = _cast(inputs, settings.mp_policy.param_dtype)
    stands_in = is_outermost and _stands_in(module)
    if stands_in and not sharding.in_pass:
        marking.before_forward(sharding.units[0].module, *inputs)
    elif stands_in:
        tracer.enter_next_layer()
    sharding.enter(unit)
    unit.depth, unit.in_own_call = 1, module is unit.module
    if stands_in:
        rank_streams.before_forward(module, *inputs)
        sharding.contexts.callback(rank_streams.after_forward, module, args, None)
    if is_outermost and _lacks_autocast(module):
        sharding.contexts.enter_context(torch.autocast(sharding.mesh.device_type, settings.dtype))
    return inputs


@torch.compiler.disable
def _after(module: Any, args: Any, output: Any) -> Any:
    unit = module.torchcrew_unit
    if unit.depth != 1:
        unit.depth = max(unit.depth - 1, 0)  # It is 0 if the unit has failed to open.
        return None
    unit.depth, unit.in_own_call = 0, False
    sharding, settings = unit.sharding, unit.sharding.settings
    if len(sharding.calls) == 1:
        sharding.contexts.close()
        if _lacks_autocast(module) and not torch.is_autocast_enabled(sharding.mesh.device_type):
            output = map_leaves(lambda t: t.float() if t.dtype == settings.dtype else t, output)
    if settings.mp_policy:
        output = _cast(output, settings.mp_policy.output_dtype)
    output = sharding.leave(output, args)
    if not sharding.calls and _stands_in(module):
        marking.after_forward(sharding.units[0].module, args, output)
    return output


def _stands_in(module: Any) -> bool:
    """Whether an outermost call of `module` skips the hooks of the whole model."""
    return module is not module.torchcrew_unit.sharding.units[0].module and not is_recomputing()


def _lacks_autocast(module: Any) -> bool:
    """Weights are gathered in 16 bits also for a layer that is called on its own."""
    dtype = module.torchcrew_unit.sharding.settings.dtype
    return dtype is not None and not is_replaced(module, autocast_forward)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    return map_leaves(lambda t: t.to(dtype) if t.is_floating_point() else t, value)


def _to_device(inputs: Any, device: str) -> Any:
    """As DDP and FSDP do. An object of another class may keep tensors on the CPU on purpose."""
    movable: Any = Tensor, PackedSequence
    return map_leaves(
        lambda value: value.to(device) if isinstance(value, movable) else value,
        inputs,
        lambda value: type(value) is PackedSequence or not isinstance(value, tuple | list | dict),
    )


def _take_shards(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let load_state_dict take whole tensors."""
    for key, parameter in module.named_parameters(prefix[:-1], False, False):
        if isinstance(value := state.get(key), Tensor) and value.shape == parameter.shape:
            state[key] = shard_like(value, parameter)


@functools.cache
def _sharded_class(plain: type) -> type:
    """In place of FSDP's class. It keeps the name, which libraries write into their files."""
    members: dict[str, Any] = {"__module__": plain.__module__, "__reduce_ex__": Unit.__reduce_ex__}
    for name in dir(plain):
        method = inspect.getattr_static(plain, name)
        is_own = not (name.startswith("_") or hasattr(nn.Module, name) or hasattr(FSDPModule, name))
        if is_own and isinstance(method, types.FunctionType):
            members[name] = _as_one_call(method)
    return type(plain.__name__, (FSDPModule, plain), members)


def _as_one_call(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.torchcrew_unit.in_own_call:
            return method(self, *args, **kwargs)
        bound = functools.partial(method, self, *args, **kwargs)
        return _run_method(self.torchcrew_unit, method.__name__, bound)

    return call


@torch.compiler.disable
def _run_method(unit: Unit, name: str, method: "functools.partial[Any]") -> Any:
    # Nothing is gathered in advance: the method may be one that a single rank calls.
    if unit.sharding.in_method or unit.sharding.calls:
        return method()
    if name == "save_pretrained" and method.keywords.get("state_dict") is None:
        # Scripts often call it on rank 0 alone, where gathering would hang.
        if not _all_arrive(unit.sharding.mesh):
            raise UsageError(
                "save_pretrained needs every rank's shards. Call state = "
                "torchcrew.full_state_dict(model) on every rank, and then "
                "save_pretrained(folder, state_dict=state) on one"
            )
        method.keywords["state_dict"] = full_state_dict(unit.module)
    return unit.sharding.run_method(method)


def _all_arrive(mesh: Any) -> bool:
    """Whether the other ranks get here soon, too. An old torch cannot tell."""
    group = mesh.get_group(mesh.ndim - 1)
    if not hasattr(group, "get_group_store"):
        return False
    store, key = group.get_group_store(), "torchcrew/arrived"
    everyone = math.ceil(store.add(key, 1) / group.size()) * group.size()
    deadline = time.monotonic() + _ARRIVAL_SECONDS
    while store.add(key, 0) < everyone:
        if time.monotonic() > deadline:
            store.add(key, -1)
            return False
        time.sleep(0.05)
    return True
