"""Saving the state of the last call of `autosave` when the run fails.

No collective works by then, so a thread of each rank takes part through files in one folder:

1. The rank says which call it has reached. One that is behind may catch up, and none goes further.
2. It offers what it still holds of its latest calls.
3. The rank that made the folder leads. It picks the newest call that is whole, and gives orders.
4. Each rank writes its part, and the leader publishes the checkpoint and removes the folder.
"""

import _thread
import atexit
import copy
import functools
import hashlib
import math
import os
import secrets
import shutil
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchcrew.checkpoint import directory as folders
from torchcrew.checkpoint import saving, tensors
from torchcrew.checkpoint.capture import State, all_parameters, optimizers_in
from torchcrew.checkpoint.changes import Outline
from torchcrew.checkpoint.crash.call_record import CallRecord, CallRecorder
from torchcrew.checkpoint.crash.fingerprints import note_step
from torchcrew.checkpoint.crash.parts import HeldState, write_item
from torchcrew.checkpoint.crash.plan import Offer, WriteOrder, plan
from torchcrew.checkpoint.failures import CheckpointError, describe
from torchcrew.checkpoint.run_folder import RunFolder
from torchcrew.diagnosis.observations import TOO_LATE, SafeStep
from torchcrew.diagnosis.report import safe_line
from torchcrew.models.consistency.saved import Placeholders
from torchcrew.protocol import messages as m
from torchcrew.runtime import activity, groups, updates
from torchcrew.runtime.collectives import broadcast
from torchcrew.runtime.identity import get_rank, get_world_size, is_distributed
from torchcrew.system import exit_status
from torchcrew.system.files import write_whole
from torchcrew.text import say
from torchcrew.torch_private.autograd import untraced
from torchcrew.torch_private.groups import store_of

T = TypeVar("T")

LEAST_SECONDS = 30.0  # The deadline, to which a second is added for each of these:
_PARAMETER_BYTES = 10 << 20
_ARRIVAL_SECONDS = 10.0  # A rank that has not come by then counts as lost.
_CATCH_UP_SECONDS = 10.0
_MOST_RECORDS = 64  # Of calls that a device has yet to reach.
_OVER = "over"
_RUN_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")


class CrashSaver:
    """Follows one Checkpointer's calls of `autosave`, and saves the last of them at a failure."""

    def __init__(self, run: RunFolder, state: State, placeholders: Placeholders) -> None:
        self._placeholders = placeholders
        self.directory, self.seconds = run.directory, LEAST_SECONDS
        self._run, self._state, self._recorder = run, state, CallRecorder(state)
        self._optimizers = list(optimizers_in(state).values())
        self._token = ""
        self._records: list[CallRecord] = []
        self._steps_at_call = self._body_ended = 0
        self._last_save: tuple[int, int | None] = 0, None  # The record before it, and its step.
        self._wake, self._done = threading.Event(), threading.Event()
        self._gone: set[int] = set()
        self._has_ended = False  # The script has, so this rank makes no more calls.
        self._target: float = math.inf  # The call beyond which the script may not go.
        self._deadline = math.inf

    def agree(self) -> None:
        """Name the folder of this run's failure, alike on every rank and waiting for none."""
        if self._token:
            return
        if activity.launch:
            names = repr([activity.launch.environment.get(name) for name in _RUN_VARIABLES])
            self._token = hashlib.sha256(names.encode()).hexdigest()[:16]
        elif is_distributed() and (store := store_of(groups.world())) is not None:
            # The first rank to come sets it. torchrun's store outlives a restart.
            key = f"torchcrew/failure/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
            self._token = store.compare_set(key, "", secrets.token_hex(8)).decode()
        else:
            self._token = broadcast(secrets.token_hex(8))

    def remember(self, step: int, start: Outline, *, awaits_body: bool) -> None:
        if self._steps() == self._steps_at_call:  # Otherwise the new record is the one to save.
            self.hold()
        if self._done.is_set():
            return
        records = [*self._records, self._recorder.record(step, start)]
        records[-1].awaits_body = awaits_body
        # The call before the last is of use when some ranks have taken one step more than others.
        ready = sorted({record.number for record in records if record.is_ready()})
        oldest = min(ready[-2:], default=0)
        self._records = [each for each in records if each.number >= oldest][-_MOST_RECORDS:]
        self._steps_at_call, self._start = self._steps(), start
        if self not in activity.savers:
            self._watch()

    def note_body_end(self, has_changed: bool) -> None:
        """Of the loop, with whether that has changed the state since the latest call."""
        if has_changed and self._records and self._target:
            record = self._recorder.record(self._records[-1].step, self._start, after_body=True)
            self._records = [*self._records, record]
        elif self._records and not has_changed:
            self._records[-1].awaits_body = False
        self._body_ended = self._call()

    def note_save(self, step: int) -> None:
        """It is newer than the calls so far, also those of another Checkpointer."""
        for saver in self, *activity.savers:
            if isinstance(saver, CrashSaver) and saver.directory == self.directory:
                saver._last_save = saver._key(), step

    def note_restore(self) -> None:
        self._records = []
        self._recorder.forget_layout()

    def hold(self) -> None:
        """Keep the script from changing the state that is being saved."""
        while self._call() >= self._target and time.monotonic() < self._deadline:
            if self._done.wait(0.01):
                return

    def begin(self, gone: Collection[int] = (), *, has_ended: bool = False) -> None:
        self._gone.update(gone)
        self._has_ended |= has_ended
        if not self._wake.is_set():
            self._deadline, self._target = time.monotonic() + self.seconds, self._reach()
            self._wake.set()

    def wait(self) -> None:
        if self._wake.is_set() and not self._done.wait(self._deadline - time.monotonic()):
            self._done.set()
            if not activity.launch:  # Its report says so. The directory may be what hangs.
                say(f"{self.directory} keeps its last checkpoint: {TOO_LATE}")

    def _watch(self) -> None:
        self.agree()
        self._rank, self._size = get_rank(), get_world_size()
        self._folder = folders.unfinished_folder(self.directory, self._token)
        sizes = (p.numel() * p.element_size() for p in all_parameters(self._state).values())
        self.seconds = LEAST_SECONDS + sum(sizes) / _PARAMETER_BYTES
        for other in [each for each in activity.savers if each.directory == self.directory]:
            activity.savers.remove(other)
        activity.savers.add(self)
        _hook_into_process()
        if launch := activity.launch:
            launch.send(m.Autosaving(self._rank, activity.saver_seconds()))
            if self._rank == 0:
                with suppress(OSError, CheckpointError):
                    launch.send(m.Saved(self._newest()))
        # Now, since Python 3.12 starts none at exit. A script that joins all threads sees none.
        _thread.start_new_thread(_serve, (weakref.ref(self), self._wake, self._size))

    def _call(self) -> int:
        return self._records[-1].number if self._records else 0

    def _key(self) -> int:
        return self._records[-1].key if self._records else 0

    def _steps(self) -> int:
        return updates.steps_begun(self._optimizers)

    def _reach(self) -> int:
        """The earliest call whose weights this rank has, or is going to have."""
        return self._call() + (self._steps() != self._steps_at_call and not self._has_ended)

    def look(self) -> bool:
        """Save if the run has failed. Returns whether there is no need to look again."""
        if self not in activity.savers:
            return True
        for record in self._records:
            record.is_ready()  # So that it is seen to be before a collective fails.
        if self._size > 1 and _exists(self._folder):
            self.begin()
        if not self._wake.is_set():
            return False
        try:
            self._take_part()
        except Exception as error:  # noqa: BLE001 - It must not take the failure's place.
            self._tell(self._newest(describe(error)))
        finally:
            self._done.set()
        return True

    def _take_part(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            self._folder.mkdir()
        except FileExistsError:
            with suppress(_Over, FileNotFoundError):  # The leader tells what has come of it.
                self._save(leads=False)
            return
        safe = None
        try:
            safe = self._save(leads=True)
        except Exception as error:  # noqa: BLE001 - As in `look`.
            safe = self._newest(describe(error))
        finally:
            is_anyone_late = bool(self._awaited("here", range(self._size)))
            if safe:
                self._tell(safe)
            if is_anyone_late:  # It must not take itself for the first, and save once more.
                (self._folder / _OVER).touch()
            else:
                shutil.rmtree(self._folder.rename(folders.unfinished_folder(self.directory)))

    def _save(self, *, leads: bool) -> SafeStep | None:
        present = self._await_ranks()
        records = [record for record in self._records if record.is_ready()]
        for record in list(records):
            # Another rank has changed its state after the call, and this one has not.
            has_ended = record.key % 2 == 0 and record.number <= self._body_ended
            is_asked = record.key + 1 in set(present.values()) - {each.key for each in records}
            if has_ended and is_asked:
                records.append(copy.copy(record))
                records[-1].key += 1
        held = HeldState(self._rank, self._placeholders.with_inf)
        held.open(records)
        has_stepped = self._steps() != self._steps_at_call
        offers = {
            each.key: held.offer(each, has_stepped or each.number != self._call())
            for each in records
        }
        self._post(self._rank, "offer", offers)
        if leads:
            return self._lead(sorted(present), lambda order: self._write(order, records, held))
        self._until(lambda: not self._awaited("order", [self._rank]))
        try:
            self._write(self._read(self._rank, "order", WriteOrder), records, held)
        except Exception as error:  # noqa: BLE001 - The leader tells it.
            self._post(self._rank, "written", f"{describe(error)} on rank {self._rank}")
        else:
            self._post(self._rank, "written", "")
        self._until(lambda: False)
        return None

    def _await_ranks(self) -> dict[int, int]:
        """Wait for the others, and for this rank to reach their call. Returns each one's record."""
        self._post(self._rank, "here", (self._reach(), self._has_ended, self._key()))
        came: dict[int, tuple[int, bool, int]] = {}

        def have_all_come() -> bool:
            late = self._awaited("here", range(self._size))
            for rank in set(range(self._size)) - {*late, *came}:
                with suppress(FileNotFoundError):
                    came[rank] = self._read(rank, "here", tuple[int, bool, int])
            last_calls = [call for call, has_ended, _ in came.values() if has_ended]
            self._target = min(last_calls, default=max(call for call, *_ in came.values()))
            return not late

        def has_caught_up() -> bool:
            due = [record for record in self._records if record.number <= self._target]
            needs_body = any(key == 2 * self._target + 1 for *_, key in came.values())
            needs_body |= bool(due) and due[-1].awaits_body
            reached = self._body_ended if needs_body else self._call()
            is_there = self._has_ended or reached >= self._target
            return is_there and all(record.is_ready() for record in due)

        self._until(have_all_come, _ARRIVAL_SECONDS)
        self._until(has_caught_up, _CATCH_UP_SECONDS)
        self._target = 0
        # Catching up may have given a rank a later record than the one that it came with.
        self._post(self._rank, "record", self._key())
        self._until(lambda: not self._awaited("record", came))
        # A regular save that is under way can only be completed with every rank's part.
        is_whole = len(came.keys() - self._gone) == self._size
        if (writing := saving.background_save(self.directory)) and writing.is_alive():
            writing.join(self.seconds / 3 if is_whole else 1)
        silent = self._awaited("record", came, even_gone=True)
        return {r: came[r][-1] if r in silent else self._read(r, "record", int) for r in came}

    def _lead(self, present: list[int], write: Callable[[WriteOrder], None]) -> SafeStep:
        self._until(lambda: not self._awaited("offer", present))
        live = [rank for rank in present if rank not in self._gone]
        offers = {rank: self._read(rank, "offer", dict[int, Offer]) for rank in live}
        lost = sorted(set(range(self._size)) - set(live))
        folder, newest = folders.unfinished_folder(self.directory), self._newest()
        reasons: list[str] = []
        for key in sorted(set.intersection(*map(set, offers.values())), reverse=True):
            if key <= self._last_save[0] and newest.step == self._last_save[1]:
                return msgspec.structs.replace(newest, obstacle=next(iter(reasons), ""))
            try:
                of_call = {rank: each[key] for rank, each in offers.items()}
                orders = plan(of_call, lost, key, folder.name)
            except CheckpointError as obstacle:
                reasons.append(str(obstacle))
                continue
            step = offers[self._rank][key].step
            cut_short = any(offer.cut_short for offer in of_call.values())
            try:
                self._publish(step, orders, folder, write, cut_short=cut_short)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
            if cut_short:
                return self._newest(
                    "the loop changes the state after autosave, and was cut short. "
                    f"restore({step}) loads that step without those changes"
                )
            return SafeStep(str(self.directory), step, at_failure=True, lost=tuple(lost))
        if not reasons and not self._records:
            reasons.append("autosave had not been called since restore()")
        return self._newest([*reasons, "some rank had not reached the last call of autosave"][0])

    def _publish(
        self,
        step: int,
        orders: dict[int, WriteOrder],
        folder: Path,
        write: Callable[[WriteOrder], None],
        *,
        cut_short: bool,
    ) -> None:
        manifest = self._run.begin_save_at_failure(step)
        manifest.cut_short = cut_short
        manifest.world_size, manifest.lost = self._size, orders[min(orders)].stands_for
        folder.mkdir()
        others = [rank for rank in orders if rank != self._rank]
        for rank in others:
            self._post(rank, "order", orders[rank])
        write(orders[self._rank])
        self._until(lambda: not self._awaited("written", others))
        for rank in others:
            if self._awaited("written", [rank], even_gone=True):
                raise CheckpointError(f"rank {rank} died before it had written its part")
            if error := self._read(rank, "written", str):
                raise CheckpointError(error)
        writes = [orders[rank].writes if rank in orders else [] for rank in range(self._size)]
        index = tensors.index_of([[write_item(*each) for each in own] for own in writes])
        saving.complete(folder, manifest, index)
        self._run.prune(manifest)

    def _write(self, order: WriteOrder, records: list[CallRecord], held: HeldState) -> None:
        (record,) = (each for each in records if each.key == order.record)
        folder, notes = self.directory / order.folder, record.describe({})[1]
        description, pieces = record.describe(order.renamed)[0], dict(order.writes)

        def content(name: str) -> Any:
            return held.content(record, notes[pieces[name].key], pieces[name])

        folders.require_visible(folder, self.directory)
        items = [write_item(*each) for each in order.writes]
        results = tensors.write_items(folder, self._rank, items, content)
        saving.write_part(folder, self._rank, description, results)
        for rank in order.stands_for:
            saving.write_part(folder, rank, {**description, "copy_of": self._rank}, [])

    def _newest(self, obstacle: str = "") -> SafeStep:
        entries = folders.scan(self.directory) if self.directory.is_dir() else ()
        newest = self._run.newest_sound(entries)
        return SafeStep(str(self.directory), newest.step if newest else None, obstacle=obstacle)

    def _tell(self, safe: SafeStep) -> None:
        if activity.launch:
            activity.launch.send(m.Saved(safe, final=True))
        else:
            say(safe_line(safe))

    def _post(self, rank: int, kind: str, content: object) -> None:
        write_whole(self._folder / f"{rank}.{kind}", msgspec.msgpack.encode(content))

    def _read(self, rank: int, kind: str, shape: type[T]) -> T:
        return msgspec.msgpack.decode((self._folder / f"{rank}.{kind}").read_bytes(), type=shape)

    def _awaited(self, kind: str, ranks: Collection[int], *, even_gone: bool = False) -> list[int]:
        """Those of the ranks that live, and whose file of this kind is not there yet."""
        names, gone = set(os.listdir(self._folder)), () if even_gone else self._gone
        if _OVER in names:
            raise _Over
        return [rank for rank in ranks if f"{rank}.{kind}" not in names and rank not in gone]

    def _until(self, condition: Callable[[], bool], seconds: float = math.inf) -> None:
        limit = time.monotonic() + seconds
        while not condition() and (now := time.monotonic()) < limit:
            if now > self._deadline:
                raise CheckpointError(TOO_LATE)
            self._awaited("", ())
            time.sleep(min(max(0.01, self._size / 2000), 0.5))


class _Over(Exception):
    """The leader has finished."""


def _serve(saver: "weakref.ref[CrashSaver]", wake: threading.Event, size: int) -> None:
    """It holds the saver only for a moment, so that a model that the script drops is freed."""
    while (alive := saver()) and not alive.look():
        del alive
        wake.wait(min(max(0.25, size / 100), _ARRIVAL_SECONDS / 2))


def _exists(path: Path) -> bool:
    with suppress(OSError):
        os.close(os.open(path.parent, os.O_RDONLY))  # NFS then forgets that it was missing.
        return path.exists()
    return False


@functools.cache
def _hook_into_process() -> None:
    @untraced
    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for saver in list(activity.savers):
            saver.hold()
        note_step(optimizer)

    @atexit.register
    def after_exception() -> None:
        if hasattr(sys, "last_value"):  # Python has printed an exception that nothing caught.
            activity.save_at_failure()
        for saver in list(activity.savers):
            saver.wait()

    def before_exit(status: int) -> None:
        if status and not activity.stop_signal:
            activity.save_at_failure()

    if not activity.launch:  # Our launcher sees the status itself.
        exit_status.call_at_request(before_exit)
    register_optimizer_step_pre_hook(before_step)
    os.register_at_fork(after_in_child=activity.savers.clear)
