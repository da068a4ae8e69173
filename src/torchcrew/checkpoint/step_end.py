"""What follows a save in the loop's body, such as an evaluation, and a resume would skip.

The seeds that its loaders draw are given back. If it draws other numbers, which may serve training,
or changes the state, the step is saved again.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchcrew.checkpoint.capture import State, all_parameters
from torchcrew.data.loader import ShardedLoader, call_after_body, is_in_body, place_of
from torchcrew.runtime import updates
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.nested import map_leaves
from torchcrew.runtime.rank_streams import TorchStates, get_torch_states, set_torch_states
from torchcrew.torch_private.gradients import version_of

# The CPU generator's state before and after each of the latest seeds that loaders drew.
_seedings: deque[tuple[bytes, bytes]] = deque(maxlen=32)


class StepEnd:
    """Follows one Checkpointer's loaders from a call to the end of the loop's body."""

    def __init__(self, state: State, save: Callable[..., None]) -> None:
        self._state, self._save = state, weakref.WeakMethod(save)
        self._loaders = [each for each in state.values() if isinstance(each, ShardedLoader)]
        self._at_call: tuple[TorchStates, int, list[ShardedLoader]] | None = None
        self._at_start: TorchStates | None = None  # Of the step.
        self._at_save: TorchStates = {}
        self._saved: tuple[int, int, dict[ShardedLoader, object], list[Any]] | None = None

    def note_call(self) -> None:
        """Of `autosave`."""
        if looping := list(filter(is_in_body, self._loaders)):
            _watch_seeds()
            self._at_call = get_torch_states(), updates.total, looping
            self._follow(looping)

    def note_save(self, step: int) -> None:
        if self._loaders:
            places = {loader: place_of(loader) for loader in self._loaders}
            self._saved = step, updates.total, places, _marks(self._state)
            self._at_save = get_torch_states()
            self._follow(self._loaders)

    def give_back_numbers(self) -> TorchStates | None:
        """Undo what loaders drew since the call, if nothing else did. Returns any states read."""
        if self._at_call is None:
            return None
        states, count, looping = self._at_call
        if count != updates.total or not any(map(is_in_body, looping)):
            return None
        now = get_torch_states()
        # After a step that has drawn nothing, the loaders would get the same seeds each time.
        if states in (now, self._at_start) or _has_drawn(states, now):
            return now
        set_torch_states(states)
        return states

    def _follow(self, loaders: list[ShardedLoader]) -> None:
        for loader in loaders:
            call_after_body(loader, self._after_body)

    def _after_body(self, loader: ShardedLoader) -> None:
        was_called = self._at_call is not None
        self._at_start, self._at_call = self.give_back_numbers(), None
        if self._saved is None or (save := self._save()) is None:
            return
        (step, count, places, marks), self._saved = self._saved, None
        if count == updates.total and places[loader] == place_of(loader):
            has_drawn = was_called and _has_drawn(self._at_save, get_torch_states())
            if any(all_gather(has_drawn or marks != _marks(self._state))):
                save(step, blocking=False)


@functools.cache
def _watch_seeds() -> None:
    """Each pass over a DataLoader draws a seed for its workers, even if it has none."""
    begin = DataLoader.__iter__

    @functools.wraps(begin)
    def watched(loader: DataLoader[Any]) -> Any:
        before = torch.default_generator.get_state().numpy().tobytes()
        batches = begin(loader)
        if before != (after := torch.default_generator.get_state().numpy().tobytes()):
            _seedings.append((before, after))
        return batches

    DataLoader.__iter__ = watched  # type: ignore[method-assign]


def _has_drawn(then: TorchStates, now: TorchStates) -> bool:
    """Whether torch's generators have given anything but loaders' seeds."""
    state = then["cpu"]
    for before, after in list(_seedings):
        if before == state != now["cpu"]:
            state = after
    return then | {"cpu": state} != now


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
