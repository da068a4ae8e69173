"""What follows a save in the loop's body, such as an evaluation, and a resume would skip.

The seeds that its loaders draw are given back. If it draws other numbers, which may serve training,
or changes the state, the step is saved again, and noted again for a save at a failure. If its
source changes the state, or it has been seen to, a step counts as whole only at the body's end.
"""

import functools
import random
import weakref
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from torchcrew.checkpoint.body_source import changed_after, may_steer
from torchcrew.checkpoint.capture import State, all_parameters, is_history
from torchcrew.checkpoint.run_folder import RunFolder
from torchcrew.data.loader import (
    ShardedLoader,
    call_after_body,
    has_broken_off,
    is_in_body,
    is_prefetched,
    place_of,
    will_end_body,
)
from torchcrew.errors import UsageError
from torchcrew.runtime import preemption, updates
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.nested import map_leaves
from torchcrew.runtime.rank_streams import (
    TorchStates,
    get_torch_states,
    numpy_mark,
    set_torch_states,
)
from torchcrew.torch_private.gradients import version_of

_SCALARS = frozenset((int, float, bool, str))
_LONGEST = 64  # Each step would be slowed by more than the length of a longer list or dict.
# The CPU generator's state before and after each of the latest seeds that loaders drew.
_seedings: deque[tuple[bytes, bytes]] = deque(maxlen=32)
_passes = 0  # Over any DataLoader.


class _Moment:
    """Enough of the state at a call to tell whether the rest of the loop's body has changed it."""

    def __init__(self, state: State, loaders: list[ShardedLoader], *, thorough: bool) -> None:
        self._state, self._thorough = state, thorough
        self.torch, self.updates, self._passes = get_torch_states(), updates.total, _passes
        self.places = {loader: place_of(loader) for loader in loaders}
        self._marks, self._logged = _marks(state, thorough), _logged(state)
        self._others = _other_generators()

    def has_changed(self) -> bool:
        return self._marks != _marks(self._state, self._thorough)

    def has_drawn(self, now: TorchStates) -> bool:
        return _has_drawn(self.torch, now) or self._others != _other_generators()

    def has_logged(self) -> bool:
        """A History counts only after an evaluation or at a stop, as it may log each step here."""
        matters = self._passes != _passes or preemption.received()
        return bool(matters) and self._logged != _logged(self._state)

    def is_same_step(self, loader: ShardedLoader) -> bool:
        return self.updates == updates.total and self.places.get(loader) == place_of(loader)


class StepEnd:
    """Follows one Checkpointer's loaders from a call to the end of the loop's body."""

    def __init__(
        self,
        run: RunFolder,
        state: State,
        loaders: list[ShardedLoader],
        save: Callable[..., None],
        on_end: Callable[[bool], None],
    ) -> None:
        self._run, self._state, self._loaders = run, state, loaders
        self._save, self._on_end = weakref.WeakMethod(save), on_end
        self._at_call: _Moment | None = None
        self._at_start: TorchStates | None = None  # Of the step.
        self._saved: tuple[int, _Moment] | None = None
        self._changed: dict[tuple[str, int], str | None] = {}  # After the call at each line.
        self._was_looping = False

    def is_awaited(self, caller: FrameType) -> bool:
        """Whether the step of this call of `autosave` is whole only at the body's end."""
        line = caller.f_code.co_filename, caller.f_lineno
        if line not in self._changed:
            self._changed[line] = changed_after(caller, self._state)
        changed = self._changed[line]
        if changed == "" and not self._run.changes_late:
            return False
        looping = list(filter(will_end_body, self._loaders))
        # A loop that groups batches has run out of them at the last step of a pass.
        was_looping, self._was_looping = self._was_looping, bool(looping)
        if changed and (not (looping or was_looping) or any(map(is_prefetched, looping))):
            raise UsageError(
                f"The loop changes {changed} after it calls autosave, and a resume would skip "
                "that. Move the call to the end of the loop's body, or make it in a loop that "
                "draws with no prefetcher from a sharded loader of this Checkpointer"
            )
        return bool(changed or (looping and (self._run.changes_late or may_steer(self._state))))

    def note_call(self) -> None:
        """Of `autosave`."""
        if looping := list(filter(is_in_body, self._loaders)):
            _watch_seeds()
            self._at_call = _Moment(self._state, looping, thorough=False)
            self._follow(looping)

    def note_save(self, step: int) -> None:
        if self._loaders:
            self._saved = step, _Moment(self._state, self._loaders, thorough=True)
            self._follow(self._loaders)

    def give_back_numbers(self) -> TorchStates | None:
        """Undo what loaders drew since the call, if nothing else did. Returns any states read."""
        call = self._at_call
        if not call or call.updates != updates.total or not any(map(is_in_body, call.places)):
            return None
        now = get_torch_states()
        # After a step that has drawn nothing, the loaders would get the same seeds each time.
        if call.torch in (now, self._at_start) or _has_drawn(call.torch, now):
            return now
        set_torch_states(call.torch)
        return call.torch

    def _follow(self, loaders: list[ShardedLoader]) -> None:
        for loader in loaders:
            call_after_body(loader, self._after_body)

    def _after_body(self, loader: ShardedLoader) -> None:
        call = self._at_call
        self._at_start, self._at_call = self.give_back_numbers(), None
        now = self._at_start or get_torch_states()
        # A resume would go on with the pass that the loop has left.
        has_left = call is not None and call.updates == updates.total and has_broken_off(loader)
        if call:
            has_changed = call.has_changed()
            is_outdated = has_changed or call.has_drawn(now) or call.has_logged()
            is_outdated = is_outdated and call.is_same_step(loader)
            self._run.changes_late |= has_changed and is_outdated
            self._on_end(is_outdated or has_left)
        if self._saved is None or (save := self._save()) is None:
            return
        (step, saved), self._saved = self._saved, None
        if saved.updates != updates.total:
            return
        is_outdated = saved.is_same_step(loader) and (
            saved.has_changed() or (bool(call) and saved.has_drawn(now)) or saved.has_logged()
        )
        if any(all_gather(is_outdated or has_left)):
            save(step, blocking=False)


@functools.cache
def _watch_seeds() -> None:
    """Each pass over a DataLoader draws a seed for its workers, even if it has none."""
    begin = DataLoader.__iter__

    @functools.wraps(begin)
    def watched(loader: DataLoader[Any]) -> Any:
        global _passes
        _passes += 1
        before = torch.default_generator.get_state().numpy().tobytes()
        batches = begin(loader)
        if before != (after := torch.default_generator.get_state().numpy().tobytes()):
            _seedings.append((before, after))
        return batches

    DataLoader.__iter__ = watched  # type: ignore[method-assign]


def _has_drawn(then: TorchStates, now: TorchStates) -> bool:
    """Whether torch's generators have given anything but loaders' seeds."""
    if then == now:
        return False
    state = then["cpu"]
    for before, after in list(_seedings):
        if before == state != now["cpu"]:
            state = after
    return then | {"cpu": state} != now


def _other_generators() -> object:
    return random.getstate(), numpy_mark()


def _logged(state: State) -> list[int]:
    return [each.torchcrew_updates() for each in state.values() if is_history(each)]


def _marks(state: State, thorough: bool) -> list[Any]:
    """They change with the state that steers training. Only `thorough` ones wait for a device."""
    marks: list[Any] = list(map(version_of, all_parameters(state).values())) if thorough else []

    def add(value: Any) -> Any:
        if isinstance(value, list | dict):
            marks.append(len(value))
        elif not isinstance(value, Tensor):
            marks.append(value if value == value else None)  # NaN equals nothing.
        elif thorough and type(value) is Tensor and value.numel() == 1:
            marks.append(repr(value.item()))
        else:
            marks.append(0 if value.is_inference() else version_of(value))
        return value

    def is_marked(value: Any) -> bool:
        is_long = not thorough and isinstance(value, list | dict) and len(value) > _LONGEST
        return is_long or isinstance(value, int | float | str | Tensor)

    def add_all(values: Any) -> None:
        items = values.values() if type(values) is dict else values
        is_flat = type(values) in (dict, list) and len(items) <= _LONGEST
        if is_flat and _SCALARS.issuperset(map(type, items)):  # The usual case, and much faster.
            marks.extend([each if each == each else None for each in items])
        else:
            map_leaves(add, values, is_marked)

    for value in state.values():
        if isinstance(value, Optimizer):
            groups = value.param_groups
            settings = [{**each, "params": ()} if thorough else each.get("lr") for each in groups]
            add_all(settings)
        elif isinstance(value, LRScheduler) and not thorough and hasattr(value, "last_epoch"):
            marks.append(value.last_epoch)
        elif isinstance(value, torch.GradScaler) and not thorough:
            continue  # Its state dict waits for the device.
        elif not (isinstance(value, nn.Module | ShardedLoader) or is_history(value)):
            add_all(value.state_dict())
    return marks
