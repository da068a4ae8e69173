"""The conversation of a hub and an agent, which outlives the connections that carry it."""

import asyncio
from collections import deque
from collections.abc import Callable
from types import UnionType
from typing import Any

from torchcrew.protocol import messages as m
from torchcrew.protocol.frames import encode
from torchcrew.protocol.link import CloseReason, Link

TICK = 1.0
DOUBT = 3  # After this many silent ticks, a new connection may do better than TCP's back-off.
SSH_RETURN_SECONDS = 3.0  # For a hub to open another ssh, after one has ended unasked.
_CONFIRM_EVERY = 64


class Session:
    """Delivers each message once and in order, on whichever link is attached.

    Each end keeps what it has sent until the other confirms it with an Ack, which is also its sign
    of life. On a new link, the first Ack says where to go on.
    """

    def __init__(self, incoming: UnionType) -> None:
        self.on_message: Callable[[Any], None] = lambda message: None
        self.on_bye: Callable[[m.Bye], None] = lambda bye: None
        self.on_break: Callable[[CloseReason], None] = lambda reason: None
        self.on_tick: Callable[[], None] = lambda: None
        self.link: Link | None = None
        # Counted, not read from the clock: a scheduler may suspend both ends, and resume them.
        self.silence = 0
        self._incoming = incoming | m.Ack | m.Bye
        self._unconfirmed: deque[bytes] = deque()
        self._confirmed = self._received = 0
        self._is_in_step = False
        self.is_established = False  # The peer has answered since the last start.
        self.has_heard = False  # It has, ever.
        self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)

    @property
    def is_in_doubt(self) -> bool:
        return self.link is None or self.silence >= DOUBT

    def attach(self, link: Link, *, in_step: bool = False) -> None:
        """With `in_step`, the peer is known to have received nothing yet."""
        if old := self.link:
            old.on_close = lambda reason: None
            old.abort(CloseReason("hung_up"))
        self.link, self._is_in_step = link, in_step
        link.expect(self._incoming)
        link.on_message, link.on_close = self._receive, self._on_close
        link.send(m.Ack(self._received))
        if link.close_reason:
            self._on_close(link.close_reason)

    def send(self, message: m.Message | bytes) -> None:
        """Takes one encoded frame too, so that a broadcast is encoded once."""
        frame = message if isinstance(message, bytes) else encode(message)
        self._unconfirmed.append(frame)
        if self.link and self._is_in_step:
            self.link.send(frame)

    def start_over(self, bye: m.Bye) -> None:
        """Hang up, and forget all that was said."""
        if self.link:
            self.link.send(bye)
            self.link.close()
        self.link, self.is_established = None, False
        self._unconfirmed.clear()
        self._confirmed = self._received = 0

    def close(self, *, again: bool = False) -> None:
        self._timer.cancel()
        self.start_over(m.Bye(again))

    def _receive(self, message: m.Message) -> None:
        assert self.link
        self.is_established = self.has_heard = True
        if isinstance(message, m.Ack):
            while self._unconfirmed and self._confirmed < message.received:
                self._unconfirmed.popleft()
                self._confirmed += 1
            if not self._is_in_step:
                self._is_in_step = True
                self.link.send(b"".join(self._unconfirmed))
        elif isinstance(message, m.Bye):
            self.on_bye(message)
        else:
            self._received += 1
            if self._received % _CONFIRM_EVERY == 0:
                self.link.send(m.Ack(self._received))
            self.on_message(message)

    def _on_close(self, reason: CloseReason) -> None:
        self.link = None
        self.on_break(reason)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)
        link = self.link
        self.silence = 0 if link and link.has_heard else self.silence + 1
        if link:
            link.has_heard = False
            if not link.backlog:
                link.send(m.Ack(self._received))
        self.on_tick()
