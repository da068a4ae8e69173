"""Python's warnings in a rank's output. The rank marks them, and the console shows each once.

The marks travel in the stream itself, so a warning keeps its place among the other lines.
"""

import io
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_FIRST = b"\xc1"  # It occurs in no UTF-8 text.
BEGIN, END = _FIRST + b"torchcrew-warning(", _FIRST + b"torchcrew-warning)"
_LONGEST = 1 << 16
_MOST_REMEMBERED = 1000


def mark_warnings() -> None:
    """In a rank. The script's own handlers, filters and streams see no difference."""
    module: Any = warnings
    show, agents_pipe = module._showwarnmsg_impl, os.fstat(2)

    def mark(which: bytes) -> None:
        with suppress(OSError, ValueError, RuntimeError):
            if os.path.samestat(os.fstat(2), agents_pipe):
                for stream in (sys.stderr, sys.__stderr__):
                    if type(stream) is io.TextIOWrapper:  # A script's own class may log a flush.
                        stream.flush()
                os.write(2, which)

    def show_marked(message: warnings.WarningMessage) -> None:
        mark(BEGIN)
        try:
            show(message)
        finally:
            mark(END)

    module._showwarnmsg_impl = show_marked


class WarningSplitter:
    """Takes the marks out of one stream. Each part comes with whether it is a warning."""

    def __init__(self) -> None:
        self.held = b""  # A warning that has yet to end, or what may be the start of a mark.
        self._is_inside = False

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bool]]:
        data, self.held = self.held + data, b""
        *marked, rest = (
            re.split(re.escape(BEGIN[:-1]) + rb"([()])", data) if _FIRST in data else [data]
        )
        for text, bracket in zip(marked[::2], marked[1::2], strict=True):
            if text:
                yield text, self._is_inside and bracket == b")"
            self._is_inside = bracket == b"("
        self._is_inside &= len(rest) < _LONGEST
        at = 0 if self._is_inside else rest.rfind(_FIRST)
        if self._is_inside or (at >= 0 and BEGIN.startswith(rest[at:])):
            rest, self.held = rest[:at], rest[at:]
        if rest:
            yield rest, False

    def release(self) -> bytes:
        """What is held, as ordinary output. Its writer may have been killed."""
        held, self.held, self._is_inside = self.held, b"", False
        return held


class RepeatedWarnings:
    """Lets a warning through as often as the rank that raises it most, as one process would."""

    def __init__(self) -> None:
        self._counts: dict[int, Counter[int | None]] = {}  # By rank. None has the times shown.

    def is_repeat(self, rank: int, text: bytes) -> bool:
        counts = self._counts[hash(text)] = self._counts.pop(hash(text), Counter())
        if len(self._counts) > _MOST_REMEMBERED:
            del self._counts[next(iter(self._counts))]
        counts[rank] += 1
        if counts[rank] <= counts[None]:
            return True
        counts[None] += 1
        return False
