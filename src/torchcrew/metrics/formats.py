"""The files in a run's directory, and the formats of metrics.jsonl and run.json.

Each line of metrics.jsonl is one JSON object, for one step of one flush.
"""

import math
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from torchcrew.errors import UsageError

VERSION = 1

ROWS = "metrics.jsonl"
RUN_INFO = "run.json"
ENDINGS = "endings.jsonl"
CSV = "metrics.csv"
PAGE = "report.html"
PLOTS = "metric-plots"
TENSORBOARD = "tensorboard"
EARLIER = "earlier"
LOCK = ".history.lock"


class Stat(msgspec.Struct, omit_defaults=True):
    """One metric at one step. `min`, `max` and `std` are over the ranks that logged it."""

    mean: float
    min: float
    max: float
    std: float
    weight: float
    ranks: int
    nonfinite_ranks: tuple[int, ...] = ()


class Timer(msgspec.Struct):
    """One timer's totals between two flushes, by rank."""

    seconds: list[float]
    calls: list[int]


class Row(msgspec.Struct, omit_defaults=True):
    """One line of metrics.jsonl: the metrics of one step."""

    version: int
    step: int
    time: float
    metrics: dict[str, Stat]
    timers: dict[str, Timer] = {}  # On the last row of a flush.


class _RowVersion(msgspec.Struct):
    """The part of a row that every version of the format shares."""

    version: int


_ROW = msgspec.json.Decoder(Row, strict=False)  # Not strict: "NaN" is read as a float.
_ROW_VERSION = msgspec.json.Decoder(_RowVersion)


def json_number(number: float) -> float | str:
    """The number, or its name where JSON has no literal for it."""
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def encode(rows: Iterable[Row]) -> bytes:
    return b"".join(_encode(row) + b"\n" for row in rows)


def _encode(row: Row) -> bytes:
    line = msgspec.json.encode(row)
    if b"null" not in line:  # msgspec writes null for a number that is not finite.
        return line
    plain = msgspec.to_builtins(row)
    for stat in plain["metrics"].values():
        stat.update(
            {key: json_number(value) for key, value in stat.items() if type(value) is float}
        )
    return msgspec.json.encode(plain)


def decode(line: bytes, source: object) -> Row | None:
    """The row on this line, or None if the line is damaged."""
    try:
        row = _ROW.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            check_version(_ROW_VERSION.decode(line).version, source)
        return None
    check_version(row.version, source)
    return row


def check_version(version: int, source: object) -> None:
    if version > VERSION:
        raise UsageError(
            f"{source} has format version {version}, and this torchcrew reads up to version "
            f"{VERSION}: upgrade torchcrew"
        )


class AttemptInfo(msgspec.Struct):
    """One start of a run: the first, or a resumption."""

    started: float
    pid: int
    hosts: list[str]  # By rank.
    config: dict[str, Any]
    environment: dict[str, Any]


class RunInfo(msgspec.Struct, kw_only=True):
    """The content of run.json."""

    version: int = VERSION
    id: str = ""
    finished: bool = False
    attempts: list[AttemptInfo] = []


def read_run_info(directory: Path) -> RunInfo:
    """The directory's run.json. The metrics can be read without it, so a bad one reads as empty."""
    try:
        return msgspec.json.decode((directory / RUN_INFO).read_bytes(), type=RunInfo)
    except (OSError, ValueError, msgspec.DecodeError):
        return RunInfo()


def write_run_info(directory: Path, info: RunInfo) -> None:
    with replacing(directory / RUN_INFO) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(info)) + b"\n")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write, which then replaces `path` in one step: no reader sees half a file."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
