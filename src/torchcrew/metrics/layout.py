"""The files in a run's directory, and the format of run.json."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from torchcrew.metrics.rows import VERSION

ROWS = "metrics.jsonl"
MANIFEST = "run.json"
CSV = "metrics.csv"
PAGE = "report.html"
PLOTS = "metric-plots"
TENSORBOARD = "tensorboard"
EARLIER = "earlier"
LOCK = ".history.lock"


class Attempt(msgspec.Struct):
    """One start of a run: the first, or a resumption."""

    started: float
    pid: int
    hosts: list[str]  # By rank.
    config: dict[str, Any]
    environment: dict[str, Any]


class Manifest(msgspec.Struct, kw_only=True):
    version: int = VERSION
    id: str = ""
    finished: bool = False
    attempts: list[Attempt] = []


def read_manifest(directory: Path) -> Manifest:
    """The directory's run.json. The metrics can be read without it, so a bad one reads as empty."""
    try:
        return msgspec.json.decode((directory / MANIFEST).read_bytes(), type=Manifest)
    except (OSError, ValueError, msgspec.DecodeError):
        return Manifest()


def write_manifest(directory: Path, manifest: Manifest) -> None:
    with replacing(directory / MANIFEST) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write, which then replaces `path` in one step: no reader sees half a file."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
