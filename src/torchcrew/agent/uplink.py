"""An agent's end of its session: it dials again, and gives its ranks up before the hub does."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from types import UnionType
from typing import Any

from msgspec.structs import replace

from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import HubLost
from torchcrew.protocol.link import CloseReason, Link
from torchcrew.protocol.session import DOUBT, SSH_RETURN_SECONDS, Session
from torchcrew.system.event_loop import background

_PAUSE = 0.25
CONNECT_SECONDS = 2.0  # A new try is quicker than the kernel's next SYN.


class Uplink:
    """The way to a hub on another host, until `ended` has None for its goodbye, or why it broke.

    `redial` raises OSError if the hub is out of reach, and HubLost if it has gone for good. Without
    one, it is the hub that comes back, as over ssh.
    """

    def __init__(
        self, join: m.Join, incoming: UnionType, redial: Callable[[], Awaitable[Link]] | None
    ) -> None:
        self.on_message: Callable[[Any], None] = lambda message: None
        self.on_tick: Callable[[], None] = lambda: None
        self.on_cut_off: Callable[[], None] = lambda: None
        self.ended: asyncio.Future[CloseReason | None] = asyncio.get_running_loop().create_future()
        self.lease = m.Lease()
        self.session = session = Session(incoming)
        self.send = session.send
        self._join, self._redial = replace(join, agent=os.urandom(16).hex()), redial
        self._dialing: asyncio.Task[None] | None = None
        self._has_ranks = False
        self.is_stopping = False  # This host was told to stop, and so waits out no outage.
        session.on_message, session.on_tick = self._on_message, self._on_tick
        session.on_bye, session.on_break = self._on_bye, self._on_break

    def attach(self, link: Link) -> None:
        link.send(replace(self._join, resumes=self.session.is_established))
        self.session.attach(link)

    def close(self, reason: CloseReason | None = None) -> None:
        self.session.close()
        if self._dialing:
            self._dialing.cancel()
        if not self.ended.done():
            self.ended.set_result(reason)

    def _on_message(self, message: m.Message) -> None:
        if isinstance(message, m.Lease):
            self.lease = message
            return
        if isinstance(message, m.Start | m.Finish):
            self._has_ranks = isinstance(message, m.Start)
        self.on_message(message)

    def _on_bye(self, bye: m.Bye) -> None:
        if bye.again:
            self._start_over()
        else:
            self.close()

    def _on_break(self, reason: CloseReason) -> None:
        session = self.session
        if reason.kind != "hung_up" or not (self._redial or session.has_heard):
            self.close(reason)
        elif self._redial:
            self._dial()
        elif session.silence < DOUBT:
            loop = asyncio.get_running_loop()
            loop.call_later(
                SSH_RETURN_SECONDS, lambda: None if session.link else self.close(reason)
            )

    def _on_tick(self) -> None:
        silence, lease = self.session.silence, self.lease
        if silence >= (DOUBT if self.is_stopping else max(2, lease.seconds(needed=True))):
            self.close(CloseReason("silent", f"it has been silent for {silence} s"))
            return
        if self._has_ranks and lease.replaceable and silence >= max(2, lease.seconds() - 1):
            self._start_over()
        if self.session.is_in_doubt:
            self._dial()
        self.on_tick()

    def _start_over(self) -> None:
        """The run goes on without this host, so its ranks must not. It then joins as a new one."""
        self.session.start_over(m.Bye(again=True))
        if self._has_ranks:
            self.on_cut_off()
        self._on_message(m.Finish())
        self._dial()

    def _dial(self) -> None:
        if self._redial and (self._dialing is None or self._dialing.done()):
            self._dialing = background(self._reconnect(self._redial))

    async def _reconnect(self, redial: Callable[[], Awaitable[Link]]) -> None:
        while self.session.is_in_doubt:
            try:
                link = await redial()
            except HubLost as lost:
                return self.close(CloseReason("gone", lost.reason))
            except (OSError, asyncio.TimeoutError):
                await asyncio.sleep(_PAUSE)
                continue
            if self.session.is_in_doubt:
                self.attach(link)
            else:
                link.close()
            await asyncio.sleep(_PAUSE)
            if self.session.link:  # The next ticks show whether it serves.
                return
