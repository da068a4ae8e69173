"""Finding the newest sound checkpoint, and loading it."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec

from torchcrew.checkpoint import directory as folders
from torchcrew.checkpoint import manifest as manifests
from torchcrew.checkpoint.bucket_order import replay_bucket_order
from torchcrew.checkpoint.capture import State, optimizers_in
from torchcrew.checkpoint.changes import Outline, apply_changes
from torchcrew.checkpoint.directory import FolderEntry
from torchcrew.checkpoint.failures import (
    CheckpointError,
    DamagedCheckpoint,
    run_on_all_ranks,
    say_on_main,
    some,
)
from torchcrew.checkpoint.manifest import Manifest
from torchcrew.checkpoint.rebuild import prepare, prepare_gradients
from torchcrew.checkpoint.resizing import (
    Description,
    carry_random_state,
    join_parts,
    merge_entries,
    no_tensor,
)
from torchcrew.checkpoint.saving import open_folder
from torchcrew.checkpoint.tensors import TensorReader
from torchcrew.checkpoint.values import decode
from torchcrew.data.loader import note_schedulers
from torchcrew.runtime import updates
from torchcrew.runtime.collectives import all_gather, broadcast
from torchcrew.runtime.identity import get_rank, get_world_size, is_distributed, is_main
from torchcrew.runtime.seeds import set_random_state
from torchcrew.torch_private.gradients import mark_stepped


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
    own = run_on_all_ranks(context, lambda: _describe(folder, get_rank() if same_size else 0))
    entries, unmerged = own["entries"], list[str]()
    # Whoever leaves the optimizer out wants the weights, and not the run as it was.
    resumes = bool(optimizers_in(state)) or all(e["kind"] != "optimizer" for e in entries.values())
    gradients = own.get("gradients", {}) if resumes else {}
    sharded = [name for name in state if entries.get(name, {}).get("sharded")]
    saved = []
    if not same_size or any(all_gather(sharded)):
        saved = broadcast(run_on_all_ranks(context, lambda: _describe_all(folder, manifest)))
    if same_size:
        for name in sharded:
            parts = [each["entries"][name]["state"] for each in saved]
            entries[name]["state"] = join_parts(parts)[get_rank()]
    else:
        # Version 1 does not show whether the ranks' tensors were equal.
        strict = manifest.version > 1
        entries, unmerged = run_on_all_ranks(
            context, lambda: merge_entries(state, saved, reader, manifest.step, strict=strict)
        )
        if resumes and any(each.get("gradients", {}) != gradients for each in saved):
            raise CheckpointError(
                f"{context}: it was saved at world size {len(saved)} between the batches of one "
                "update, with gradients that each rank keeps to itself. Restore it at that size"
            )
    changes = msgspec.convert(own.get("changes", {}), Outline)
    loads = run_on_all_ranks(context, lambda: prepare(state, entries, changes, reader))
    load_gradients = run_on_all_ranks(context, lambda: prepare_gradients(state, gradients, reader))
    if same_size:
        replay_bucket_order(state, own["buckets"])
    run_on_all_ranks(context, reader.read)
    for name, load in loads.items():
        run_on_all_ranks(f"Could not restore {name} from {folder}", load)
    note_schedulers(state.values())
    if resumes:
        run_on_all_ranks(context, lambda: apply_changes(changes, state))
        run_on_all_ranks(context, load_gradients)
        for optimizer in optimizers_in(state).values():
            updates.counts[optimizer] = own.get("updates", 0)
            if own.get("updates", manifest.step):
                mark_stepped(optimizer)
    if same_size:
        run_on_all_ranks(context, lambda: set_random_state(decode(own["random"], (), no_tensor)))
        return
    carry_random_state([each["random"] for each in saved], manifest.step)
    say_on_main(
        f"step {manifest.step} was saved at world size {manifest.world_size} and is restored at "
        f"{get_world_size()}"
        + (f". WARNING: every rank gets rank 0's {some(unmerged)}" if unmerged else "")
    )


def _describe(folder: Path, rank: int) -> Description:
    description: Description = json.loads((folder / manifests.state_file(rank)).read_bytes())
    return description


def _describe_all(folder: Path, manifest: Manifest) -> list[Description]:
    """On rank 0. Equal entries become one object, which is then sent once."""
    saved: list[Description] = []
    for rank in range(manifest.world_size) if is_main() else ():
        saved.append(_describe(folder, rank))
        first, entries = saved[0]["entries"], saved[-1]["entries"]
        entries.update({name: first[name] for name in first if entries[name] == first[name]})
    return saved
