"""Read the ranks' output, log it, and pass it on no faster than the client writes it."""

import asyncio
import fcntl
import os
import struct
import termios
from collections.abc import Callable
from contextlib import suppress

from torchcrew.protocol import messages as m

_READ_SIZE = 1 << 16
_TAIL = 6000
_MOST_READS_AT_EXIT = 64  # A child that a rank left behind may write for ever.


class Flow:
    """Credit for output. Without it, a stop would queue behind whatever a slow reader has left."""

    def __init__(self, send: Callable[[m.Message], None], window: int) -> None:
        self._send = send
        self._credit = window
        self.paused: set[Stream] = set()

    def pass_on(self, stream: "Stream", data: bytes) -> None:
        self._credit -= len(data)
        self._send(m.Output(stream.rank, stream.number, data))
        if self._credit <= 0:
            stream.pause()
            self.paused.add(stream)

    def written(self, size: int) -> None:
        self._credit += size
        while self._credit > 0 and self.paused:
            self.paused.pop().resume()


class Stream:
    """One pipe or pseudo-terminal of one rank. `writer` is the rank's end."""

    def __init__(
        self,
        rank: int,
        number: int,
        flow: Flow | None,
        log: str | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> None:
        self.rank, self.number = rank, number
        self.flow = flow  # None when it is kept off the console.
        self.tail = b""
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
                self._log.write(data)
            except OSError as error:  # A full disk must not end the training.
                complaint = f"torchcrew: {self._log.name} ends here: {error.strerror}\n"
                self._log.close()
                self._log = None
                if self.flow:
                    self.flow.pass_on(self, os.fsencode(complaint))

    def close(self) -> None:
        self.drain()
        self.pause()
        if self.flow:
            self.flow.paused.discard(self)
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
        self.tail = (self.tail + data[-_TAIL:])[-_TAIL:]
        if self.flow:
            self.flow.pass_on(self, data)
        self.log(data)
        return True
