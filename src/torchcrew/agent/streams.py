"""The ranks' standard streams, which the agent logs and relays at the client's pace."""

import asyncio
import fcntl
import os
import struct
import termios
from collections.abc import Callable
from contextlib import suppress

from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import STDERR, STDOUT, RunSpec
from torchcrew.protocol.warning_marks import WarningSplitter

Send = Callable[[m.AttemptEvent], None]  # To the hub, in the name of one attempt.

_READ_SIZE = 1 << 16
_TAIL = 6000
_WARNING_SECONDS = 2.0  # For the end of a warning that has begun.
_MOST_READS_AT_EXIT = 64  # A child that a rank left behind may write for ever.


class OutputCredit:
    """How much more output may be sent. Without it, a stop would queue behind unread output."""

    def __init__(self, send: Send, window: int) -> None:
        self.send = send
        self._left = window
        self.paused: set[Stream] = set()

    def pass_on(self, stream: "Stream", data: bytes, is_warning: bool = False) -> None:
        self._left -= len(data)
        self.send(m.Output(stream.rank, stream.number, data, is_warning))
        if self._left <= 0:
            stream.pause()
            self.paused.add(stream)

    def written(self, size: int) -> None:
        self._left += size
        while self._left > 0 and self.paused:
            self.paused.pop().resume()


class Stream:
    """One pipe or pseudo-terminal of one rank. `writer` is the rank's end."""

    def __init__(
        self,
        rank: int,
        number: int,
        credit: OutputCredit | None,
        log: str | None = None,
        terminal: tuple[int, int] | None = None,
        notify: Send = lambda event: None,
    ) -> None:
        self.rank, self.number = rank, number
        self.credit = credit  # None when it is kept off the console.
        self.tail = b""
        self._warnings = WarningSplitter()
        self._release_timer: asyncio.TimerHandle | None = None
        self._notify = notify
        self._log = open(log, "ab", buffering=0) if log else None  # noqa: SIM115
        self._reader, self.writer = os.openpty() if terminal else os.pipe()
        if terminal:
            settings = termios.tcgetattr(self.writer)
            settings[1] &= ~termios.OPOST  # The user's own terminal turns \n into \r\n.
            termios.tcsetattr(self.writer, termios.TCSANOW, settings)
            self.resize(terminal)
        os.set_blocking(self._reader, False)
        self.resume()

    def resize(self, size: tuple[int, int]) -> None:
        with suppress(OSError):
            fcntl.ioctl(self._reader, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def pause(self) -> None:
        asyncio.get_running_loop().remove_reader(self._reader)

    def resume(self) -> None:
        asyncio.get_running_loop().add_reader(self._reader, self._read)

    def drain(self) -> None:
        for _ in range(_MOST_READS_AT_EXIT):
            if not self._read():
                return

    def log(self, data: bytes) -> None:
        if self._log:
            try:
                while data:  # The write that fills the disk is only short.
                    data = data[self._log.write(data) :]
            except OSError as error:  # A full disk must not end the training.
                fields = {"file": str(self._log.name), "reason": str(error.strerror)}
                self._notify(m.Notice(NoticeCode.LOG_CUT, {**fields}))
                self._log.close()
                self._log = None

    def close(self) -> None:
        self.drain()
        self._release()
        self.pause()
        if self.credit:
            self.credit.paused.discard(self)
        os.close(self._reader)
        if self._log:
            self._log.close()

    def _read(self) -> bool:
        try:
            data = os.read(self._reader, _READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:  # A pseudo-terminal's way to say that its other end is closed.
            data = b""
        if not data:
            self.pause()
            return False
        for part, is_warning in self._warnings.feed(data):
            self._take(part, is_warning)
        if self._release_timer and not self._warnings.held:
            self._release()
        elif self._warnings.held and not self._release_timer:
            loop = asyncio.get_running_loop()
            self._release_timer = loop.call_later(_WARNING_SECONDS, self._release)
        return True

    def _release(self) -> None:
        if self._release_timer:
            self._release_timer.cancel()
            self._release_timer = None
        if self._warnings.held:
            self._take(self._warnings.release(), False)

    def _take(self, data: bytes, is_warning: bool) -> None:
        self.tail = (self.tail + data[-_TAIL:])[-_TAIL:]
        if self.credit:
            self.credit.pass_on(self, data, is_warning)
        self.log(data)


def open_streams(
    rank: int, local_rank: int, spec: RunSpec, log_folder: str | None, credit: OutputCredit
) -> list[Stream]:
    """A rank's stdout and stderr, or one stream for both."""
    streams = []
    # One pipe for both keeps their order, where the user reads them as one anyway.
    merged = spec.streams.merged and not log_folder
    for number, name in [(STDOUT, "stdout.log"), (STDERR, "stderr.log")][: 1 if merged else 2]:
        shown = spec.logs.on_console(local_rank, number)
        log = log_folder and os.path.join(log_folder, name)
        terminal = spec.streams.terminals.get(number) if shown else None
        streams.append(Stream(rank, number, credit if shown else None, log, terminal, credit.send))
    return streams


class InputPipe:
    """Rank 0's standard input. The client sends a piece of it when the last has been taken."""

    def __init__(self, send: Send) -> None:
        self.reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._writer: int | None = writer
        self._send = send
        self._pending = b""

    def feed(self, data: bytes) -> None:
        if not data:
            self.end()
        elif self._writer is not None:
            self._pending += data
            asyncio.get_running_loop().add_writer(self._writer, self._write, self._writer)

    def _write(self, writer: int) -> None:
        self._pending = self._pending[os.write(writer, self._pending) :]
        if not self._pending:
            asyncio.get_running_loop().remove_writer(writer)
            self._send(m.InputTaken())

    def end(self) -> None:
        if self._writer is not None:
            asyncio.get_running_loop().remove_writer(self._writer)
            os.close(self._writer)
            self._writer = None

    def close(self) -> None:
        self.end()
        os.close(self.reader)
