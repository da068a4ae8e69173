"""What training has changed about the objects, beyond their state dicts.

A resumed script builds them as they were at the start. Only what has changed since is stored, so
that a script may still freeze a layer and then restore into it.
"""

from typing import Any

import msgspec
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchcrew.checkpoint.capture import (
    State,
    all_parameters,
    models_in,
    named_groups,
    optimizers_in,
)
from torchcrew.data.loader import ShardedLoader, batch_shapes, global_batch
from torchcrew.models.wrapped import bare_name, unwrap
from torchcrew.torch_private.layers import unsaved_buffers

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Outline(msgspec.Struct):
    """How the objects are set up. Each field is a dict by dotted name."""

    trainable: dict[str, bool] = {}  # Of parameters.
    held_in_eval: dict[str, bool] = {}  # Of modules: in evaluation mode while their model trains.
    settings: dict[str, Any] = {}  # Of modules: plain attributes, such as a dropout's rate.
    shapes: dict[str, list[int]] = {}  # Of buffers.
    groups: dict[str, list[list[str]]] = {}  # Of optimizers: the parameters in each group.
    first_settings: dict[str, str] | None = None  # Those that the run began with, if known.
    batches: dict[str, list[list[int]]] = {}  # Of loaders: the shapes in this rank's batch.
    joined: dict[str, int] = {}  # Of loaders: the size of all ranks' batches together.


def outline_of(state: State) -> Outline:
    outline = Outline({key: p.requires_grad for key, p in all_parameters(state).items()})
    for name, model, module in _modules(state):
        if model.training:  # A save during an evaluation does not show it.
            outline.held_in_eval[name] = not module.training
        outline.settings |= {f"{name}.{key}": value for key, value in _settings(module).items()}
        for key, buffer in module.named_buffers(recurse=False):
            if not is_lazy(buffer):
                outline.shapes[f"{name}.{key}"] = list(buffer.shape)
    for name, optimizer in optimizers_in(state).items():
        outline.groups[name] = [sorted(group) for group in named_groups(optimizer, state)]
    return outline


def changes_since(start: Outline, state: State) -> Outline:
    """What differs from `start`, as it is now. Groups are given as they were at the start."""
    now = outline_of(state)
    return Outline(
        {key: flag for key, flag in now.trainable.items() if flag != start.trainable.get(key)},
        {
            k: flag
            for k, flag in now.held_in_eval.items()
            if flag != start.held_in_eval.get(k, False)
        },
        {key: value for key, value in now.settings.items() if value != start.settings.get(key)},
        {key: shape for key, shape in now.shapes.items() if shape != start.shapes.get(key)},
        {key: groups for key, groups in start.groups.items() if groups != now.groups[key]},
        start.first_settings,
        {k: batch_shapes(v) for k, v in state.items() if isinstance(v, ShardedLoader)},
        {k: global_batch(v) for k, v in state.items() if isinstance(v, ShardedLoader)},
    )


def other_global_batch(saved: Outline, state: State) -> str:
    """What to tell the user if a step now has another number of samples, or else ""."""
    for name, before in saved.joined.items():
        loader = state.get(name)
        if isinstance(loader, ShardedLoader) and global_batch(loader) != before:
            return (
                f". The global batch changes from {before} to {global_batch(loader)} samples; "
                f"batch_size={before} // world size would keep it"
            )
    return ""


def apply_changes(changes: Outline, state: State) -> None:
    for name, parameter in all_parameters(state).items():
        if name in changes.trainable:
            parameter.requires_grad_(changes.trainable[name])
    for name, model, module in _modules(state):
        if name in changes.held_in_eval:
            module.training = model.training and not changes.held_in_eval[name]
    modules = {name: module for name, _, module in _modules(state)}
    for key, value in changes.settings.items():
        owner, _, attribute = key.rpartition(".")
        if owner in modules:
            setattr(modules[owner], attribute, value)


def _settings(module: nn.Module) -> dict[str, Any]:
    members = {key: value for key, value in vars(module).items() if key not in _OF_EVERY_MODULE}
    # Beside a cache that is not saved, a length or a flag describes that cache.
    has_cache = unsaved_buffers(module) or any(map(_may_be_cache, members.values()))
    kinds = (float,) if has_cache else (float, int, bool, str, type(None))
    return {k: value for k, value in members.items() if type(value) in kinds and k[0] != "_"}


def _may_be_cache(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return any(type(each) is Tensor for each in (value, *items))


def _modules(state: State) -> list[tuple[str, Any, Any]]:
    return [
        (f"{owner}.{bare_name(model, path)}".rstrip("."), model, module)
        for owner, model in models_in(state).items()
        for path, module in model.named_modules()
        if unwrap(module) is module
    ]
