"""A channel on an event loop, for hubs and agents."""

import asyncio
import socket
from collections.abc import Callable
from types import UnionType
from typing import Any, Literal

from msgspec import Struct

from torchcrew.protocol.errors import ProtocolError, VersionMismatch
from torchcrew.protocol.frames import MAGIC, FrameParser, encode
from torchcrew.protocol.messages import Message, Ping
from torchcrew.system.event_loop import report_unexpected

PING_INTERVAL = 1.5
_MOST_GREETING = 1 << 16


class CloseReason(Struct, frozen=True):
    """Why a link is of no more use. `error` is what was wrong with the last bytes on it."""

    kind: Literal["hung_up", "silent", "gone", "garbled", "other_version"]
    error: str = ""

    def __str__(self) -> str:
        if self.kind == "hung_up":
            return "its connection closed" + (f" ({self.error})" if self.error else "")
        return self.error


class Link(asyncio.Protocol):
    """A connection that calls `on_message` with the messages of the union `incoming`."""

    def __init__(self, incoming: UnionType | type[Message], *, skip_greeting: bool = False) -> None:
        self.on_message: Callable[[Any], None] = lambda message: None
        self.on_close: Callable[[CloseReason], None] = lambda reason: None
        self.closed = self.has_heard = False
        self.close_reason: CloseReason | None = None  # For whoever sets `on_close` too late.
        self.transport: asyncio.Transport
        self._parser = FrameParser(incoming | Ping)
        # Over ssh, a login script may print something before our first frame.
        self._greeting: bytes | None = b"" if skip_greeting else None

    def expect(self, incoming: UnionType) -> None:
        """Take these messages instead, from the next one on."""
        self._parser.expect(incoming | Ping)

    async def attach(self, sock: socket.socket) -> "Link":
        await asyncio.get_running_loop().create_connection(lambda: self, sock=sock)
        return self

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self.has_heard = True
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
        except VersionMismatch as error:
            self.send(Ping())  # Its header tells the peer why we hang up.
            self.abort(CloseReason("other_version", str(error)))
        except ProtocolError as error:
            self.abort(CloseReason("garbled", str(error)))
        except Exception as error:  # noqa: BLE001 - asyncio would hang up before it could be told.
            report_unexpected(error)

    def connection_lost(self, error: Exception | None) -> None:
        try:
            self._parser.finish()
        except ProtocolError as torn:
            self.abort(CloseReason("hung_up", str(torn)))
        else:
            self.abort(CloseReason("hung_up"))

    def send(self, message: Message | bytes) -> None:
        """Takes an encoded frame too, so that a broadcast is encoded once."""
        if not self.closed and not self.transport.is_closing():
            self.transport.write(message if isinstance(message, bytes) else encode(message))

    @property
    def backlog(self) -> int:
        return 0 if self.closed else self.transport.get_write_buffer_size()

    def keep_alive(self) -> None:
        """Ping the peer from now on."""
        if not self.closed:
            if not self.backlog:
                self.send(Ping())
            asyncio.get_running_loop().call_later(PING_INTERVAL, self.keep_alive)

    def close(self) -> None:
        """Send what is queued, then hang up. `on_close` is not called."""
        if not self.closed:
            self.closed = True
            self.transport.close()

    def abort(self, reason: CloseReason) -> None:
        if not self.closed:
            self.closed, self.close_reason = True, reason
            self.transport.abort()
            self.on_close(reason)
