"""`Checkpointer`, the public calls that save, restore and export a run."""

import operator
import os
import sys
from pathlib import Path
from typing import Any

from torchcrew.checkpoint import saving
from torchcrew.checkpoint.adapters import adapt
from torchcrew.checkpoint.autosave import Schedule
from torchcrew.checkpoint.capture import models_in, optimizers_in
from torchcrew.checkpoint.changes import outline_of
from torchcrew.checkpoint.crash.save import CrashSaver
from torchcrew.checkpoint.export import export_weights
from torchcrew.checkpoint.failures import CheckpointError, run_on_all_ranks, say_on_main, some
from torchcrew.checkpoint.restore import restoring
from torchcrew.checkpoint.restore.choosing import LATEST, restorable_steps
from torchcrew.checkpoint.restore.settings import (
    has_trained,
    report_replaced,
    settings_of,
    unscheduled_settings,
)
from torchcrew.checkpoint.run_folder import RunFolder
from torchcrew.checkpoint.step_end import StepEnd
from torchcrew.data.loader import ShardedLoader, expect_training
from torchcrew.errors import UsageError
from torchcrew.models.consistency.saved import find_fault, find_nan, nan_fault, placeholders_in
from torchcrew.runtime import activity, updates
from torchcrew.runtime.collectives import all_gather, broadcast
from torchcrew.runtime.identity import is_main
from torchcrew.system.working_copy import write_through
from torchcrew.torch_private.checkpoint_index import require_index


class Checkpointer:
    """Saves a run, and restores it under any strategy and world size.

    Every rank must make every call. All hosts must share `directory`.

    Args:
        directory: Where the checkpoints of this run, and of no other, are kept.
        keep: How many of this run's newest checkpoints to keep, or None for all.
        **state: Models, optimizers, schedulers, sharded loaders, a History, plain dicts,
            generators, or anything else with `state_dict` and `load_state_dict`. The random state
            is always included.
    """

    def __init__(
        self, directory: str | os.PathLike[str], *, keep: int | None = 3, **state: Any
    ) -> None:
        self._directory = write_through(_as_path(directory, "Checkpointer")).resolve()
        keep = None if keep is None else _whole_number("keep", keep, least=1)
        self._state = state = {name: adapt(name, value) for name, value in state.items()}
        loaders = [each for each in state.values() if isinstance(each, ShardedLoader)]
        self._schedule = Schedule(self._directory, loaders)
        self._run = RunFolder(self._directory, keep, models_in(state).values())
        self._placeholders = placeholders_in(state)
        self._crash = CrashSaver(self._run, state, self._placeholders)
        self._step_end = StepEnd(self._run, state, loaders, self.save, self._crash.note_body_end)
        if not state:
            raise UsageError(
                "Checkpointer has nothing to save. Name the state, as in "
                "Checkpointer(directory, model=model, optimizer=optimizer)"
            )
        updates.watch()
        self._start = outline_of(state)
        self._has_restored = self._has_saved = False
        if optimizers_in(state):  # It may have been built late in the run, just for a save.
            self._start.trainable = {}
            expect_training(loaders)

    def save(self, step: int, *, blocking: bool = True, name: str | None = None) -> None:
        """Save the state as it is now, then remove this run's checkpoints beyond `keep`.

        With `blocking=False` it returns once the state is copied, and a thread writes it. The
        next call waits for that thread, and raises if it failed. So does the end of the script.

        A `name`, such as "best", keeps the checkpoint until another is saved under that name.
        One that holds NaN or Inf takes the place of no other.
        """
        step = _whole_number("step", step, least=0)
        if name is not None and (not isinstance(name, str) or name in ("", LATEST)):
            raise UsageError(f'name={name!r} must be a word such as "best", and not "{LATEST}"')
        require_index()
        self._begin(f"save({step})" if name is None else f"save({step}, name={name!r})")
        self._has_saved = True
        self._step_end.give_back_numbers()
        self._crash.note_save(step)
        nan = find_nan(self._state, self._placeholders)
        nan_names = dict.fromkeys(each for names in nan.values() for each in names)
        fault = None if nan_names else find_fault(self._state)
        context = saving.failed_to_save(self._directory, step)
        save = saving.plan_save(
            self._run, step, self._state, self._start, name=name, nan=bool(nan_names)
        )
        if nan_names:
            fault = nan_fault(self._state, nan)
        try:
            with activity.expected_wait():
                if blocking or fault:
                    run_on_all_ranks(context, save.write)
                    # Replicas that have drifted apart must not evict a good state.
                    prune = bool(nan_names) or not fault
                    run_on_all_ranks(context, lambda: save.finish(prune=prune))
                else:
                    run_on_all_ranks(context, save.writer.snapshot)
                    saving.start_in_background(save)
        except CheckpointError:
            save.discard()
            raise
        self._step_end.note_save(step)
        if nan_names:
            say_on_main(
                f"WARNING: step {step} is saved with NaN or Inf in {some(nan_names)}. The good "
                "checkpoints are kept, and restore() passes over this one. If the script means an "
                "Inf, set it before the Checkpointer is built"
            )
        if fault:
            raise fault

    def autosave(self, step: int, *, every: int | None = None) -> None:
        """Call it after each optimizer step. It saves in the background when a save is due.

        That is each `every` steps, or by default by the clock: within the first minute, then so
        that saving takes under 1% of the run, and at most 30 minutes apart. A call that does not
        save waits for no rank and no device.

        After SIGTERM, SIGUSR1, SIGUSR2, SIGHUP or a first Ctrl-C, all ranks save at one call and
        raise SystemExit, with 128 plus the signal's number. In a loop over a sharded loader that
        this Checkpointer holds, the rest of the loop's body runs first. Any other loop is refused
        if it changes the saved state after the call.
        """
        step = _whole_number("step", step, least=0)
        every = None if every is None else _whole_number("every", every, least=1)
        late = self._step_end.is_awaited(sys._getframe(1))
        self._crash.remember(step, self._start, awaits_body=late)
        self._step_end.note_call()
        self._schedule.follow(step, every, self.save, late=late)

    def restore(self, which: int | str | None = None) -> int:
        """Load a checkpoint and return its step: by default the newest, or 0 if there is none.

        `which` is a step, a name, or "latest". With any of them, a missing checkpoint is an error.
        One that is damaged is skipped for the one before, with a warning, and so is one that holds
        NaN or Inf unless its step is given. It raises if none opens, or the state does not fit.
        """
        if which is not None and not isinstance(which, str):
            which = _whole_number("which", which, least=0)
        require_index()
        self._begin("restore()" if which is None else f"restore({which!r})")
        self._crash.note_restore()
        is_start = not (self._has_restored or self._has_saved or has_trained(self._state))
        built = settings_of(self._state) if is_start else self._start.first_settings
        unscheduled = unscheduled_settings(self._state)
        if not self._has_restored:  # A resumed script will come here with the objects as they are.
            self._start, self._has_restored = outline_of(self._state), True
        with activity.expected_wait():
            restored = restoring.restore(self._run, self._state, which)
        step, first = (restored[0], restored[1].first_settings) if restored else (0, None)
        if is_start and built is not None and first is not None:
            report_replaced(built, first, self._state)
        elif restored:
            report_replaced(unscheduled, {}, self._state)
        self._start.first_settings = built if first is None else (built or {}) | first
        return step

    def steps(self) -> list[int]:
        """The steps that can be restored, in the order in which they were saved."""
        self._begin("steps()")

        def look() -> list[int]:
            return restorable_steps(self._directory, self._run.damaged) if is_main() else []

        return broadcast(run_on_all_ranks(f"Could not read {self._directory}", look))

    def export(self, path: str | os.PathLike[str], *, name: str | None = None) -> None:
        """Write a model's current weights to a `.safetensors` file, or `.pt`, `.pth` or `.bin`.

        The bare model loads them strictly, without torchcrew. `name` picks one of several models,
        and by default it is `model`. A PEFT model's file suits `from_pretrained` if it has one of
        Hugging Face's file names.
        """
        path = _as_path(path, "export")
        self._begin("export()")
        with activity.expected_wait():
            export_weights(self._state, path, name)

    def _begin(self, call: str) -> None:
        # Before the waits that may be long, so that a rank which calls alone shows as a stall.
        calls = all_gather(f"{call} of {', '.join(self._state)}")
        for rank, other in enumerate(calls):
            if other != calls[0]:
                raise UsageError(
                    f"rank 0 called {calls[0]} while rank {rank} called {other}. Make the same "
                    "Checkpointer calls, with the same step, on every rank"
                )
        self._crash.agree()
        with activity.expected_wait():
            saving.wait_for_background(self._directory)


def _as_path(value: Any, caller: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "://" in str(value):
        raise UsageError(
            f'{caller} needs a path on a file system, such as "runs/a", not {value!r:.80}'
        )
    return Path(value).expanduser()


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name}={value!r} must be a whole number, at least {least}")
    return operator.index(value)
