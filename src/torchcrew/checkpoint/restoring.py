"""Finding the newest sound checkpoint, and loading it."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchcrew.checkpoint import directory as folders
from torchcrew.checkpoint import manifest as manifests
from torchcrew.checkpoint.bucket_order import replay_bucket_order
from torchcrew.checkpoint.capture import State
from torchcrew.checkpoint.directory import FolderEntry
from torchcrew.checkpoint.failures import (
    CheckpointError,
    DamagedCheckpoint,
    run_on_all_ranks,
    say_on_main,
    some,
)
from torchcrew.checkpoint.manifest import Manifest
from torchcrew.checkpoint.rebuild import prepare
from torchcrew.checkpoint.saving import open_folder
from torchcrew.checkpoint.tensors import TensorReader
from torchcrew.checkpoint.values import decode
from torchcrew.data.randomness import derive
from torchcrew.runtime.collectives import broadcast
from torchcrew.runtime.identity import get_rank, get_world_size, is_distributed, is_main
from torchcrew.runtime.seeds import seed_everything, set_random_state


def restore_newest(directory: Path, state: State, on_damage: Callable[[str], None]) -> int:
    context = f"Could not restore from {directory}"
    found = broadcast(run_on_all_ranks(context, lambda: _look(directory) if is_main() else []))
    if not found:
        _check_shared(directory)
        return 0
    faults = []
    for entry in found:
        try:
            manifest, reader = _open(directory, entry)
        except DamagedCheckpoint as error:
            faults.append(f"{entry.name}: {error}")
            on_damage(entry.name)
            continue
        for fault in faults:
            say_on_main(f"WARNING: skipping a damaged checkpoint in {directory}, {fault}")
        if faults:
            say_on_main(f"WARNING: falling back to step {entry.step}. The work after it is lost")
        _load(directory / entry.name, manifest, reader, state)
        return entry.step
    raise CheckpointError(
        f"{context}: no checkpoint there can be opened. {'; '.join(faults)}. "
        "Bring back a copy, or use another directory to start again"
    )


def _look(directory: Path) -> list[FolderEntry]:
    if found := folders.scan(directory):
        return found
    if foreign := folders.foreign_checkpoints(directory):
        raise CheckpointError(
            f"it holds {some(foreign)}, which torchcrew did not write. Load that with the tool "
            "that did, and give Checkpointer a directory of its own"
        )
    if weights := folders.loose_weights(directory):
        say_on_main(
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


def _open(directory: Path, entry: FolderEntry) -> tuple[Manifest, TensorReader]:
    """Check every file before anything is loaded, so that a fallback starts from a clean slate."""
    folder, manifest = directory / entry.name, entry.manifest
    if manifest is None:
        raise DamagedCheckpoint(entry.damage)
    context = f"Could not restore {folder}"
    run_on_all_ranks(context, lambda: folders.require_visible(folder / manifests.NAME, directory))
    by_size = sorted(manifest.files.items(), key=lambda item: item[1].size)
    run_on_all_ranks(
        context, lambda: manifests.verify(folder, dict(by_size[get_rank() :: get_world_size()]))
    )
    return manifest, run_on_all_ranks(context, lambda: TensorReader(folder))


def _load(folder: Path, manifest: Manifest, reader: TensorReader, state: State) -> None:
    context = f"Could not restore {folder}"
    same_size = manifest.world_size == get_world_size()
    path = folder / manifests.state_file(get_rank() if same_size else 0)
    description = run_on_all_ranks(context, lambda: json.loads(path.read_bytes()))
    loads = run_on_all_ranks(context, lambda: prepare(state, description["entries"], reader))
    if same_size:
        replay_bucket_order(state, description["buckets"])
    run_on_all_ranks(context, reader.read)
    for name, load in loads.items():
        run_on_all_ranks(f"Could not restore {name} from {folder}", load)
    if same_size:
        run_on_all_ranks(
            context, lambda: set_random_state(decode(description["random"], (), _no_tensor))
        )
    else:
        seed_everything(derive(description["random"], manifest.step, get_rank()))
        say_on_main(
            f"step {manifest.step} was saved at world size {manifest.world_size} and is restored "
            f"at {get_world_size()}: each rank gets a new random seed, derived from the saved state"
        )


def _no_tensor(path: object, key: str) -> Any:
    raise DamagedCheckpoint(f"the random state refers to a tensor, {key}")
