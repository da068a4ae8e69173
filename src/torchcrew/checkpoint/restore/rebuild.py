"""Matching a stored state to the user's objects, and putting it back into them."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchcrew.checkpoint.capture import (
    State,
    all_parameters,
    kind_of,
    local_optimizer,
    model_parameters,
    named_groups,
)
from torchcrew.checkpoint.changes import Outline
from torchcrew.checkpoint.failures import CheckpointError, some
from torchcrew.checkpoint.tensors import TensorReader
from torchcrew.checkpoint.values import KeyPath, decode, is_dense
from torchcrew.models.wrapped import bare_name, is_dtensor
from torchcrew.runtime.devices import get_device

Load = Callable[[], object]


def prepare(
    state: State, entries: dict[str, Any], changes: Outline, reader: TensorReader
) -> dict[str, Load]:
    """Check that the entries fit, and tell `reader` where their tensors go. It loads nothing.

    Returns, for each name, the call that completes its restoring once the tensors are read.
    """
    if absent := [name for name in state if name not in entries]:
        raise CheckpointError(
            f"it holds {some(entries)}, but not {some(absent)}. Name the state as when it was "
            "saved, or restore with a Checkpointer that leaves out what is new"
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
            loads[name] = _prepare_model(name, value, stored, reader, changes)
        elif isinstance(value, Optimizer):
            loads[name] = _prepare_optimizer(name, value, stored, reader, state, changes)
        else:
            loads[name] = _prepare_object(value, stored, reader)
    return loads


def prepare_gradients(state: State, stored: dict[str, Any], reader: TensorReader) -> Load:
    """As `prepare`. The call leaves the parameters with the stored gradients, and no others."""

    def fetch(path: KeyPath, key: str) -> Tensor:
        return reader.into(key, torch.empty_like(parameters[path[0]]))

    def load() -> None:
        for name, parameter in all_parameters(state).items():
            parameter.grad = saved[name].to(parameter.device) if name in saved else None

    parameters = all_parameters(state)
    saved = {name: decode(stored[name], (name,), fetch) for name in parameters if name in stored}
    return load


def _prepare_model(
    name: str, model: nn.Module, stored: Any, reader: TensorReader, changes: Outline
) -> Load:
    paths = {bare_name(model, path): path for path, _ in model.named_modules()}
    for key, node in stored["dict"]:
        owner, _, leaf = key.rpartition(".")
        if f"{name}.{key}" in changes.shapes and owner in paths and "tensor" in node:
            _resize_buffer(model.get_submodule(paths[owner]), leaf, node["tensor"], reader, model)
    current = model.state_dict()
    keys = {bare_name(model, key): key for key in current}
    shapes = {}

    def fetch(path: KeyPath, key: str) -> Tensor:
        target = current.get(keys.get(path[0], "")) if len(path) == 1 else None
        if target is None or not is_dense(target) or is_lazy(target):
            return reader.into(key)
        if path[0].endswith("_extra_state"):
            return reader.into(key)
        if target.is_meta:
            raise CheckpointError(f"{name} is on the meta device. Call to_empty(device=...) first")
        if target.shape != (shape := reader.shape(key)):
            shapes[path[0]] = f"{path[0]} is {list(shape)} there and {list(target.shape)} here"
            return reader.into(key).zero_()
        return reader.into(key, target)

    def wrapped(key: str) -> str:
        owner, _, leaf = key.rpartition(".")
        return keys.get(key) or f"{paths.get(owner, owner)}.{leaf}".lstrip(".")

    def with_values(values: dict[str, Any]) -> Any:
        result = copy.copy(current)  # It carries the modules' versions in an attribute.
        result.clear()
        result.update({wrapped(key): value for key, value in values.items()})
        return result

    saved = decode(stored, (), fetch)
    if shapes or saved.keys() != keys.keys():
        # A module's own loader may resize or add what it keeps. The trial changes no other value.
        fitting = {key: current[keys[key]] for key in saved if key in keys and key not in shapes}
        try:
            model.load_state_dict(with_values(saved | fitting))
        except (RuntimeError, LookupError):
            _require_same(name, saved, keys, shapes.values())
    return lambda: model.load_state_dict(with_values(saved))


def _resize_buffer(
    owner: nn.Module, name: str, key: str, reader: TensorReader, model: nn.Module
) -> None:
    """Give a buffer that training has resized or added its stored shape."""
    old = getattr(owner, name, None)
    if old is None:
        device = next((parameter.device for parameter in model.parameters()), get_device())
        old = torch.empty(0, dtype=reader.dtype(key), device=device)
    elif type(old) is not Tensor or old.shape == reader.shape(key):
        return
    owner.register_buffer(name, old.new_zeros(reader.shape(key)))


def _prepare_optimizer(
    name: str,
    optimizer: Optimizer,
    stored: Any,
    reader: TensorReader,
    state: State,
    changes: Outline,
) -> Load:
    local = local_optimizer(optimizer)
    outline = decode(stored, (), lambda path, key: torch.empty(0))
    if outline["class"] not in (type(local).__name__, type(optimizer).__name__):
        raise CheckpointError(
            f"{name} is {outline['class']} there and {type(local).__name__} here. To start a new "
            "optimizer on the saved weights, restore with a Checkpointer that leaves it out"
        )
    members = [group["params"] for group in outline["param_groups"]]
    _regroup(optimizer, members, changes.groups.get(name), state)
    groups = named_groups(optimizer, state)
    _require_same(name, _members(members), _members([list(group) for group in groups]))
    names = {id(parameter): key for group in groups for key, parameter in group.items()}
    held = [{names[id(p)]: p for p in group["params"]} for group in local.param_groups]
    parameters = {key: parameter for group in held for key, parameter in group.items()}
    elsewhere = set(names.values()) - set(parameters)

    # The state is built from the checkpoint's description. torch's own way takes a dummy step,
    # which would give state to parameters that had none.
    def fetch(path: KeyPath, key: str) -> Tensor:
        if path[0] == "state" and path[1] in elsewhere:
            return torch.empty(0)
        parameter = parameters.get(path[1]) if len(path) == 3 and path[0] == "state" else None
        shape, dtype = reader.shape(key), reader.dtype(key)
        if parameter is None or not shape:
            return reader.into(key)
        old = local.state.get(parameter, {}).get(path[2])
        if isinstance(old, Tensor) and (old.shape, old.dtype) == (shape, dtype):
            return reader.into(key, old)
        if shape == parameter.shape:
            return reader.into(key, torch.empty_like(parameter, dtype=dtype))
        return reader.into(key, parameter.new_empty(shape, dtype=dtype))

    def load() -> None:
        local.load_state_dict(saved)
        if local is not optimizer:
            for outer, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
                outer.update({key: value for key, value in group.items() if key != "params"})

    saved = decode(stored, (), fetch)
    del saved["class"]
    numbers = {key: number for number, key in enumerate(parameters)}
    for group, named in zip(saved["param_groups"], held, strict=True):
        group["params"] = [numbers[key] for key in named]
        group.pop("param_names", None)  # They carry the wrapper's prefix. torch keeps its own.
    saved["state"] = {
        numbers.get(key, key): value
        for key, value in saved["state"].items()
        if key not in elsewhere
    }
    return load


def _regroup(
    optimizer: Optimizer, saved: list[list[str]], built: list[list[str]] | None, state: State
) -> None:
    """Add the groups that training has added, and change those that it has changed."""
    groups = named_groups(optimizer, state)
    present = [sorted(group) for group in groups]
    wanted = [sorted(keys) for keys in saved]
    known = model_parameters(state) | {key: p for group in groups for key, p in group.items()}
    if present not in (built, wanted[: len(present)]) or not known.keys() >= set().union(*saved):
        return
    del optimizer.param_groups[len(saved) :]
    has_names = "param_names" in optimizer.param_groups[0]
    for number, keys in enumerate(saved):
        parameters = [known[key] for key in keys]
        if number >= len(present):
            named = list(zip(keys, parameters, strict=True))
            optimizer.add_param_group({"params": named if has_names else parameters})
        elif present[number] != wanted[number]:
            optimizer.param_groups[number]["params"] = parameters
            optimizer.param_groups[number].update({"param_names": keys} if has_names else {})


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
