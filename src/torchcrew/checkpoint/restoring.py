"""Find the newest sound checkpoint, and load it."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchcrew.checkpoint import directory as folders
from torchcrew.checkpoint import manifest as manifests
from torchcrew.checkpoint.bucket_order import rehearse
from torchcrew.checkpoint.capture import State
from torchcrew.checkpoint.directory import Found
from torchcrew.checkpoint.failures import CheckpointError, Damaged, some, tell, together
from torchcrew.checkpoint.manifest import Manifest
from torchcrew.checkpoint.random_state import set_random_state
from torchcrew.checkpoint.rebuild import prepare
from torchcrew.checkpoint.saving import open_folder
from torchcrew.checkpoint.tensors import Reading
from torchcrew.checkpoint.values import decode
from torchcrew.data.randomness import derive
from torchcrew.runtime.collectives import broadcast
from torchcrew.runtime.identity import get_rank, get_world_size, is_distributed, is_main
from torchcrew.runtime.seeds import seed_everything


def restore_newest(directory: Path, state: State, on_damage: Callable[[str], None]) -> int:
    doing = f"Could not restore from {directory}"
    found = broadcast(together(doing, lambda: _look(directory) if is_main() else []))
    if not found:
        _check_shared(directory)
        return 0
    faults = []
    for entry in found:
        try:
            manifest, reading = _open(directory, entry)
        except Damaged as error:
            faults.append(f"{entry.name}: {error}")
            on_damage(entry.name)
            continue
        for fault in faults:
            tell(f"WARNING: skipping a damaged checkpoint in {directory}, {fault}")
        if faults:
            tell(f"WARNING: falling back to step {entry.step}. The work after it is lost")
        _load(directory / entry.name, manifest, reading, state)
        return entry.step
    raise CheckpointError(
        f"{doing}: no checkpoint there can be opened. {'; '.join(faults)}. "
        "Bring back a copy, or use another directory to start again"
    )


def _look(directory: Path) -> list[Found]:
    if found := folders.scan(directory):
        return found
    if foreign := folders.foreign_checkpoints(directory):
        raise CheckpointError(
            f"it holds {some(foreign)}, which torchcrew did not write. Load that with the tool "
            "that did, and give Checkpointer a directory of its own"
        )
    if weights := folders.loose_weights(directory):
        tell(
            f"WARNING: starting from step 0. {directory} holds no checkpoint of torchcrew's, "
            f"and {some(weights)} will not be loaded"
        )
    return []


def _check_shared(directory: Path) -> None:
    """Find out now, and not at the first save, hours into the run."""
    if not is_distributed():
        return
    nearest = next(path for path in (directory, *directory.parents) if path.exists())
    if broadcast(os.access(nearest, os.W_OK)):
        folder = open_folder(directory, f"Could not use {directory}")
        if is_main():
            shutil.rmtree(folder, ignore_errors=True)


def _open(directory: Path, entry: Found) -> tuple[Manifest, Reading]:
    """Check every file before anything is loaded, so that a fallback starts from a clean slate."""
    folder, manifest = directory / entry.name, entry.manifest
    if manifest is None:
        raise Damaged(entry.damage)
    doing = f"Could not restore {folder}"
    together(doing, lambda: folders.require_visible(folder / manifests.NAME, directory))
    by_size = sorted(manifest.files.items(), key=lambda item: item[1].size)
    together(doing, lambda: manifests.verify(folder, dict(by_size[get_rank() :: get_world_size()])))
    return manifest, together(doing, lambda: Reading(folder))


def _load(folder: Path, manifest: Manifest, reading: Reading, state: State) -> None:
    doing = f"Could not restore {folder}"
    same_size = manifest.world_size == get_world_size()
    path = folder / manifests.state_file(get_rank() if same_size else 0)
    description = together(doing, lambda: json.loads(path.read_bytes()))
    loads = together(doing, lambda: prepare(state, description["entries"], reading))
    if same_size:
        rehearse(state, description["buckets"])
    together(doing, reading.read)
    for name, load in loads.items():
        together(f"Could not restore {name} from {folder}", load)
    if same_size:
        together(doing, lambda: set_random_state(decode(description["random"], (), _no_tensor)))
    else:
        seed_everything(derive(description["random"], manifest.step, get_rank()))
        tell(
            f"step {manifest.step} was saved at world size {manifest.world_size} and is restored "
            f"at {get_world_size()}: each rank gets a new random seed, derived from the saved state"
        )


def _no_tensor(place: object, key: str) -> Any:
    raise Damaged(f"the random state refers to a tensor, {key}")
