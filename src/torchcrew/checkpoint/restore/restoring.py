"""Loading the first sound checkpoint of those that were asked for."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import msgspec

from torchcrew.checkpoint import directory as folders
from torchcrew.checkpoint import manifest as manifests
from torchcrew.checkpoint.bucket_order import replay_bucket_order
from torchcrew.checkpoint.capture import State, optimizers_in
from torchcrew.checkpoint.changes import Outline, apply_changes, other_global_batch
from torchcrew.checkpoint.failures import (
    CheckpointError,
    DamagedCheckpoint,
    run_on_all_ranks,
    say_on_main,
)
from torchcrew.checkpoint.manifest import CUT_SHORT, NAN, Manifest
from torchcrew.checkpoint.restore.choosing import Which, candidates
from torchcrew.checkpoint.restore.lost_ranks import adapt_copy, say_if_inexact
from torchcrew.checkpoint.restore.rebuild import prepare, prepare_gradients
from torchcrew.checkpoint.restore.resizing import (
    Description,
    carry_random_state,
    join_parts,
    merge_entries,
)
from torchcrew.checkpoint.run_folder import RunFolder
from torchcrew.checkpoint.saving import open_folder
from torchcrew.checkpoint.tensors import TensorReader
from torchcrew.checkpoint.values import decode_plain
from torchcrew.data.loader import note_schedulers
from torchcrew.models.consistency.saved import find_nan, placeholders_in
from torchcrew.runtime import updates
from torchcrew.runtime.collectives import all_gather, broadcast
from torchcrew.runtime.identity import get_rank, get_world_size, is_distributed, is_main
from torchcrew.runtime.seeds import set_random_state
from torchcrew.torch_private.gradients import mark_stepped

_ATTEMPTS = 10  # While a live run removes what is being read.


class _Removed(CheckpointError):
    """The checkpoint was removed while it was read."""


def restore(run: RunFolder, state: State, which: Which) -> tuple[int, Outline] | None:
    """The step that was loaded and its changes, or None if there is none and none was asked for."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(_Removed):
            return _restore_first(run, state, which)
    return _restore_first(run, state, which)


def _restore_first(run: RunFolder, state: State, which: Which) -> tuple[int, Outline] | None:
    directory = run.directory
    context = f"Could not restore from {directory}"
    found = broadcast(
        run_on_all_ranks(context, lambda: candidates(directory, which) if is_main() else [])
    )
    if not found:
        _check_shared(directory)
        return None
    by_step, placeholders = isinstance(which, int), placeholders_in(state)
    faults, damaged, passed_over = [], list[str](), list[Manifest]()
    for entry in found:
        if entry.manifest is None:
            faults.append(f"{entry.name} is damaged: {entry.damage}")
            continue
        flaw = entry.flaw
        if by_step or not flaw:
            try:
                changes = _read(directory / entry.name, entry.manifest, state)
            except DamagedCheckpoint as error:
                faults.append(f"{entry.name} is damaged: {error}")
                damaged.append(entry.name)
                continue
            # A manifest of version 1 does not tell.
            if entry.manifest.version == 1 and any(find_nan(state, placeholders).values()):
                flaw = NAN
        if flaw and not by_step:
            faults.append(f"{entry.name} {flaw}, and only restore({entry.step}) loads it")
            passed_over.append(entry.manifest)
            continue
        for fault in faults:
            say_on_main(f"WARNING: skipping a checkpoint in {directory}, {fault}")
        if faults:
            say_on_main(f"WARNING: falling back to step {entry.step}. The work after it is lost")
        if flaw:
            say_on_main(f"WARNING: step {entry.step} in {directory} {flaw}")
        run.note_restore(entry.manifest, passed_over, damaged)
        return entry.step, changes
    if which is None and all(entry.flaw == CUT_SHORT for entry in found):
        say_on_main(f"WARNING: starting from step 0. In {directory}, {faults[0]}")
        return None
    raise CheckpointError(
        f"{context}: {'; '.join(faults)}. Bring back a copy, or use another directory to start "
        "again"
    )


def _read(folder: Path, manifest: Manifest, state: State) -> Outline:
    try:
        return _load(folder, manifest, _open(folder, manifest), state)
    except CheckpointError as error:
        if broadcast(folder.exists()):
            raise
        raise _Removed(
            f"Could not restore {folder}: another run removed it meanwhile. Give that run a "
            "larger keep"
        ) from error


def _check_shared(directory: Path) -> None:
    """Find out now, and not at the first save, hours into the run."""
    if not is_distributed():
        return
    nearest = next(path for path in (directory, *directory.parents) if path.exists())
    if broadcast(os.access(nearest, os.W_OK)):
        folder = open_folder(directory, f"Could not use {directory}")
        if is_main():
            shutil.rmtree(folder, ignore_errors=True)


def _open(folder: Path, manifest: Manifest) -> TensorReader:
    """Check every file before anything is loaded, so that a fallback starts from a clean slate."""
    context = f"Could not restore {folder}"
    if not broadcast(folder.exists()):
        raise DamagedCheckpoint("it is gone")
    run_on_all_ranks(
        context, lambda: folders.require_visible(folder / manifests.NAME, folder.parent)
    )
    by_size = sorted(manifest.files.items(), key=lambda item: item[1].size)
    run_on_all_ranks(
        context, lambda: manifests.verify(folder, dict(by_size[get_rank() :: get_world_size()]))
    )
    return run_on_all_ranks(context, lambda: TensorReader(folder))


def _load(folder: Path, manifest: Manifest, reader: TensorReader, state: State) -> Outline:
    context = f"Could not restore {folder}"
    same_size = manifest.world_size == get_world_size()
    own = run_on_all_ranks(context, lambda: _describe(folder, get_rank() if same_size else 0))
    say_if_inexact(manifest.step, manifest.lost)
    adapt_copy(own, state, manifest.lost if same_size else [])
    entries, remark = own["entries"], ""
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
        entries, remark = run_on_all_ranks(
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
        run_on_all_ranks(context, lambda: set_random_state(decode_plain(own["random"])))
        return changes
    carry_random_state([each["random"] for each in saved], manifest.step)
    say_on_main(
        f"step {manifest.step} was saved at world size {manifest.world_size} and is restored at "
        f"{get_world_size()}{other_global_batch(changes, state)}{remark}"
    )
    return changes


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
