"""Rank 0's standard input, when it comes from a client on the other side of a channel."""

import asyncio
import os
from collections.abc import Callable

from torchcrew.protocol import messages as m


class Feeder:
    """The client sends one piece at a time, and the next when this one has been taken."""

    def __init__(self, send: Callable[[m.Message], None]) -> None:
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
