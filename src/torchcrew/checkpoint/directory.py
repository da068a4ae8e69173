"""The checkpoints in a directory. One appears, and one goes, by a single rename."""

import contextlib
import itertools
import os
import re
import secrets
import shutil
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from torchcrew.checkpoint import manifest as manifests
from torchcrew.checkpoint.failures import CheckpointError, DamagedCheckpoint, say_on_main
from torchcrew.checkpoint.manifest import Manifest
from torchcrew.runtime.identity import get_rank
from torchcrew.system.files import sync

_FINISHED = re.compile(r"step-(\d{8,})(\.\d+)?")
_UNFINISHED = re.compile(r"\.torchcrew-unfinished-[0-9a-f]{16}")
# How long a network file system may take to show one host what another wrote.
LAG_SECONDS = 10.0


@dataclass(frozen=True)
class FolderEntry:
    """A folder that is named like a checkpoint, with its manifest if that can be read."""

    name: str
    step: int
    manifest: Manifest | None
    damage: str = ""  # Why there is no manifest.

    @property
    def flaw(self) -> str:
        return self.manifest.flaw if self.manifest else ""


def scan(directory: Path) -> list[FolderEntry]:
    """Whatever is named like a checkpoint, the newest first."""
    if not directory.exists():
        return []
    if not directory.is_dir():
        raise CheckpointError(f"{directory} is a file. Checkpointer takes a directory")
    if (directory / manifests.NAME).exists() and (directory / manifests.state_file(0)).exists():
        step = manifests.read_manifest(directory).step
        raise CheckpointError(
            f"{directory} is a single checkpoint. Pass a directory that holds it under the name "
            f"step-{step:08d}, and call restore({step})"
        )
    found = _entries(directory)
    readable = [entry for entry in found if entry.manifest]
    readable.sort(key=lambda e: (e.manifest and e.manifest.sequence, e.step), reverse=True)
    manifests.infer_histories([entry.manifest for entry in reversed(readable) if entry.manifest])
    # One without a manifest has only its step to tell its age.
    for entry in sorted((e for e in found if not e.manifest), key=lambda e: e.name):
        older = (index for index, other in enumerate(readable) if other.step <= entry.step)
        readable.insert(next(older, len(readable)), entry)
    return readable


def _entries(directory: Path) -> list[FolderEntry]:
    """A live run may remove one meanwhile. Then it has written another, which must be seen."""
    while True:
        matches = [match for name in os.listdir(directory) if (match := _FINISHED.fullmatch(name))]
        folders = {directory / match[0]: int(match[1]) for match in matches}
        found = [_inspect(folder, step) for folder, step in folders.items() if folder.is_dir()]
        if {match[0] for match in matches} <= set(os.listdir(directory)):
            return found


def _inspect(folder: Path, step: int) -> FolderEntry:
    try:
        manifest = manifests.read_manifest(folder)
    except DamagedCheckpoint as error:
        return FolderEntry(folder.name, step, None, str(error))
    if manifest.step != step:
        return FolderEntry(folder.name, step, None, f"its manifest is that of step {manifest.step}")
    return FolderEntry(folder.name, step, manifest)


def has_its_files(directory: Path, entry: FolderEntry) -> bool:
    """Whether each is there, and has the right size."""
    try:
        return entry.manifest is not None and all(
            (directory / entry.name / name).stat().st_size == expected.size
            for name, expected in entry.manifest.files.items()
        )
    except FileNotFoundError:
        return False


def nested_checkpoints(directory: Path) -> list[str]:
    """The folders in `directory` that hold checkpoints of their own."""
    manifest_files = directory.glob(f"*/step-*/{manifests.NAME}")
    return sorted({f"{path.parents[1].name}/" for path in manifest_files})


def foreign_checkpoints(directory: Path) -> list[str]:
    """What looks like the checkpoint folders of other tools."""
    if (directory / ".metadata").exists():
        return [".metadata"]
    return sorted(
        path.name
        for path in directory.glob("*")
        if path.is_dir()
        and not _UNFINISHED.fullmatch(path.name)
        and (
            re.fullmatch(r"(checkpoint|ckpt|step|global_step)[-_]?\d+", path.name)
            or (os.path.exists(path / ".metadata") and not os.path.exists(path / manifests.NAME))
        )
    )


def loose_weights(directory: Path) -> list[str]:
    suffixes = ".pt", ".pth", ".ckpt", ".safetensors", ".bin"
    return sorted(path.name for path in directory.glob("*") if path.suffix in suffixes)


def unfinished_folder(directory: Path, token: str = "") -> Path:
    return directory / f".torchcrew-unfinished-{token or secrets.token_hex(8)}"


def remove_unfinished(directory: Path, older_than: float = 0) -> None:
    """Free what a killed save, or a killed removal, left behind that many seconds ago."""
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if _UNFINISHED.fullmatch(path.name) and (
                not older_than or time.time() - path.stat().st_mtime > older_than
            ):
                shutil.rmtree(path, ignore_errors=True)


def require_visible(path: Path, directory: Path) -> None:
    """Wait for what rank 0 sees at `path`."""
    deadline = time.monotonic() + LAG_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise CheckpointError(
                f"rank {get_rank()} on {socket.gethostname()} does not see rank 0's files in "
                f"{directory}. Give every rank the same directory, on a file system that all "
                "hosts share"
            )
        time.sleep(0.05)


def publish(folder: Path, step: int) -> None:
    """Give a complete folder its name. It replaces nothing, not even the same step."""
    suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(1)))
    paths = (folder.with_name(f"step-{step:08d}{suffix}") for suffix in suffixes)
    sync(folder)
    folder.rename(next(path for path in paths if not os.path.lexists(path)))
    sync(folder.parent)


def remove(folder: Path, manifest: Manifest) -> None:
    try:
        added = {path.name for path in folder.iterdir()} - {manifests.NAME, *manifest.files}
        if not folder.is_symlink() and added <= {".DS_Store"}:
            # Renamed first, so that half a checkpoint is never taken for a damaged one.
            shutil.rmtree(folder.rename(unfinished_folder(folder.parent)))
    except OSError as error:
        say_on_main(
            f"the new checkpoint is safe, but the old {folder} could not be removed: {error}"
        )
