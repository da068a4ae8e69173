"""The files in a run's directory, and the formats of metrics.jsonl and run.json.

Each line of metrics.jsonl is one JSON object, for one step of one flush.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from torchcrew.errors import UsageError
from torchcrew.system import text_files
from torchcrew.system.files import write_whole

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

LIMIT_MB = 256  # Of one row, and of each other file.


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
    step: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    time: float
    metrics: dict[str, Stat]
    timers: dict[str, Timer] = {}  # On the last row of a flush.


class _AnyVersion(msgspec.Struct):
    """The part of a row, and of run.json, that every version of the format shares."""

    version: int


_ROW = msgspec.json.Decoder(Row, strict=False)  # Not strict: "NaN" is read as a float.
_ANY_VERSION = msgspec.json.Decoder(_AnyVersion)
NOT_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)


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


def read_lines(path: Path, size: float = math.inf) -> Iterator[bytes]:
    """The lines as a History wrote them, also if an editor has saved them since, up to `size`."""
    with path.open("rb") as file:
        for text in text_files.read_lines(file, LIMIT_MB):
            if size <= 0:
                return
            if re.fullmatch(r'\{\0?".*\}\s*', text):  # A whole row, and no damage from a crash.
                text_files.check_encoding(text, path)
            line = text.strip("\ufeff\x1a").encode(errors="surrogateescape")
            size -= len(line)
            yield line


def decode(line: bytes, source: object) -> Row | None:
    """The row on this line, or None if the line is damaged."""
    try:
        row = _ROW.decode(line)
    except NOT_JSON:
        with suppress(*NOT_JSON):
            check_version(_ANY_VERSION.decode(line).version, source)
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
    """The directory's run.json. The metrics can be read without one, so then it is empty."""
    path = directory / RUN_INFO
    try:
        with path.open("rb") as file:
            text = text_files.read_json(file, LIMIT_MB)
        check_version(_ANY_VERSION.decode(text).version, path)
        return msgspec.json.decode(text, type=RunInfo)
    except FileNotFoundError:
        return RunInfo()
    except (OSError, *NOT_JSON) as error:
        raise UsageError(
            f"cannot read {path} ({error})", "mend it, or move it away to read the metrics alone"
        ) from None


def write_run_info(directory: Path, info: RunInfo) -> None:
    write_whole(directory / RUN_INFO, msgspec.json.format(msgspec.json.encode(info)) + b"\n")
