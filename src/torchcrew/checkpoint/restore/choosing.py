"""Which checkpoints of a directory answer a `restore`, and what to say if none does."""

from collections.abc import Collection
from pathlib import Path

from torchcrew.checkpoint import directory as folders
from torchcrew.checkpoint.directory import FolderEntry
from torchcrew.checkpoint.failures import CheckpointError, say_on_main, some
from torchcrew.checkpoint.manifest import CUT_SHORT, NAN

LATEST = "latest"
Which = int | str | None  # A step, a name, LATEST, or whatever is newest if there is any.


def candidates(directory: Path, which: Which) -> list[FolderEntry]:
    """In the order in which to try them. It is empty only if `which` is None."""
    found = folders.scan(directory) or _require_no_other(directory, which)
    if isinstance(which, int):
        of_step = (entry for entry in found if entry.step == which)
        chosen = sorted(of_step, key=lambda entry: ("", CUT_SHORT, NAN).index(entry.flaw))
    elif which in (None, LATEST):
        chosen = found
    else:
        chosen = [entry for entry in found if entry.manifest and entry.manifest.name == which]
    if chosen or which is None:
        return chosen
    wanted = f"step {which}" if isinstance(which, int) else f"checkpoint named {which!r}"
    raise CheckpointError(f"it holds no {wanted}. It holds {_listed(found)}")


def restorable_steps(directory: Path, damaged: Collection[str]) -> list[int]:
    """Oldest first. Files are judged by their sizes, since checksums would read them all."""
    whole = (
        entry.step
        for entry in folders.scan(directory)
        if entry.name not in damaged and folders.has_its_files(directory, entry)
    )
    return list(dict.fromkeys(whole))[::-1]


def _require_no_other(directory: Path, which: Which) -> list[FolderEntry]:
    """In a directory without checkpoints, look for what the user may have meant."""
    if foreign := folders.foreign_checkpoints(directory):
        raise CheckpointError(
            f"it holds {some(foreign)}, which torchcrew did not write. Load that with the tool "
            "that did, and give Checkpointer a directory of its own"
        )
    problem = "holds no checkpoint of torchcrew's" if directory.exists() else "does not exist"
    others = folders.nested_checkpoints(directory) + folders.loose_weights(directory)
    problem += f", and {some(others)} will not be loaded" if others else ""
    if which is not None:
        raise CheckpointError(f"it {problem}. Pass the directory that the run saved into")
    if others:
        say_on_main(f"WARNING: starting from step 0. {directory} {problem}")
    return []


def _listed(found: list[FolderEntry]) -> str:
    def label(entry: FolderEntry) -> str:
        name = entry.manifest and entry.manifest.name
        return f"step {entry.step}" + (f" ({name!r})" if name else "")

    # The named ones first, so that a long list does not hide them.
    ordered = sorted(found, key=lambda entry: not (entry.manifest and entry.manifest.name))
    return some(dict.fromkeys(map(label, ordered)))
