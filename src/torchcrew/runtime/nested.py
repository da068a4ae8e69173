"""Reach the tensors inside a batch or a model's output."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def map_leaves(
    function: Callable[[Any], Any],
    value: Any,
    is_leaf: Callable[[Any], bool] = torch.is_tensor,
) -> Any:
    """Apply `function` to the leaves in sequences, mappings and dataclasses, keeping their types.

    A container in which nothing changes is returned as it is, and no container is modified.
    """
    if is_leaf(value):
        return function(value)
    changed = {}
    for key, item in _contents(value):
        mapped = map_leaves(function, item, is_leaf)
        if mapped is not item:
            changed[key] = mapped
    return _replace(value, changed) if changed else value


def _contents(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return []


def _replace(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return {**value, **changed}
    result = copy.copy(value)
    for key, item in changed.items():
        if isinstance(result, MutableMapping | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # The dataclass may be frozen.
    return result
