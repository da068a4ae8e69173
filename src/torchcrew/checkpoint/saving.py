"""Write one checkpoint: each rank its own files, then rank 0 the index and the manifest."""

import contextlib
import json
import pickle
import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from torchcrew.checkpoint import directory as folders
from torchcrew.checkpoint import manifest as manifests
from torchcrew.checkpoint import tensors
from torchcrew.checkpoint.bucket_order import bucket_orders
from torchcrew.checkpoint.capture import Capture, State, buffer_sums
from torchcrew.checkpoint.failures import CheckpointError, tell, together
from torchcrew.checkpoint.manifest import FileSum, Manifest
from torchcrew.checkpoint.random_state import get_random_state
from torchcrew.checkpoint.values import encode
from torchcrew.runtime import groups
from torchcrew.runtime.collectives import broadcast
from torchcrew.runtime.identity import get_rank, get_world_size, is_main

# A rank that fails removes this file, which needs no free space, and so tells rank 0 to give up.
_GOING_WELL = "going-well"


@dataclass
class Save:
    """A planned save. What remains needs no collective, so any thread may do it."""

    folder: Path
    manifest: Manifest
    rank: int
    description: dict[str, object]
    writing: tensors.Writing

    def write(self) -> None:
        """Write this rank's files, and last a receipt for rank 0."""
        try:
            name = manifests.state_file(self.rank)
            manifests.write_durably(self.folder / name, json.dumps(self.description).encode())
            results = self.writing.write()
            names = {name, *(result.storage_data.relative_path for result in results)}
            sums = [(name, manifests.sum_of(self.folder / name)) for name in names]
            receipt = [(name, found.size, found.crc32) for name, found in sums], results
            draft = self._receipt(self.rank).with_suffix(".draft")
            manifests.write_durably(draft, pickle.dumps(receipt))
            draft.rename(self._receipt(self.rank))
        except BaseException:
            with contextlib.suppress(OSError):
                (self.folder / _GOING_WELL).unlink()
            raise

    def finish(self, keep: int | None, damaged: Collection[str]) -> None:
        """On rank 0, once all ranks have written: make it a checkpoint, then remove old ones."""
        if self.rank != 0 or not self._wait_for_receipts():
            return
        files, results = {}, []
        for rank in range(self.manifest.world_size):
            sums, written = tensors.unpickle(self._receipt(rank))
            files.update({name: FileSum(size, crc32) for name, size, crc32 in sums})
            results.append(written)
        self.writing.write_index(results)
        files[tensors.INDEX] = manifests.sum_of(self.folder / tensors.INDEX)
        for path in list(self.folder.iterdir()):
            if path.name not in files:
                path.unlink()
        self.manifest.files = dict(sorted(files.items()))
        manifests.write_manifest(self.folder, self.manifest)
        folders.publish(self.folder, self.manifest.step)
        folders.prune(self.folder.parent, keep, damaged)

    def discard(self) -> None:
        """Free the space of a save that failed."""
        if self.rank == 0:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _receipt(self, rank: int) -> Path:
        return self.folder / f"{rank}.receipt"

    def _wait_for_receipts(self) -> bool:
        deadline = time.monotonic() + max(groups.timeout, groups.DEFAULT_TIMEOUT).total_seconds()
        while _GOING_WELL in (present := {path.name for path in self.folder.iterdir()}):
            ranks = range(self.manifest.world_size)
            if not (late := [rank for rank in ranks if self._receipt(rank).name not in present]):
                return True
            if time.monotonic() > deadline:
                raise CheckpointError(f"rank {late[0]} has not finished writing. See if it died")
            time.sleep(0.02)
        return False  # The rank that failed reports why.


def plan_save(directory: Path, step: int, state: State, damaged: Collection[str]) -> Save:
    """The collective part of a save."""
    doing = failed_to_save(directory, step)
    sums = together(doing, lambda: buffer_sums(state))
    firsts = broadcast(sums)
    own = {place for place in sums if sums[place] != firsts.get(place)}
    capture = together(doing, lambda: Capture(state, own))
    sequence = together(doing, lambda: _make_room(directory, step, damaged) if is_main() else 0)
    folder = open_folder(directory, doing)
    description = {
        "entries": capture.entries,
        "buckets": together(doing, lambda: bucket_orders(state)),
        "random": encode(get_random_state(), (), lambda place, tensor: ""),
    }
    manifest = Manifest(manifests.FORMAT, manifests.VERSION, step, sequence, get_world_size(), {})
    writing = tensors.plan_writing(capture.tensors, folder, doing)
    return Save(folder, manifest, get_rank(), description, writing)


def failed_to_save(directory: Path, step: int) -> str:
    return f"Could not save step {step} in {directory}"


def open_folder(directory: Path, doing: str) -> Path:
    """A new folder for a save, once it is certain that every rank sees it."""

    def make() -> str:
        folder = folders.unfinished_folder(directory)
        folder.mkdir(parents=True)
        (folder / _GOING_WELL).touch()
        return folder.name

    folder = directory / broadcast(together(doing, lambda: make() if is_main() else ""))
    try:
        together(doing, lambda: folders.require_visible(folder / _GOING_WELL, directory))
    except CheckpointError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def _make_room(directory: Path, step: int, damaged: Collection[str]) -> int:
    """Remove leftovers, and return the new checkpoint's sequence number."""
    found = folders.scan(directory)
    if directory.exists():
        folders.remove_unfinished(directory)
    sound = [entry for entry in found if entry.manifest and entry.name not in damaged]
    if sound and sound[0].step > step:
        tell(
            f"saving step {step} in {directory}, which already holds step {sound[0].step}. The "
            "new one counts as the newest. To continue the earlier run, call restore() first"
        )
    return 1 + max((entry.manifest.sequence for entry in found if entry.manifest), default=0)
