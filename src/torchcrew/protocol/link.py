"""A channel on an event loop, for hubs and agents."""

import asyncio
import socket
from collections.abc import Callable

from torchcrew.protocol.frames import MAGIC, FrameParser, ProtocolError, encode
from torchcrew.protocol.messages import Message, Ping

PING_INTERVAL = 2.0
SILENCE = 14.0  # After this long, a peer on another host counts as lost.
_MOST_GREETING = 1 << 16


class Link(asyncio.Protocol):
    def __init__(self, *, skip_greeting: bool = False) -> None:
        self.on_message: Callable[[Message], None] = lambda message: None
        self.on_close: Callable[[str], None] = lambda reason: None
        self.closed = self.has_heard = self.pings = False
        self.transport: asyncio.Transport
        self._parser = FrameParser()
        self._silence = 0.0
        # Over ssh, a login script may print something before our first frame.
        self._greeting: bytes | None = b"" if skip_greeting else None

    async def attach(self, sock: socket.socket) -> "Link":
        await asyncio.get_running_loop().create_connection(lambda: self, sock=sock)
        return self

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._silence, self.has_heard = 0.0, True
        if self._greeting is not None:
            data = self._greeting + data
            if MAGIC not in data and len(data) < _MOST_GREETING:
                self._greeting = data
                return
            self._greeting, data = None, data[max(0, data.find(MAGIC)) :]
        try:
            for message in self._parser.feed(data):
                if not self.closed and not isinstance(message, Ping):
                    self.on_message(message)
        except ProtocolError as error:
            self.abort(str(error))

    def connection_lost(self, error: Exception | None) -> None:
        reason = "its connection closed"
        try:
            self._parser.finish()
        except ProtocolError as torn:
            reason += f" ({torn})"
        self.abort(reason)

    def send(self, message: Message | bytes) -> None:
        """Takes an encoded frame too, so that a broadcast is encoded once."""
        if not self.closed and not self.transport.is_closing():
            self.transport.write(message if isinstance(message, bytes) else encode(message))

    @property
    def backlog(self) -> int:
        return 0 if self.closed else self.transport.get_write_buffer_size()

    def keep_alive(self, *, listen: bool = True) -> None:
        """Ping the peer from now on, and with `listen`, give it up when it falls silent."""
        self.pings = True
        if listen and self._silence >= SILENCE:
            self.abort(f"it has been silent for {SILENCE:.0f} s")
        # Counted, not read from the clock: a scheduler may suspend both ends, and resume them.
        self._silence += PING_INTERVAL
        if not self.closed:
            if not self.backlog:
                self.send(Ping())
            loop = asyncio.get_running_loop()
            loop.call_later(PING_INTERVAL, lambda: self.keep_alive(listen=listen))

    def close(self) -> None:
        """Send what is queued, then hang up. `on_close` is not called."""
        if not self.closed:
            self.closed = True
            self.transport.close()

    def abort(self, reason: str) -> None:
        if not self.closed:
            self.closed = True
            self.transport.abort()
            self.on_close(reason)
