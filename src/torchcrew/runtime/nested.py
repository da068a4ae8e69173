"""Reach the tensors inside a batch or a model's output."""

import copy
import enum
import types
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.data import Dataset

# What a batch or an output may refer to, but does not consist of.
_OPAQUE = (
    *(str, int, float, types.NoneType, enum.Enum, torch.Tensor),
    *(type, types.ModuleType, types.FunctionType, types.MethodType),
    *(torch.nn.Module, torch.optim.Optimizer, Dataset),
)


def is_plain_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor or parameter: not sparse, quantised or of a subclass."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.layout == torch.strided and not value.is_quantized


def map_leaves(
    function: Callable[[Any], Any],
    value: Any,
    is_leaf: Callable[[Any], bool] = torch.is_tensor,
) -> Any:
    """Apply `function` to the leaves in sequences, mappings and attributes, keeping their types.

    A container in which nothing changes is returned as it is, and no container is modified.
    """
    return function(value) if is_leaf(value) else _map(function, value, is_leaf, {})


def leaves(value: Any) -> list[torch.Tensor]:
    """The tensors that `map_leaves` reaches."""
    if isinstance(value, torch.Tensor):
        return [value]
    found: list[torch.Tensor] = []
    _collect(value, found, None if torch.compiler.is_compiling() else {})
    return found


def _collect(value: Any, found: list[torch.Tensor], seen: dict[int, Any] | None) -> None:
    """It goes the way of `_map` with less work, since every step needs it."""
    if type(value) in (tuple, list):
        items = value
    elif type(value) is dict:
        items = value.values()
    else:
        items = () if isinstance(value, _OPAQUE) else [item for _, item in _contents(value)]
    if seen is not None and items:
        if id(value) in seen:
            return
        seen[id(value)] = value
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        else:
            _collect(item, found, seen)


def _map(
    function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool], seen: dict[int, Any]
) -> Any:
    if is_leaf(value):
        return function(value)
    if isinstance(value, _OPAQUE):
        return value
    # Objects may refer to each other in circles. An id would make torch.compile compile again.
    identity = 0 if torch.compiler.is_compiling() else id(value)
    if identity and identity in seen:
        return seen[identity][1]
    seen[identity] = value, value
    changed = {}
    for key, item in _contents(value):
        mapped = _map(function, item, is_leaf, seen)
        if mapped is not item:
            changed[key] = mapped
    result = _replace(value, changed) if changed else value
    seen[identity] = value, result
    return result


def _contents(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    attributes = list(vars(value).items()) if hasattr(value, "__dict__") else []
    for kind in type(value).__mro__ if hasattr(type(value), "__slots__") else ():
        for name, slot in vars(kind).items():
            if isinstance(slot, types.MemberDescriptorType):
                attributes.append((name, getattr(value, name, None)))
    return attributes


def _replace(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return {**value, **changed}
    result = copy.copy(value)
    for key, item in changed.items():
        if isinstance(result, MutableMapping | list | deque):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # A dataclass may be frozen.
    return result
