"""Join the output of several ranks into whole lines, with their prefixes and progress bars."""

import re
from collections.abc import Callable

# A longer one is written in parts, which other ranks' lines may come between.
LONGEST_LINE = 256 << 20
_MOST_REDRAWN = 1 << 20  # Of a line that is on show, should it have to be drawn again.
_LINE_START = re.compile(rb"(\A|\n|\r(?!\n))(?=[^\r])", re.DOTALL)
_ERASE = b"\r\x1b[K"
Source = tuple[int, int]  # Rank and stream.


class Console:
    """One output file. It does no I/O: each call returns the bytes to write.

    An unfinished line is held back, unless it is a progress bar, or `eager` says that someone may
    be waiting for it. If another rank's line then comes, a terminal has it erased and drawn again.
    """

    def __init__(self, prefix: Callable[[Source], bytes], *, terminal: bool, eager: bool) -> None:
        self._prefix, self._terminal, self._eager = prefix, terminal, eager
        self._tails: dict[Source, bytearray] = {}  # What follows each source's last newline.
        self._open: Source | None = None  # Whose tail is on show.
        self._shown = 0

    def feed(self, source: Source, data: bytes) -> bytes:
        tail = self._tails.setdefault(source, bytearray())
        end = data.rfind(b"\n") + 1
        interrupted, out = self._open, b""
        if end:
            tail += data[:end]
            out = self._show(source)
            tail.clear()
            self._open, self._shown = None, 0
        tail += data[end:]
        redrawn = data.rfind(b"\r", end) >= 0 or tail[:1] == b"\r"
        # Only rank 0 reads stdin, so only its prompts are waited for.
        wanted = self._eager and source[0] == 0 and self._open in (None, source)
        if tail and (redrawn or wanted or self._open == source or len(tail) > LONGEST_LINE):
            out += self._show(source)
            self._forget_what_is_overwritten(tail)
        elif self._terminal and self._open is None and self._tails.get(interrupted or source):
            out += self._show(interrupted) if interrupted else b""
        return out

    def interject(self) -> bytes:
        """Before a line of our own."""
        return self._interrupt(None)

    def finish(self) -> bytes:
        """Every unfinished line. The last is left as the rank left it."""
        order = sorted(self._tails, key=lambda source: (source != self._open, source))
        out = b""
        for source in order:
            if self._tails[source]:
                out += self._end_line() if self._open != source else b""
                out += self._show(source)
        self._tails.clear()
        return out + (self._end_line() if self._terminal else b"")

    def _show(self, source: Source) -> bytes:
        out = self._interrupt(source)
        tail, shown = self._tails[source], self._shown
        if prefix := self._prefix(source):
            start = max(0, shown - 1)  # Only the last byte on show bears on where a line starts.
            whole = _prefixed(bytes(tail[start:]), prefix)
            out += whole[len(_prefixed(bytes(tail[start:shown]), prefix)) :]
        else:
            out += tail[shown:]
        self._open, self._shown = source, len(tail)
        return out

    def _interrupt(self, source: Source | None) -> bytes:
        if self._open in (None, source):
            return b""
        if self._terminal and self._open in self._tails:
            self._open, self._shown = None, 0
            return _ERASE
        return self._end_line()

    def _end_line(self) -> bytes:
        if self._open is None:
            return b""
        self._tails.get(self._open, bytearray()).clear()
        self._open, self._shown = None, 0
        return b"\n"

    def _forget_what_is_overwritten(self, tail: bytearray) -> None:
        del tail[: max(0, tail.rfind(b"\r", 0, len(tail) - 1))]
        if len(tail) > _MOST_REDRAWN:
            del tail[:-1]
        self._shown = len(tail)


def _prefixed(text: bytes, prefix: bytes) -> bytes:
    return _LINE_START.sub(lambda found: found[0] + prefix, text)
