"""The format of metrics.jsonl: one JSON object on each line, for one step of one flush."""

import math
from collections.abc import Iterable

import msgspec

from torchcrew.errors import UsageError

VERSION = 1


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
    version: int
    step: int
    time: float
    metrics: dict[str, Stat]
    timers: dict[str, Timer] = {}  # On the last row of a flush.


class _Versioned(msgspec.Struct):
    version: int


_ROW = msgspec.json.Decoder(Row, strict=False)  # Not strict: "NaN" is read as a float.
_VERSIONED = msgspec.json.Decoder(_Versioned)


def spell(number: float) -> float | str:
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
        stat.update({key: spell(value) for key, value in stat.items() if type(value) is float})
    return msgspec.json.encode(plain)


def decode(line: bytes, source: object) -> Row | None:
    """The row on this line, or None if the line is damaged."""
    try:
        row = _ROW.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        try:
            check_version(_VERSIONED.decode(line).version, source)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        return None
    check_version(row.version, source)
    return row


def check_version(version: int, source: object) -> None:
    if version > VERSION:
        raise UsageError(
            f"{source} has format version {version}, and this torchcrew reads up to version "
            f"{VERSION}: upgrade torchcrew"
        )
