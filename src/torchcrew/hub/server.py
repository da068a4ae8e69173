"""The hub's links and its one timer: events go in to the state, and its effects are carried out."""

import asyncio
import itertools
import math
import resource
import signal
import time
from asyncio.sslproto import SSLProtocol
from collections.abc import Callable
from contextlib import suppress
from ssl import SSLContext

from msgspec.structs import replace

from torchcrew.hub.state import events
from torchcrew.hub.state.events import Connection
from torchcrew.hub.state.hub import BUG, HubState
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import bug_in, traceback_of
from torchcrew.protocol.frames import encode
from torchcrew.protocol.link import PING_INTERVAL, CloseReason, Link
from torchcrew.protocol.session import DOUBT, SSH_RETURN_SECONDS, Session
from torchcrew.protocol.spec import HubConfig, SetupChanges
from torchcrew.text import say

CREATOR = Connection(0)  # The process that started the hub, if it gave it a socket.
MOST_BACKLOG = 8 << 20
_FLUSH_SECONDS = 2.0
_REDIAL_SECONDS = 0.5  # An agent that lives, and can reach us, is back by then.


class LeanTLS(SSLProtocol):
    """asyncio's TLS layer with a smaller read buffer. Its own takes 256 KB for each host."""

    max_size = 32 << 10

    @classmethod
    def around(cls, link: Link, context: SSLContext) -> "LeanTLS":
        return cls(asyncio.get_running_loop(), link, context, None, server_side=True)  # type: ignore[arg-type]


class Server:
    """Runs a HubState on the event loop, until `ended` has the reason why the job ends."""

    def __init__(self, config: HubConfig, setup: SetupChanges) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self.on_all_joined: Callable[[], None] = lambda: None
        self.on_terminated: Callable[[], None] = lambda: None  # SIGTERM, to the hub or an agent.
        self.on_out_of_reach: Callable[[int], None] = lambda index: None
        self.agents: dict[Connection, Link | Session] = {}
        self._joins: dict[Connection, m.Join] = {}  # Of the sessions.
        self._by_agent: dict[str, Connection] = {}
        self._by_index: dict[int, Connection] = {}
        self._clients: dict[Connection, Link] = {}
        self._config = config
        self._state = HubState(config, setup, None if config.served else CREATOR, self._loop.time())
        self._connections = map(Connection, itertools.count(CREATOR + 1))
        self._timer: asyncio.TimerHandle | None = None
        self._has_crashed = False
        self.post(events.Tick())

    def post(self, event: events.Event) -> None:
        message = event.message if isinstance(event, events.FromAgent) else event
        if isinstance(message, m.Signal) and message.number == signal.SIGTERM:
            self.on_terminated()
        if not self._has_crashed:
            for effect in self._state.step(event, self._loop.time()):
                self._carry_out(effect)
            self._set_timer(self._state.wake_at)

    def accept(self, *, remote: bool) -> Link:
        """A link for a new connection, which its first message shows to be an agent or a client."""
        link = Link(m.FirstToHub)

        def on_first(message: m.FirstToHub) -> None:
            if isinstance(message, m.Join):
                if remote and message.launcher:  # It may have dialled a proxy's address.
                    own = link.transport.get_extra_info("sockname")[0].removeprefix("::ffff:")
                    message = replace(message, hub_address=own)
                self.add_agent(link, message)
            else:
                self.add_client(link, next(self._connections))
                link.on_message(message)

        link.on_message = on_first
        return link

    def add_client(self, link: Link, connection: Connection) -> None:
        self._clients[connection] = link
        link.on_message = lambda message: self.post(events.FromClient(connection, message))
        link.on_close = lambda reason: self._on_close(connection, reason)
        self._loop.call_later(PING_INTERVAL, link.keep_alive)

    def add_own_agent(self, link: Link, join: m.Join) -> None:
        """One in this process, whose link cannot break."""
        connection = next(self._connections)
        self.agents[connection] = link
        link.on_message = lambda message: self.post(events.FromAgent(connection, message))
        link.on_message(join)

    def add_agent(self, link: Link, join: m.Join) -> None:
        known = self._by_agent.get(join.agent)
        if join.resumes and known is not None:
            return self._session(known).attach(link)
        if join.resumes:  # It was given up while it was away.
            link.send(m.Bye(again=self._config.is_open))
            return link.close()
        if known is not None:
            self._on_close(known, "it was cut off, and has ended its ranks")
        connection, session = next(self._connections), Session(m.AgentToHub)
        self.agents[connection], self._joins[connection] = session, join
        self._by_agent[join.agent] = connection
        self._follow(connection, session, join.index)
        session.attach(link, in_step=True)
        session.on_message(join)
        if connection in self.agents:
            self._by_index[join.index] = connection

    def reaches(self, index: int) -> bool | None:
        """Whether the agent in this place is being heard. None if the place has none."""
        connection = self._by_index.get(index)
        return None if connection is None else not self._session(connection).is_in_doubt

    def on_dial_failed(self, index: int) -> None:
        """An agent whose connection has closed out of the blue does not wait for a second try."""
        connection = self._by_index.get(index)
        if connection is not None:
            session = self._session(connection)
            if session.link is None and session.silence < DOUBT:
                self._on_close(connection, CloseReason("hung_up"))

    def _session(self, connection: Connection) -> Session:
        session = self.agents[connection]
        assert isinstance(session, Session)
        return session

    def _follow(self, connection: Connection, session: Session, index: int) -> None:
        reported = 0

        def report(seconds: int) -> None:
            nonlocal reported
            if seconds or reported:
                reported = seconds
                self.post(events.Silent(connection, seconds))
            if session.is_in_doubt:
                self.on_out_of_reach(index)

        def on_tick() -> None:
            # One tick may pass between two pings.
            report(session.silence if session.silence > 1 or session.link is None else 0)

        def on_break(reason: CloseReason) -> None:
            if reason.kind != "hung_up":
                self._on_close(connection, reason)
                return
            if session.silence < DOUBT:  # Otherwise the outage is the likely cause.
                wait = SSH_RETURN_SECONDS if self._config.starter == "ssh" else _REDIAL_SECONDS
                self._loop.call_later(
                    wait, lambda: None if session.link else self._on_close(connection, reason)
                )
            report(max(1, session.silence))

        def on_bye(bye: m.Bye) -> None:
            self._on_close(connection, "it was cut off" if bye.again else "it has ended")
            if bye.again:
                self.on_out_of_reach(index)

        session.on_message = lambda message: self.post(events.FromAgent(connection, message))
        session.on_tick, session.on_break, session.on_bye = on_tick, on_break, on_bye

    def crash(self, error: BaseException) -> None:
        """End the job, whose state is unknown after an unexpected exception."""
        bug = bug_in("hub", traceback_of(error))
        if self._config.served or not self._state.run:  # Otherwise the run's client prints it.
            self._carry_out(events.Log(str(bug)))
        self._has_crashed = True
        launchers = self.agents if self._config.rendezvous else ()
        self._carry_out(events.Send([*self._clients, *launchers], [m.Refusal(bug)]))
        self._carry_out(events.End(BUG))

    def close_agents(self) -> None:
        for connection in list(self.agents):
            self._hang_up(connection)

    async def flush(self) -> None:
        """Give the clients a moment to take what has been sent to them."""
        await self._wait_while(lambda: any(each.backlog for each in self._clients.values()))

    async def await_launchers(self) -> None:
        """Launchers hang up once they have the run's outcome."""
        await self._wait_while(lambda: bool(self.agents))
        self.close_agents()
        await asyncio.sleep(0)

    async def _wait_while(self, condition: Callable[[], bool]) -> None:
        deadline = self._loop.time() + _FLUSH_SECONDS
        while self._loop.time() < deadline and condition():
            await asyncio.sleep(0.01)

    def _carry_out(self, effect: events.Effect) -> None:
        match effect:
            case events.Send():
                frames = list(map(encode, effect.messages))
                for connection in effect.connections:
                    self._send(connection, frames)
            case events.Close():
                join = self._joins.get(effect.connection)
                was_in = join and self._by_index.get(join.index) == effect.connection
                self._hang_up(effect.connection, again=effect.again)
                if join and was_in:
                    self.on_out_of_reach(join.index)
            case events.RevokeToken():
                self.on_all_joined()
            case events.Log():
                say(effect.text)
            case events.End():
                if not self.ended.done():
                    self.ended.set_result(effect.reason)

    def _send(self, connection: Connection, frames: list[bytes]) -> None:
        if agent := self.agents.get(connection):
            for frame in frames:
                agent.send(frame)
        elif client := self._clients.get(connection):
            had_room = client.backlog <= MOST_BACKLOG
            client.send(b"".join(frames))
            if had_room and client.backlog > MOST_BACKLOG:
                self._loop.call_soon(self.post, events.Congested(connection))

    def _hang_up(self, connection: Connection, *, again: bool = False) -> None:
        if join := self._joins.pop(connection, None):
            self._session(connection).close(again=again)
            del self._by_agent[join.agent], self.agents[connection]
            if self._by_index.get(join.index) == connection:
                del self._by_index[join.index]
        elif link := self.agents.pop(connection, None):
            link.close()

    def _on_close(self, connection: Connection, reason: CloseReason | str) -> None:
        if connection in self.agents or connection in self._clients:
            self._clients.pop(connection, None)
            self._hang_up(connection)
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


def allow_descriptors(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        if 0 <= soft < needed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard % 2**63), hard))
