"""What follows a save in the loop's body, such as an evaluation, and a resume would skip.

Its random numbers are given back, and a state that it changes is saved again.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchcrew.checkpoint.capture import State, all_parameters
from torchcrew.data.loader import ShardedLoader, call_after_body, is_in_body, place_of
from torchcrew.models.losses.backward import Roots, Run, around_backward
from torchcrew.runtime import updates
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.nested import map_leaves
from torchcrew.runtime.rank_streams import TorchStates, get_torch_states, set_torch_states
from torchcrew.torch_private.gradients import version_of


class StepEnd:
    """Follows one Checkpointer's loaders from a call to the end of the loop's body."""

    def __init__(self, state: State, save: Callable[..., None]) -> None:
        self._state, self._save = state, weakref.WeakMethod(save)
        self._loaders = [each for each in state.values() if isinstance(each, ShardedLoader)]
        self._at_call: tuple[TorchStates, int, list[ShardedLoader]] | None = None
        self._at_start: TorchStates | None = None  # Of the step.
        self._has_drawn = self._drew_before = False  # After this step's call, and the last one's.
        self._saved: tuple[int, int, dict[ShardedLoader, object], list[Any]] | None = None

    def note_call(self) -> None:
        """Of `autosave`."""
        if looping := list(filter(is_in_body, self._loaders)):
            self._at_call = get_torch_states(), self._updates() + _backwards().count, looping
            self._drew_before, self._has_drawn = self._has_drawn, False
            self._follow(looping)

    def note_save(self, step: int) -> None:
        if self._loaders:
            places = {loader: place_of(loader) for loader in self._loaders}
            self._saved = step, self._updates(), places, _marks(self._state)
            self._follow(self._loaders)

    def give_back_numbers(self) -> TorchStates | None:
        """Set torch's generators to where they were at the call. Returns their states, if read."""
        if self._at_call is None:
            return None
        states, count, looping = self._at_call
        if count != self._updates() + _backwards().count:  # Training has gone on, and may draw.
            self._has_drawn = True
            return None
        if not any(map(is_in_body, looping)):
            return None
        if (now := get_torch_states()) == states:
            return now
        self._has_drawn = True
        # Numbers that every step draws there may serve training. None may come twice in a row.
        if self._drew_before or states == self._at_start:
            return now
        set_torch_states(states)
        return states

    def _follow(self, loaders: list[ShardedLoader]) -> None:
        for loader in loaders:
            call_after_body(loader, self._after_body)

    def _after_body(self, loader: ShardedLoader) -> None:
        self._at_start, self._at_call = self.give_back_numbers(), None
        if self._saved is None or (save := self._save()) is None:
            return
        (step, count, places, marks), self._saved = self._saved, None
        is_same_step = count == self._updates() and places[loader] == place_of(loader)
        if is_same_step and any(all_gather(marks != _marks(self._state))):
            save(step, blocking=False)

    def _updates(self) -> int:
        return updates.total


class _BackwardCounter:
    def __init__(self) -> None:
        self.count = 0
        around_backward(self._counted, first=False)

    def _counted(self, roots: Roots, options: dict[str, Any], run: Run) -> None:
        self.count += 1
        run()


_backwards = functools.cache(_BackwardCounter)


def _marks(state: State) -> list[Any]:
    """They change with the state that steers training. A History only records it."""
    marks: list[Any] = list(map(version_of, all_parameters(state).values()))

    def add(value: Any) -> Any:
        if not isinstance(value, Tensor):
            marks.append(repr(value))
        elif type(value) is Tensor and value.numel() == 1:
            marks.append(repr(value.item()))
        else:
            marks.append(0 if value.is_inference() else version_of(value))
        return value

    for value in state.values():
        if isinstance(value, Optimizer):
            map_leaves(add, [{**each, "params": ()} for each in value.param_groups], _is_marked)
        elif not (
            isinstance(value, nn.Module | ShardedLoader) or hasattr(value, "torchcrew_state_later")
        ):
            map_leaves(add, value.state_dict(), _is_marked)
    return marks


def _is_marked(value: Any) -> bool:
    return isinstance(value, int | float | str) or torch.is_tensor(value)
