"""Make every way of calling a sharded model work: its forward, its layers and its methods."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from torchcrew.models.forwards import autocast_forward, is_replaced
from torchcrew.models.units import Unit
from torchcrew.models.wrapped import shard_like
from torchcrew.runtime.nested import leaves, map_leaves
from torchcrew.torch_private.sharding import gradient_hooks


def intercept_calls(module: nn.Module, unit: Unit) -> None:
    """Open `unit` whenever `module`, which is its own or a layer inside that, is called."""
    vars(module)["torchcrew_unit"] = unit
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
    sharding.enter(unit)
    unit.depth, unit.in_own_call = 1, module is unit.module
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
    if len(sharding.calls) == 1 and _lacks_autocast(module):
        sharding.contexts.close()
        if not torch.is_autocast_enabled(sharding.mesh.device_type):
            output = map_leaves(lambda t: t.float() if t.dtype == settings.dtype else t, output)
    if settings.mp_policy:
        output = _cast(output, settings.mp_policy.output_dtype)
    return sharding.leave(output)


def _lacks_autocast(module: Any) -> bool:
    """Weights are gathered in 16 bits also for a layer that is called on its own."""
    dtype = module.torchcrew_unit.sharding.settings.dtype
    return dtype is not None and not is_replaced(module, autocast_forward)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    return map_leaves(lambda t: t.to(dtype) if t.is_floating_point() else t, value)


def _to_device(inputs: Any, device: str) -> Any:
    """As DDP and FSDP do. An object of another class may keep tensors on the CPU on purpose."""
    return map_leaves(
        lambda value: value.to(device) if isinstance(value, Tensor | PackedSequence) else value,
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
        return _run_method(self.torchcrew_unit, functools.partial(method, self, *args, **kwargs))

    return call


@torch.compiler.disable
def _run_method(unit: Unit, method: Callable[[], Any]) -> Any:
    # Nothing is gathered in advance: the method may be one that a single rank calls.
    if unit.sharding.in_method:
        return method()
    with _GatherWhenMixed():
        return method() if unit.sharding.calls else unit.sharding.run_method(method)


class _GatherWhenMixed(TorchFunctionMode):
    """A mode that gathers a sharded weight which meets a plain tensor. torch would raise."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(each, DTensor | list | tuple) for each in (*args, *kwargs.values())):
            args, kwargs = _unmix(getattr(func, "__name__", ""), args, kwargs)
        return func(*args, **kwargs)


def _unmix(name: str, args: Any, kwargs: Any) -> Any:
    tensors = leaves((args, kwargs))
    for tensor in tensors:
        if isinstance(tensor, DTensor) and isinstance(tensor, nn.Parameter):
            _keep_gradient_sharded(tensor)
    if len({isinstance(tensor, DTensor) for tensor in tensors if tensor.dim()}) < 2:
        return args, kwargs
    changes_first = name in ("__set__", "__setitem__") or name.startswith("__i")
    changes_first |= name.endswith("_") and not name.endswith("__")
    if changes_first and any(isinstance(tensor, DTensor) for tensor in leaves(args[:1])):
        if name == "copy_":
            return (args[0], shard_like(args[1].expand(args[0].shape), args[0]), *args[2:]), kwargs
        return args, kwargs  # A change to a gathered copy would be lost.
    return map_leaves(_whole, (args, kwargs), lambda value: isinstance(value, DTensor))


def _keep_gradient_sharded(shard: DTensor) -> None:
    """torch leaves a gradient as the last operation has placed it, and optimizers refuse that."""
    if shard.requires_grad and not any(type(hook) is _Reshard for hook in gradient_hooks(shard)):
        shard.register_hook(_Reshard(shard.device_mesh, shard.placements))


class _Reshard(NamedTuple):
    """A hook that places a gradient like its parameter."""

    mesh: Any
    placements: Any

    def __call__(self, gradient: Tensor) -> Tensor:
        is_alike = isinstance(gradient, DTensor) and gradient.device_mesh == self.mesh
        return gradient.redistribute(*self) if is_alike else gradient  # type: ignore[attr-defined]


def _whole(shard: DTensor) -> Tensor:
    mesh = shard.device_mesh
    whole = shard.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    if whole.requires_grad:
        whole.register_hook(lambda gradient: gradient / mesh.size())
    return whole
