"""manifest.json, which says what a checkpoint is and what its other files must hold."""

import os
from pathlib import Path

import msgspec

from torchcrew.checkpoint.failures import CheckpointError, DamagedCheckpoint
from torchcrew.errors import UsageError
from torchcrew.system.files import size_and_crc32
from torchcrew.system.text_files import read_json

NAME = "manifest.json"
FORMAT = "torchcrew-checkpoint"
_LIMIT_MB = 256
VERSION = 2
NAN, CUT_SHORT = "holds NaN or Inf", "lacks what the loop changes after autosave"


class FileSum(msgspec.Struct, frozen=True):
    """A file's size and checksum."""

    size: int
    crc32: int


class _ManifestHeader(msgspec.Struct):
    """The part that every version of the format shares."""

    format: str
    version: int


class Manifest(_ManifestHeader):
    """The content of manifest.json."""

    step: int
    sequence: int  # Counts the saves into one directory. The highest is the newest.
    world_size: int
    files: dict[str, FileSum]
    name: str | None = None
    nan: bool = False  # Whether training has left NaN or Inf in its state.
    at_failure: bool = False  # Saved as the run failed, and not by a call of the script's.
    lost: list[int] = []  # The ranks that had died by then. Each has a copy of another's state.
    changes_late: bool = False  # Whether the loop's body has changed the state after autosave.
    cut_short: bool = False  # Saved at a failure before the end of such a body.
    writer: str = ""  # A random name of the run that saved it. Version 1 has none.
    # Its history: each writer's checkpoints up to this sequence number.
    history: dict[str, int] = {}

    @property
    def flaw(self) -> str:
        """Why a restore loads it only when asked for its step, or ""."""
        return NAN if self.nan else CUT_SHORT if self.cut_short else ""

    def descends_from(self, other: "Manifest") -> bool:
        return other.is_in(self.history)

    def is_in(self, history: dict[str, int]) -> bool:
        return self.sequence <= history.get(self.writer, -1)


def infer_histories(oldest_first: list[Manifest]) -> None:
    """Version 1 names no writer. There, a new history begins where the step goes back."""
    writer, previous = "first", None
    for manifest in (each for each in oldest_first if not each.writer):
        if previous and previous.step > manifest.step:
            writer = f"after-{previous.sequence}"  # Pruning this history leaves that one.
        manifest.writer, manifest.history, previous = writer, {writer: manifest.sequence}, manifest


def state_file(rank: int) -> str:
    return f"rank-{rank}.json"


def read_manifest(folder: Path) -> Manifest:
    try:
        with (folder / NAME).open("rb") as file:
            text = read_json(file, _LIMIT_MB)
        header = msgspec.json.decode(text, type=_ManifestHeader)
        if header.format != FORMAT:
            raise DamagedCheckpoint(
                f"its format is {header.format!r}, so torchcrew did not write it"
            )
        if header.version > VERSION:
            raise CheckpointError(
                f"{folder} has format version {header.version}, and this torchcrew reads up to "
                f"{VERSION}. Upgrade torchcrew"
            )
        manifest = msgspec.json.decode(text, type=Manifest)
    except FileNotFoundError:
        raise DamagedCheckpoint(f"it has no {NAME}: it is incomplete, or not torchcrew's") from None
    except (msgspec.DecodeError, UsageError, RecursionError) as error:
        raise DamagedCheckpoint(f"its {NAME} is damaged, or not torchcrew's ({error})") from None
    states = sum(name.startswith("rank-") for name in manifest.files)
    if states != manifest.world_size or any(Path(name).name != name for name in manifest.files):
        raise DamagedCheckpoint(f"its {NAME} lists the wrong files")
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_durably(folder / NAME, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def verify(folder: Path, files: dict[str, FileSum]) -> None:
    for name, expected in files.items():
        try:
            found = sum_of(folder / name)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{name} is missing") from None
        if found.size != expected.size:
            raise DamagedCheckpoint(f"{name} has {found.size} bytes instead of {expected.size}")
        if found != expected:
            raise DamagedCheckpoint(f"{name} does not match its checksum")


def sum_of(path: Path) -> FileSum:
    return FileSum(*size_and_crc32(path))


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
