"""Matching a stored state to the user's objects, and putting it back into them."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchcrew.checkpoint.capture import State, kind_of, named_groups
from torchcrew.checkpoint.failures import CheckpointError, some
from torchcrew.checkpoint.tensors import TensorReader
from torchcrew.checkpoint.values import KeyPath, decode, is_dense
from torchcrew.models.wrapped import bare_name, is_dtensor

Load = Callable[[], object]


def prepare(state: State, entries: dict[str, Any], reader: TensorReader) -> dict[str, Load]:
    """Check that the entries fit, and tell `reader` where their tensors go. Changes nothing.

    Returns, for each name, the call that completes its restoring once the tensors are read.
    """
    if absent := [name for name in state if name not in entries]:
        raise CheckpointError(
            f"it holds {some(entries)}, but not {some(absent)}. Name the state as when it was saved"
        )
    loads = {}
    for name, value in state.items():
        kind, stored = entries[name]["kind"], entries[name]["state"]
        if kind != kind_of(value):
            raise CheckpointError(
                f"{name} was saved from one {kind}, and is now one {kind_of(value)} "
                f"({type(value).__name__}). Name the state as when it was saved"
            )
        if isinstance(value, nn.Module):
            loads[name] = _prepare_model(name, value, stored, reader)
        elif isinstance(value, Optimizer):
            loads[name] = _prepare_optimizer(name, value, stored, reader, state)
        else:
            loads[name] = _prepare_object(value, stored, reader)
    return loads


def _prepare_model(name: str, model: nn.Module, stored: Any, reader: TensorReader) -> Load:
    current = model.state_dict()
    keys = {bare_name(model, key): key for key in current}
    shapes = []

    def fetch(path: KeyPath, key: str) -> Tensor:
        target = current.get(keys.get(path[0], "")) if len(path) == 1 else None
        if target is None or not is_dense(target) or is_lazy(target):
            return reader.into(key)
        if path[0].endswith("_extra_state"):
            return reader.into(key)
        if target.is_meta:
            raise CheckpointError(f"{name} is on the meta device. Call to_empty(device=...) first")
        if target.shape != (shape := reader.shape(key)):
            shapes.append(f"{path[0]} is {list(shape)} there and {list(target.shape)} here")
        return reader.into(key, target)

    saved = decode(stored, (), fetch)
    _require_same(name, saved, keys, shapes)
    current.update({keys[key]: value for key, value in saved.items()})
    return lambda: model.load_state_dict(current)


def _prepare_optimizer(
    name: str, optimizer: Optimizer, stored: Any, reader: TensorReader, state: State
) -> Load:
    groups = named_groups(optimizer, state)
    parameters = {key: parameter for group in groups for key, parameter in group.items()}

    # The state is built from the checkpoint's description. torch's own way takes a dummy step,
    # which would give state to parameters that had none.
    def fetch(path: KeyPath, key: str) -> Tensor:
        parameter = parameters.get(path[1]) if len(path) == 3 and path[0] == "state" else None
        shape, dtype = reader.shape(key), reader.dtype(key)
        if parameter is None or not shape:
            return reader.into(key)
        old = optimizer.state.get(parameter, {}).get(path[2])
        if isinstance(old, Tensor) and (old.shape, old.dtype) == (shape, dtype):
            return reader.into(key, old)
        if shape == parameter.shape:
            return reader.into(key, torch.empty_like(parameter, dtype=dtype))
        return reader.into(key, parameter.new_empty(shape, dtype=dtype))

    saved = decode(stored, (), fetch)
    if (kind := saved.pop("class")) != type(optimizer).__name__:
        raise CheckpointError(
            f"{name} is {kind} there and {type(optimizer).__name__} here. To start a new "
            "optimizer on the saved weights, restore with a Checkpointer that leaves it out"
        )
    _require_same(
        name,
        _members([group["params"] for group in saved["param_groups"]]),
        _members([list(group) for group in groups]),
    )
    numbers = {key: number for number, key in enumerate(parameters)}
    for group, named in zip(saved["param_groups"], groups, strict=True):
        group["params"] = [numbers[key] for key in named]
        group.pop("param_names", None)  # They carry the wrapper's prefix. torch keeps its own.
    saved["state"] = {numbers.get(key, key): value for key, value in saved["state"].items()}
    return lambda: optimizer.load_state_dict(saved)


def _members(groups: list[list[str]]) -> list[str]:
    return [f"{key} in group {number}" for number, keys in enumerate(groups) for key in keys]


def _prepare_object(value: Any, stored: Any, reader: TensorReader) -> Load:
    current: list[Any] = []  # Asked for only if there are tensors to place.

    def fetch(path: KeyPath, key: str) -> Tensor:
        if not current:
            current.append(value.state_dict())
        like = _find(current[0], path)
        if not is_dense(like) or (is_dtensor(like) and like.shape != reader.shape(key)):
            return reader.into(key)
        if is_dtensor(like):
            return reader.into(key, torch.empty_like(like, dtype=reader.dtype(key)))
        return reader.into(key, like.new_empty(reader.shape(key), dtype=reader.dtype(key)))

    saved = decode(stored, (), fetch)
    return lambda: value.load_state_dict(saved)


def _find(value: Any, path: KeyPath) -> Any:
    for key in path:
        try:
            value = value[key]
        except (LookupError, TypeError):
            return None
    return value


def _require_same(
    name: str, saved: Collection[str], here: Collection[str], shapes: Collection[str] = ()
) -> None:
    faults = []
    if missing := sorted(set(here) - set(saved)):
        faults.append(f"it lacks {some(missing)}")
    if surplus := sorted(set(saved) - set(here)):
        faults.append(f"only it has {some(surplus)}")
    if shapes:
        faults.append(some(shapes))
    if faults:
        raise CheckpointError(
            f"it does not fit {name}: {'; '.join(faults)}. Build {name} as when it was saved, or "
            "use another directory"
        )
