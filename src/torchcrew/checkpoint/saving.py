"""Writing one checkpoint, at once or in a thread.

Each rank writes its own files, and then rank 0 the index and the manifest.
"""

import atexit
import contextlib
import functools
import json
import os
import pickle
import shutil
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from torchcrew.checkpoint import directory as folders
from torchcrew.checkpoint import manifest as manifests
from torchcrew.checkpoint import tensors
from torchcrew.checkpoint.bucket_order import bucket_orders
from torchcrew.checkpoint.capture import Capture, State, optimizers_in, take_entries, update_count
from torchcrew.checkpoint.changes import Outline, changes_since
from torchcrew.checkpoint.failures import CheckpointError, describe, run_on_all_ranks
from torchcrew.checkpoint.gradients import waiting_gradients
from torchcrew.checkpoint.lock import released_locks
from torchcrew.checkpoint.manifest import FileSum, Manifest
from torchcrew.checkpoint.run_folder import RunFolder
from torchcrew.checkpoint.values import encode_plain
from torchcrew.diagnosis.observations import SafeStep
from torchcrew.models.wrapped import is_dtensor
from torchcrew.protocol import messages as m
from torchcrew.runtime import activity, groups
from torchcrew.runtime.checksums import checksum
from torchcrew.runtime.collectives import all_gather, broadcast
from torchcrew.runtime.identity import get_rank, get_world_size, is_distributed, is_main
from torchcrew.runtime.seeds import get_random_state
from torchcrew.system.files import write_whole
from torchcrew.text import say
from torchcrew.torch_private.checkpoint_index import file_name

# A rank that fails removes this file, which needs no free space, and so tells rank 0 to give up.
_IN_PROGRESS = "in-progress"

# By directory, so that a second Checkpointer on the same one waits too.
_running: dict[Path, "SaveThread"] = {}


@dataclass
class PendingSave:
    """A save that is planned but not written. The rest needs no collective, so suits a thread."""

    run: RunFolder
    folder: Path
    manifest: Manifest
    rank: int
    description: dict[str, object]
    writer: tensors.TensorWriter

    def write(self) -> None:
        """Write this rank's files, and last a receipt for rank 0."""
        try:
            write_part(self.folder, self.rank, self.description, self.writer.write())
        except BaseException:
            with contextlib.suppress(OSError):
                (self.folder / _IN_PROGRESS).unlink()
            raise

    def finish(self, *, prune: bool = True) -> None:
        """On rank 0, once all ranks have written: make it a checkpoint, then remove old ones."""
        if self.rank != 0 or not self._wait_for_receipts():
            return
        assert self.writer.index is not None
        complete(self.folder, self.manifest, self.writer.index)
        if prune:
            self.run.prune(self.manifest)

    def discard(self) -> None:
        """Free the space of a save that failed."""
        _discard(self.folder, self.rank)

    def _wait_for_receipts(self) -> bool:
        deadline = time.monotonic() + max(groups.timeout, groups.DEFAULT_TIMEOUT).total_seconds()
        while _IN_PROGRESS in (present := {path.name for path in self.folder.iterdir()}):
            ranks = range(self.manifest.world_size)
            if not (late := [rank for rank in ranks if _receipt(rank) not in present]):
                return True
            if time.monotonic() > deadline:
                raise CheckpointError(f"rank {late[0]} has not finished writing. See if it died")
            time.sleep(0.02)
        return False  # The rank that failed reports why.


def _discard(folder: Path, rank: int) -> None:
    if rank == 0:
        shutil.rmtree(folder, ignore_errors=True)


def write_part(folder: Path, rank: int, description: object, results: list[Any]) -> None:
    """Once a rank's tensors are written: write its own file, and last a receipt."""
    name = manifests.state_file(rank)
    manifests.write_durably(folder / name, json.dumps(description).encode())
    names = {name, *(file_name(result.storage_data) for result in results)}
    sums = [(name, manifests.sum_of(folder / name)) for name in names]
    receipt = [(name, found.size, found.crc32) for name, found in sums], results
    write_whole(folder / _receipt(rank), pickle.dumps(receipt), durable=True)


def complete(folder: Path, manifest: Manifest, index: Any) -> None:
    """Make a checkpoint of a folder that holds every rank's receipt."""
    files, results = {}, []
    for rank in range(manifest.world_size):
        sums, written = tensors.unpickle(folder / _receipt(rank))
        files.update({name: FileSum(size, crc32) for name, size, crc32 in sums})
        results.append(written)
    tensors.write_index(folder, index, results)
    files[tensors.INDEX] = manifests.sum_of(folder / tensors.INDEX)
    for path in list(folder.iterdir()):
        if path.name not in files:
            path.unlink()
    manifest.files = dict(sorted(files.items()))
    manifests.write_manifest(folder, manifest)
    folders.publish(folder, manifest.step)
    if activity.launch and not manifest.nan:  # For the report, should no rank live to tell it.
        activity.launch.send(m.Saved(SafeStep(str(folder.parent), manifest.step)))


def _receipt(rank: int) -> str:
    return f"{rank}.receipt"


def plan_save(
    run: RunFolder, step: int, state: State, start: Outline, *, name: str | None, nan: bool
) -> PendingSave:
    """The collective part of a save."""
    context = failed_to_save(run.directory, step)
    entries = run_on_all_ranks(context, lambda: take_entries(state))
    changes = run_on_all_ranks(context, lambda: changes_since(start, state))
    gradients = run_on_all_ranks(context, lambda: waiting_gradients(state))
    capture = run_on_all_ranks(context, lambda: Capture(entries, gradients, {}))
    if renamed := _own_keys(capture.tensors, context):
        capture = Capture(entries, gradients, renamed)
    manifest = run.begin_save(step, context, name=name, nan=nan)
    folder = open_folder(run.directory, context)
    description = {
        "entries": capture.entries,
        "changes": msgspec.to_builtins(changes),
        "gradients": capture.gradients,
        "updates": update_count(optimizers_in(state).values()),
        "buckets": run_on_all_ranks(context, lambda: bucket_orders(state)),
        "random": encode_plain(get_random_state()),
    }
    writer = tensors.plan_writer(capture.tensors, folder, context)
    return PendingSave(run, folder, manifest, get_rank(), description, writer)


def _own_keys(tensors: dict[str, Any], context: str) -> dict[str, str]:
    """Other keys for the tensors that differ from rank 0's. Ranks that agree get the same one."""
    if not is_distributed():
        return {}
    size = get_world_size()
    whole = {key: tensor for key, tensor in tensors.items() if not is_dtensor(tensor)}
    # One that is sharded over some of the ranks may be another tensor on the rest.
    partial = {k: t for k, t in tensors.items() if k not in whole and t.device_mesh.size() < size}
    sums, own_shards = run_on_all_ranks(
        context,
        lambda: (
            {key: checksum(tensor) for key, tensor in whole.items()},
            {key: checksum(tensor.to_local()) for key, tensor in partial.items()},
        ),
    )
    shards = all_gather(own_shards)
    for key, tensor in partial.items():
        parts = [shards[rank].get(key) for rank in tensor.device_mesh.mesh.flatten().tolist()]
        sums[key] = zlib.crc32(repr(parts).encode())
    firsts = broadcast(sums)
    return {key: f"{crc:08x}/{key}" for key, crc in sums.items() if crc != firsts.get(key)}


def failed_to_save(directory: Path, step: int) -> str:
    return f"Could not save step {step} in {directory}"


def open_folder(directory: Path, context: str) -> Path:
    """A new folder for a save, once it is certain that every rank sees it."""

    def make() -> str:
        folder = folders.unfinished_folder(directory)
        folder.mkdir(parents=True)
        (folder / _IN_PROGRESS).touch()
        return folder.name

    folder = directory / broadcast(run_on_all_ranks(context, lambda: make() if is_main() else ""))
    try:
        run_on_all_ranks(context, lambda: folders.require_visible(folder / _IN_PROGRESS, directory))
    except CheckpointError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


class SaveThread(threading.Thread):
    """The thread of a background save. It is no daemon, so the script's end waits for it."""

    def __init__(self, save: PendingSave) -> None:
        super().__init__(name="torchcrew-checkpoint", daemon=False)
        self.save, self.discard = save, functools.partial(_discard, save.folder, save.rank)
        self.context = f"{failed_to_save(save.folder.parent, save.manifest.step)} in the background"
        self.owner = os.getpid()
        self.error: Exception | None = None
        self.seconds = 0.0  # How long it took, once it has ended.

    def run(self) -> None:
        start = time.monotonic()
        try:
            self.save.write()
            self.save.finish()
        except Exception as error:  # noqa: BLE001 - Raised again by the next call.
            self.error = error
            say(f"{self.context}: {describe(error)}")
        del self.save  # It holds a copy of the state, and the directory's lock.
        self.seconds = time.monotonic() - start

    def raise_error(self) -> None:
        if self.error:
            raise self.error


def start_in_background(save: PendingSave) -> None:
    thread = _running[save.folder.parent] = SaveThread(save)
    thread.start()


def background_save(directory: Path) -> SaveThread | None:
    """The latest save into `directory`, if it was in the background and nobody has awaited it."""
    return _running.get(directory)


def wait_for_background(directory: Path) -> None:
    """Wait for the save into `directory`, if there is one. If it failed, raise on every rank."""
    if (thread := _running.get(directory)) and thread.owner == os.getpid():
        thread.join()
        del _running[directory]
        try:
            run_on_all_ranks(thread.context, thread.raise_error)
        finally:
            thread.discard()


@contextlib.contextmanager
def released_directories() -> Iterator[None]:
    """Let ranks that this process waits for go on from its last saves, as part of its own run."""
    for thread in list(_running.values()):
        thread.join()
    with released_locks():
        yield


@atexit.register
def _fail_if_a_save_did() -> None:
    # With no call left to raise from, the exit status is the only way to tell a scheduler.
    if any(thread.error and thread.owner == os.getpid() for thread in _running.values()):
        sys.stdout.flush()
        os._exit(1)
