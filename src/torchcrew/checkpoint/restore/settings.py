"""Telling the user when a restore replaces a setting that the script has just changed.

A checkpoint holds the settings that its run began with. One that the script now builds otherwise
was changed by the user, whereas one that differs only from the saved state was changed by training.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from torchcrew.checkpoint.capture import State, is_history, optimizers_in
from torchcrew.checkpoint.failures import say_on_main, some
from torchcrew.checkpoint.values import KeyPath, dotted
from torchcrew.data.loader import ShardedLoader
from torchcrew.runtime import updates

Settings = dict[str, str]  # Values as text, by dotted name.

_MOST_ITEMS = 100  # A longer list or dict is data.
_DEEPEST = 6


def has_trained(state: State) -> bool:
    return any(o.state or o in updates.counts for o in optimizers_in(state).values())


def settings_of(state: State) -> Settings:
    found: Settings = {}
    for name, value in state.items():
        if isinstance(value, Optimizer):
            found |= _of_optimizer(name, value)
        elif not isinstance(value, nn.Module) and not _keeps_progress(value):
            with contextlib.suppress(Exception):  # An object may have no state until it is used.
                found |= _flatten(value.state_dict(), (name,))
    return found


def unscheduled_settings(state: State) -> Settings:
    """The optimizers' settings that no scheduler moves, which compare without the run's first."""
    found: Settings = {}
    for name, optimizer in optimizers_in(state).items():
        own = _of_optimizer(name, optimizer)
        if any("initial_lr" in group for group in optimizer.param_groups):
            moved = "lr", "momentum", "betas"
            own = {k: text for k, text in own.items() if k.rpartition(".")[2] not in moved}
        found |= own
    return found


def report_replaced(before: Settings, first: Settings, state: State) -> None:
    """Name those of `before` that are not the run's `first` ones, and are now gone."""
    changed = {key: text for key, text in before.items() if first.get(key) != text}
    after = settings_of(state) if changed else {}
    if replaced := [
        f"{key} = {after[key]}, not {text}" if key in after else f"no {key}, which was not saved"
        for key, text in changed.items()
        if after.get(key) != text
    ]:
        say_on_main(
            "WARNING: the checkpoint replaced what the script had set, so the run has "
            f"{some(replaced)}. To change a setting, set it after restore()"
        )


def _keeps_progress(value: object) -> bool:
    """These hold no setting that a restore replaces."""
    return isinstance(value, ShardedLoader) or is_history(value)


def _of_optimizer(name: str, optimizer: Optimizer) -> Settings:
    found: Settings = {}
    for number, group in enumerate(optimizer.param_groups):
        values = {
            key: value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
            for key, value in group.items()
            if key not in ("params", "param_names")
        }
        found |= _flatten(values, (name, f"param_groups[{number}]") if number else (name,))
    return found


def _flatten(value: Any, path: KeyPath) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and len(value) <= _MOST_ITEMS and len(path) < _DEEPEST:
        for key, item in value.items():
            if key == "_schedulers" and isinstance(item, list):  # Those that a scheduler joins.
                yield from _flatten(dict(enumerate(item)), (*path, key))
            elif key == "_milestones" or not str(key).startswith("_"):
                yield from _flatten(item, (*path, key))
    elif _is_plain(value):
        yield dotted(path), str(value)
    elif type(value) in (list, tuple) and 0 < len(value) <= _MOST_ITEMS:
        yield from [(dotted(path), str(value))] if all(map(_is_plain, value)) else ()


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, int | float | str | np.number)
