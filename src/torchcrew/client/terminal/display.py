"""Write a run's output as whole lines, on a thread, so that a slow reader delays nothing else."""

import bisect
import codecs
import errno
import itertools
import os
import queue
import select
import signal
import string
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

from torchcrew.client.terminal.console import Console, Source
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import STDERR, STDOUT, Streams
from torchcrew.protocol.warning_marks import RepeatedWarnings

_READER_LEFT = (errno.EPIPE, errno.EIO)


def _descriptor(stream: TextIO | None) -> int | None:
    """None for a notebook's streams and other stand-ins, which must be written to as text."""
    is_real = stream is sys.__stdout__ or stream is sys.__stderr__
    return stream.fileno() if stream and is_real else None


def describe_streams() -> Streams:
    descriptors = {STDOUT: _descriptor(sys.stdout), STDERR: _descriptor(sys.stderr)}
    terminals = {}
    for number, descriptor in descriptors.items():
        if descriptor is not None and os.isatty(descriptor):
            terminals[number] = tuple(os.get_terminal_size(descriptor))[::-1]
    out, err = descriptors.values()
    merged = out is not None and err is not None and os.path.sameopenfile(out, err)
    return Streams(terminals, merged)  # type: ignore[arg-type]


def _sink(stream: TextIO | None) -> Callable[[bytes], None]:
    descriptor = _descriptor(stream)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(data: bytes) -> None:
        if descriptor is None:
            if stream is not None and data:
                stream.write(decoder.decode(data))
                stream.flush()
            return
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(descriptor, view) :]
            except BlockingIOError:  # Another program made the shared descriptor non-blocking.
                select.select([], [descriptor], [])

    if stream is not None:
        stream.flush()  # What the caller has printed comes first.
    return write


def _own_text(item: m.Notice | m.Stalled | m.Failed | str) -> str:
    if isinstance(item, str):
        return item
    if isinstance(item, m.Notice) and item.code is NoticeCode.STRAGGLER:
        return f"{item.text}\n"  # Programs look for the start of its line, as for a report's.
    return f"torchcrew: {item.text}\n" if isinstance(item, m.Notice) else f"{item.report.text}\n"


class Display:
    """The writer of the ranks' output and our own messages to stdout and stderr."""

    def __init__(
        self, wake: Callable[[], None], template: str | None = None, most_pending: int = 0
    ) -> None:
        """With `most_pending`, `show` waits for the reader. A run's output has credit instead."""
        self.failure: OSError | None = None  # Why stdout or stderr can no longer be written to.
        self._wake, self._template = wake, template
        self._streams = describe_streams()
        self._sinks = {STDOUT: _sink(sys.stdout), STDERR: _sink(sys.stderr)}
        self._consoles: dict[int, Console] = {}
        self._started: m.Started | None = None
        self._firsts: list[int] = []
        self._queue: queue.Queue[m.Logged | str | None] = queue.Queue(most_pending)
        self._written: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._set_up(alone=False)
        self._thread = threading.Thread(target=self._work, name="torchcrew-output", daemon=True)
        self._thread.start()

    @property
    def status(self) -> int:
        """A reader that has left counts as SIGPIPE, as for any program. A full disk is an error."""
        if self.failure is None:
            return 0
        return 128 + signal.SIGPIPE if self.failure.errno in _READER_LEFT else 1

    def show(self, item: m.Logged | str) -> None:
        """Text is ours, and goes to stderr."""
        self._queue.put(item)

    def take_written(self) -> Counter[int]:
        with self._lock:
            written, self._written = self._written, Counter()
        return written

    def close(self, timeout: float | None) -> bool:
        """Whether everything has been written by then."""
        self._queue.put(None)
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _set_up(self, *, alone: bool) -> None:
        self._warnings = RepeatedWarnings()
        for number in (STDOUT, STDERR):
            terminal = number in self._streams.terminals
            self._consoles[number] = Console(
                self._prefix, terminal=terminal, eager=terminal or alone
            )
        if self._streams.merged:
            self._consoles[STDERR] = self._consoles[STDOUT]

    def _prefix(self, source: Source) -> bytes:
        if self._started is None:
            return b""
        rank, stream = source
        spec = self._started.spec
        local_rank = rank - self._firsts[bisect.bisect_right(self._firsts, rank) - 1]
        if spec.logs.prefix:
            return f"[{rank}] ".encode()
        if not spec.logs.teed(local_rank, stream):
            return b""
        template = string.Template(self._template or "[${role_name}${local_rank}]:")
        return template.safe_substitute(
            role_name=spec.role, rank=rank, local_rank=local_rank
        ).encode()

    def _work(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, m.Output):
                source = (item.rank, item.stream)
                if not (item.is_warning and self._warnings.is_repeat(item.rank, item.data)):
                    self._write(item.stream, self._consoles[item.stream].feed(source, item.data))
                with self._lock:
                    self._written[item.rank] += len(item.data)
                    due = self._queue.empty() or self._written[item.rank] > 1 << 17
                if due:
                    self._wake()
            elif isinstance(item, m.Started):
                self._finish(end_lines=True)
                self._started, self._firsts = item, [0, *itertools.accumulate(item.counts)]
                self._set_up(alone=self._firsts[-1] == 1)
            else:
                if isinstance(item, m.Failed):  # The ranks have ended, and it comes last.
                    self._finish(end_lines=False)
                text = _own_text(item).encode(errors="backslashreplace")
                self._write(STDERR, self._consoles[STDERR].interject() + text)
        self._finish(end_lines=False)

    def _finish(self, *, end_lines: bool) -> None:
        for number, console in self._consoles.items():
            self._write(number, console.finish() + (console.interject() if end_lines else b""))

    def _write(self, number: int, data: bytes) -> None:
        try:
            self._sinks[number](data)
        except OSError as error:
            self._sinks[number] = lambda data: None
            self.failure = self.failure or error
            if error.errno not in _READER_LEFT:
                with suppress(OSError):
                    self._sinks[STDERR](f"torchcrew: cannot write output: {error}\n".encode())
            self._wake()
