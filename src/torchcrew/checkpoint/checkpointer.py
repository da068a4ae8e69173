"""`Checkpointer`, the public calls that save, restore and export a run."""

import operator
import os
from pathlib import Path
from typing import Any

from torchcrew.checkpoint import saving
from torchcrew.checkpoint.autosave import Schedule
from torchcrew.checkpoint.capture import optimizers_in
from torchcrew.checkpoint.changes import outline_of
from torchcrew.checkpoint.export import export_weights
from torchcrew.checkpoint.failures import CheckpointError, run_on_all_ranks
from torchcrew.checkpoint.restoring import restore_newest
from torchcrew.errors import UsageError
from torchcrew.models.consistency.saved import find_fault
from torchcrew.runtime import activity, updates
from torchcrew.runtime.collectives import all_gather
from torchcrew.torch_private.checkpoint_index import require_index


class Checkpointer:
    """Saves a run, and restores it under any strategy and world size.

    Every rank must make every call. All hosts must share `directory`.

    Args:
        directory: Where the checkpoints of this run, and of no other, are kept.
        keep: How many of the newest checkpoints to keep, or None for all.
        **state: Models, optimizers, schedulers, sharded loaders, a History, or anything else
            with `state_dict` and `load_state_dict`. The random state is always included.
    """

    def __init__(
        self, directory: str | os.PathLike[str], *, keep: int | None = 3, **state: Any
    ) -> None:
        self._directory = _as_path(directory, "Checkpointer").resolve()
        self._keep = None if keep is None else _whole_number("keep", keep, least=1)
        self._state = state
        self._schedule = Schedule()
        self._damaged: set[str] = set()
        if not state:
            raise UsageError(
                "Checkpointer has nothing to save. Name the state, as in "
                "Checkpointer(directory, model=model, optimizer=optimizer)"
            )
        for name, value in state.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise UsageError(
                    f"Checkpointer cannot save {name}: a {type(value).__name__} has no state_dict "
                    "and load_state_dict. Pass the object, not its state, and a DataLoader "
                    "through torchcrew.shard"
                )
        updates.watch()
        self._start = outline_of(state)
        self._has_restored = False
        if optimizers_in(state):  # It may have been built late in the run, just for a save.
            self._start.trainable = {}

    def save(self, step: int, *, blocking: bool = True) -> None:
        """Save the state as it is now, then remove the checkpoints beyond `keep`.

        With `blocking=False` it returns once the state is copied, and a thread writes it. The
        next call waits for that thread, and raises if it failed. So does the end of the script.
        """
        step = _whole_number("step", step, least=0)
        require_index()
        self._begin(f"save({step})")
        fault = find_fault(self._state)
        keep = None if fault else self._keep  # A faulty state must not evict a good one.
        context = saving.failed_to_save(self._directory, step)
        save = saving.plan_save(self._directory, step, self._state, self._start, self._damaged)
        try:
            with activity.expected_wait():
                if blocking or fault:
                    run_on_all_ranks(context, save.write)
                    run_on_all_ranks(context, lambda: save.finish(keep, self._damaged))
                else:
                    run_on_all_ranks(context, save.writer.snapshot)
                    saving.start_in_background(save, self._keep, self._damaged)
        except CheckpointError:
            save.discard()
            raise
        if fault:
            raise fault

    def autosave(self, step: int, *, every: int | None = None) -> None:
        """Call it after each optimizer step. It saves in the background when a save is due.

        That is each `every` steps, or by default by the clock. After a stopping signal, all ranks
        save at one call and exit.
        """
        step = _whole_number("step", step, least=0)
        every = None if every is None else _whole_number("every", every, least=1)
        due, stop = self._schedule.decide(step, every)
        if due:
            self.save(step, blocking=stop)
        if stop:
            raise SystemExit

    def restore(self) -> int:
        """Load the newest checkpoint and return its step, or return 0 if there is none.

        A damaged checkpoint is skipped for the one before, with a warning. If none can be
        opened, or the state does not fit, it raises.
        """
        require_index()
        self._begin("restore()")
        if not self._has_restored:  # A resumed script will come here with the objects as they are.
            self._start, self._has_restored = outline_of(self._state), True
        with activity.expected_wait():
            return restore_newest(self._directory, self._state, self._damaged.add)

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
