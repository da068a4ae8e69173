"""The hub's links and its one timer: events go in to the state, and its effects are carried out."""

import asyncio
import itertools
import math
import sys
import time
from collections.abc import Callable

from torchcrew.hub.state import events
from torchcrew.hub.state.events import Connection
from torchcrew.hub.state.hub import BUG, HubState
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import bug_in, traceback_of
from torchcrew.protocol.frames import encode
from torchcrew.protocol.link import CloseReason, Link
from torchcrew.protocol.spec import HubConfig, SetupChanges

CREATOR = Connection(0)  # The process that started the hub, if it gave it a socket.
_MOST_BACKLOG = 8 << 20
_FLUSH_SECONDS = 2.0


class Server:
    """Runs a HubState on the event loop, until `ended` has the reason why the job ends."""

    def __init__(self, config: HubConfig, setup: SetupChanges) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self.on_all_joined: Callable[[], None] = lambda: None
        self.agents: dict[Connection, Link] = {}
        self._clients: dict[Connection, Link] = {}
        self._config = config
        self._state = HubState(config, setup, None if config.served else CREATOR, self._loop.time())
        self._connections = map(Connection, itertools.count(CREATOR + 1))
        self._timer: asyncio.TimerHandle | None = None
        self._has_crashed = False
        self.post(events.Tick())

    def post(self, event: events.Event) -> None:
        if not self._has_crashed:
            for effect in self._state.step(event, self._loop.time()):
                self._carry_out(effect)
            self._set_timer(self._state.wake_at)

    def accept(self, *, remote: bool) -> Link:
        """A link for a new connection, which its first message shows to be an agent or a client."""
        link = Link(m.FirstToHub)

        def on_first(message: m.FirstToHub) -> None:
            if isinstance(message, m.Join):
                self.add_agent(link, message)
            else:
                self.add_client(link, next(self._connections), remote=remote)
                link.on_message(message)

        link.on_message = on_first
        return link

    def add_client(self, link: Link, connection: Connection, *, remote: bool = False) -> None:
        pings = remote or self._config.batch

        def on_message(message: m.ClientToHub) -> None:
            if pings and isinstance(message, m.RunRequest):
                link.send(m.Ping())  # So that the client watches for our silence from the start.
            self.post(events.FromClient(connection, message))

        self._clients[connection] = link
        link.on_message = on_message
        link.on_close = lambda reason: self._on_close(connection, reason)
        if pings:
            link.keep_alive(listen=False)

    def add_agent(self, link: Link, join: m.Join, *, remote: bool = True) -> None:
        connection = next(self._connections)
        self.agents[connection] = link
        link.expect(m.AgentToHub)
        link.on_message = lambda message: self.post(events.FromAgent(connection, message))
        link.on_close = lambda reason: self._on_close(connection, reason)
        link.on_message(join)
        if remote:
            link.keep_alive()

    def crash(self, error: BaseException) -> None:
        """End the job, whose state is unknown after an unexpected exception."""
        bug = bug_in("hub", traceback_of(error))
        if self._config.served or not self._state.run:  # Otherwise the run's client prints it.
            self._carry_out(events.Log(str(bug)))
        self._has_crashed = True
        self._carry_out(events.Send(list(self._clients), [m.Refusal(bug)]))
        self._carry_out(events.End(BUG))

    def close_agents(self) -> None:
        for link in self.agents.values():
            link.close()

    async def flush(self) -> None:
        """Give the clients a moment to take what has been sent to them."""
        deadline = self._loop.time() + _FLUSH_SECONDS
        while self._loop.time() < deadline and any(each.backlog for each in self._clients.values()):
            await asyncio.sleep(0.01)

    def _carry_out(self, effect: events.Effect) -> None:
        match effect:
            case events.Send():
                frames = b"".join(map(encode, effect.messages))
                for connection in effect.connections:
                    self._send(connection, frames)
            case events.Close():
                self.agents.pop(effect.connection).close()
            case events.RevokeToken():
                self.on_all_joined()
            case events.Log():
                print(f"torchcrew: {effect.text}", file=sys.stderr, flush=True)
            case events.End():
                if not self.ended.done():
                    self.ended.set_result(effect.reason)

    def _send(self, connection: Connection, frames: bytes) -> None:
        if agent := self.agents.get(connection):
            agent.send(frames)
        elif client := self._clients.get(connection):
            had_room = client.backlog <= _MOST_BACKLOG
            client.send(frames)
            if had_room and client.backlog > _MOST_BACKLOG:
                self._loop.call_soon(self.post, events.Congested(connection))

    def _on_close(self, connection: Connection, reason: CloseReason) -> None:
        self.agents.pop(connection, None)
        self._clients.pop(connection, None)
        self.post(events.Disconnected(connection, str(reason), time.time()))

    def _set_timer(self, when: float) -> None:
        """One that is too early is left alone: a Tick with nothing due does no harm."""
        if when < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(when, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.post(events.Tick())
