"""One host's part in a run that has a launcher on each host.

It stands between this host's client and agent on one side, and the hub on the other. The command,
directory and environment go from the client to the agent, and the output back, without leaving the
host. All that comes from the network passes `_from_hub`, which decides what is trusted.
"""

import asyncio
import os
import re
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from types import UnionType
from typing import Any

from msgspec.structs import replace

from torchcrew import __version__
from torchcrew.agent.agent import Agent
from torchcrew.agent.uplink import Uplink
from torchcrew.errors import TorchcrewError
from torchcrew.hub.batch_job import make_server
from torchcrew.hub.endpoint import Endpoint
from torchcrew.hub.local_log import LocalLog
from torchcrew.hub.server import CREATOR, Server, allow_descriptors
from torchcrew.hub.state import events
from torchcrew.hub.state.launchers import shared_settings
from torchcrew.hub.state.startup import QUIET_SECONDS
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import HubLost, bug_in, traceback_of
from torchcrew.protocol.link import CloseReason, Link
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import HubConfig, RunSpec
from torchcrew.system.event_loop import background, on_unexpected
from torchcrew.system.folders import make_folder, socket_path
from torchcrew.system.network import LOOPBACK
from torchcrew.system.processes import FORWARDED, STOPPING

_WINDOW = 1 << 20
_NO_KEY = "Rank {} is on another host. Run torchcrew debug there, or launch with TORCHCREW_KEY.\n"


class _AgentEnd:
    """What the agent takes for its link to the hub."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        self.send = send
        self.on_message: Callable[[Any], None] = lambda message: None


class PeerLauncher:
    """Lives as long as its client. At the endpoint, it runs the hub as well."""

    def __init__(self, config: HubConfig) -> None:
        assert config.rendezvous
        self._config, self._rendezvous = config, config.rendezvous
        self._client = client = Link(m.ClientToHub)
        self._log = LocalLog(client)
        self._endpoint = Endpoint(config.rendezvous)
        self._host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self._agent = _AgentEnd(self._from_agent)
        self._spec: RunSpec
        self._server: Server | None = None
        self._uplink: Uplink | None = None
        self._early: list[m.Message] = []  # For the hub, before it is found.
        self._joining: asyncio.Task[None] | None = None
        self._ranks = range(0)
        self._prompts: dict[int, m.Prompt] = {}
        self._stop_signal = 0
        self._has_outcome = self._has_named_hub = False
        self._client_gone = asyncio.Event()
        client.on_message = self._from_client
        client.on_close = lambda reason: self._client_gone.set()

    async def run(self, creator: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        on_unexpected(self._on_bug)
        for number in (*STOPPING, *FORWARDED):
            loop.add_signal_handler(number, self._on_signal, m.Signal(number, number in STOPPING))
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._leave)
            stack.callback(Agent(self._agent, remote=False, setup={}).close)
            self._agent.on_message(m.Configure(self._host, self._config.name, _WINDOW))
            make_folder(self._config.name)
            await loop.create_unix_server(self._accept_viewer, socket_path(self._config.name))
            await self._client.attach(creator)
            self._client.keep_alive()
            await self._client_gone.wait()

    async def _leave(self) -> None:
        if self._uplink:
            self._uplink.close()
        if self._server:
            self._server.post(events.Disconnected(CREATOR, "it has ended", 0.0))
            await self._server.await_launchers()

    def _end(self, outcome: m.Ended | m.Refusal) -> None:
        if not self._has_outcome:
            self._has_outcome = True
            self._agent.on_message(m.Finish())
            self._log.tell(outcome)
            if self._joining:
                self._joining.cancel()
            if self._uplink:
                self._uplink.close()

    def _on_bug(self, error: BaseException) -> None:
        if self._server:
            self._server.crash(error)
        self._end(m.Refusal(bug_in(f"launcher on {self._host}", traceback_of(error))))

    # Finding the hub.

    async def _join(self) -> None:
        def on_waiting(problem: str) -> None:
            self._say(NoticeCode.ENDPOINT_AWAITED, endpoint=self._endpoint.name, problem=problem)

        try:
            found = await self._endpoint.find_hub(on_waiting)
            link = found if isinstance(found, Link) else await self._host_hub()
            own = link.transport.get_extra_info("sockname")
            address = own[0] if isinstance(found, Link) else LOOPBACK
            uplink = self._uplink = Uplink(self._join_message(address), m.HubToLauncher, self._dial)
            uplink.on_message, uplink.on_tick = self._from_hub, self._on_tick
            uplink.on_cut_off = lambda: self._say(NoticeCode.CUT_OFF)
            uplink.attach(link)
            for message in self._early:
                uplink.send(message)
            if not isinstance(found, Link):
                await self._open_hub(found)
            reason = await asyncio.shield(uplink.ended)
            if self._stop_signal:
                return self._end(m.Ended(128 + self._stop_signal))
            raise HubLost(str(reason or "its launcher has ended"), self._rendezvous.host)
        except TorchcrewError as error:
            self._end(m.Refusal(error))

    def _join_message(self, address: str) -> m.Join:
        rendezvous, spec = self._rendezvous, self._spec
        launcher = m.LauncherInfo(
            self._host,
            rendezvous.node_rank,
            rendezvous.job_id,
            shared_settings(spec),
            spec.layout,
            rendezvous.traits,
        )
        return m.Join(0, __version__, address, LOOPBACK, launcher=launcher)

    async def _host_hub(self) -> Link:
        spec = self._spec
        allow_descriptors(2 * (spec.layout.hosts or 1) + 1024)
        self._server = make_server(self._config, {})
        # The hub's copy reaches the other hosts, so it has nothing of this host's environment.
        env = {name: spec.env[name] for name in spec.env.keys() & {"TORCHCREW_FULL_TRACEBACK"}}
        self._server.post(events.FromClient(CREATOR, m.RunRequest(replace(spec, env=env))))
        return await self._dial()

    async def _open_hub(self, listener: socket.socket) -> None:
        """Only once this host has joined, since the others are compared with the first."""
        server = self._server
        assert server
        while not server.agents:
            await asyncio.sleep(0)
        accept = partial(server.accept, remote=True)
        port = await self._endpoint.serve(listener, self._config.name, accept)
        # Another host may start its next launch before this one has ended.
        server.ended.add_done_callback(lambda _: port.close())

    async def _dial(self, incoming: UnionType = m.HubToLauncher) -> Link:
        if not self._server:
            try:
                return await self._endpoint.redial(incoming)
            except HubLost:
                raise
            except TorchcrewError as error:
                raise HubLost(str(error)) from None
        ours, theirs = socket.socketpair()
        await self._server.accept(remote=False).attach(theirs)
        return await Link(incoming).attach(ours)

    def _on_tick(self) -> None:
        assert self._uplink
        silence = self._uplink.session.silence
        if silence == QUIET_SECONDS:
            self._has_named_hub = True
            limit = self._uplink.lease.seconds(needed=True)
            hosts = f"the hub on {self._rendezvous.host}"
            self._say(NoticeCode.HOSTS_SILENT, hosts=hosts, seconds=silence, limit=limit)
        elif self._has_named_hub and not silence:
            self._has_named_hub = False
            self._say(NoticeCode.HOSTS_BACK, hosts=self._rendezvous.host)

    def _say(self, code: NoticeCode, **fields: str | float) -> None:
        self._log.tell(m.Notice(code, fields))

    # Messages.

    def _to_hub(self, message: m.Message) -> None:
        (self._uplink.send if self._uplink else self._early.append)(message)

    def _from_client(self, message: m.ClientToHub) -> None:
        match message:
            case m.RunRequest():
                self._spec = message.spec
                self._joining = background(self._join())
            case m.Written() | m.Input() | m.Resize():
                self._agent.on_message(message)
            case m.Signal():
                self._on_signal(message)
            case m.DebugLine():
                self._on_debug_line(message, self._client, self._to_hub)
            case m.Attach() | m.Quit():
                self._to_hub(message)
            case _:
                pass

    def _on_signal(self, message: m.Signal) -> None:
        if message.stop:
            self._stop_signal = self._stop_signal or message.number
        if self._uplink:
            self._uplink.is_stopping |= message.stop
            self._uplink.send(message)
        elif message.stop:
            self._end(m.Ended(128 + message.number))

    def _from_agent(self, message: m.AgentToHub) -> None:
        match message:
            case m.FromAttempt(event=m.Output() | m.InputTaken()):
                self._log.tell(message.event)
            case m.Prepared():
                self._to_hub(
                    replace(message, address=self._rendezvous.local_addr or message.address)
                )
            case m.Configured():
                pass
            case _:
                self._to_hub(message)

    def _from_hub(self, message: m.HubToLauncher) -> None:
        match message:
            case m.Prepare():
                self._agent.on_message(self._own_preparation(message))
            case m.Start():
                if not re.fullmatch(r"[\w.:%-]+", message.master_addr, re.ASCII):
                    error = TorchcrewError(f"{message.master_addr!r} is no address for the store")
                    return self._end(m.Refusal(error))
                self._ranks = range(message.first_rank, message.first_rank + message.count)
                self._agent.on_message(message)
            case m.DebugLine():
                if self._rendezvous.key:
                    self._agent.on_message(message)
            case m.Ended() | m.Refusal():
                self._end(message)
            case m.Started():
                self._log.tell(replace(message, spec=replace(self._spec, env={})))
            case m.Notice() | m.Stalled() | m.Failed():
                self._log.tell(message)
            case _ if isinstance(message, m.HarmlessOrder):
                self._agent.on_message(message)
            case _:
                self._pass_to(self._client, message)

    def _own_preparation(self, order: m.Prepare) -> m.Prepare:
        """Of the hub's spec, only the run's name is taken."""
        if re.fullmatch(r"\w[\w-]*", order.spec.run_id, re.ASCII):
            self._spec = replace(self._spec, run_id=order.spec.run_id)
        return replace(order, spec=self._spec)

    def _pass_to(self, client: Link, message: m.Message) -> None:
        if isinstance(message, m.Prompt):
            self._prompts[message.rank] = message
        if not isinstance(message, m.Output | m.Result):
            client.send(message)

    def _on_debug_line(
        self, line: m.DebugLine, client: Link, to_hub: Callable[[m.Message], None]
    ) -> None:
        """Without a key no host takes one from the network, so it reaches only our own ranks."""
        if self._rendezvous.key:
            to_hub(line)
        elif line.rank in self._ranks:
            to_hub(replace(line, line=""))  # So that the hub knows who is to get the answer.
            self._agent.on_message(line)
        elif prompt := self._prompts.get(line.rank):
            client.send(replace(prompt, output=_NO_KEY.format(line.rank), reason=""))

    # stacks, top and the like, from another terminal of this host.

    def _accept_viewer(self) -> Link:
        viewer = Link(m.ClientToHub)
        waiting: list[m.ClientToHub] = []

        def on_message(message: m.ClientToHub) -> None:
            if not waiting:
                background(self._relay(viewer, waiting))
            waiting.append(message)

        viewer.on_message = on_message
        return viewer

    async def _relay(self, viewer: Link, waiting: list[m.ClientToHub]) -> None:
        try:
            if not self._uplink:
                raise HubLost("it has yet to be found")
            hub = await self._dial(m.HubToClient)
        except (OSError, asyncio.TimeoutError, HubLost):
            return viewer.abort(CloseReason("hung_up"))

        def from_viewer(message: m.ClientToHub) -> None:
            if isinstance(message, m.DebugLine):
                self._on_debug_line(message, viewer, hub.send)
            elif isinstance(message, m.GetLogs):
                self._log.send_to(viewer, follow=message.follow and not self._has_outcome)
            elif isinstance(message, m.Shutdown):
                self._on_signal(m.Signal(signal.SIGTERM, stop=True))
            else:
                hub.send(message)

        hub.on_message = lambda message: self._pass_to(viewer, message)
        hub.on_close = lambda reason: viewer.close()
        viewer.keep_alive()
        viewer.on_message, viewer.on_close = from_viewer, lambda reason: hub.close()
        for message in waiting:
            from_viewer(message)
        if viewer.closed:
            hub.close()
