"""The hub's process: where it listens, how it gets its agents, and how it leaves."""

import asyncio
import os
import resource
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from torchcrew import __version__
from torchcrew.agent.rank_env import Changes
from torchcrew.cluster.environment import changes_by_setup
from torchcrew.cluster.hosts import Host, is_this_host
from torchcrew.errors import TorchcrewError
from torchcrew.hub.hub import Hub
from torchcrew.hub.membership import Membership, Node
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import HostStartError
from torchcrew.protocol.link import Link
from torchcrew.protocol.spec import HubConfig, Keys
from torchcrew.system.folders import make_folder, remove_folder, socket_path
from torchcrew.system.network import listen
from torchcrew.system.processes import FORWARDED, STOPPING, name_process

if TYPE_CHECKING:
    from torchcrew.agent.agent import Agent
    from torchcrew.hub.agent_launcher import AgentLauncher

_OUTPUT_IN_FLIGHT = 1 << 20
_LEAST_WINDOW = 1 << 14
_TLS_BUFFER = 1 << 15


def main() -> None:
    """Arguments: the descriptor to read the config from, then the owner's socket if it has one."""
    name_process("torchcrew-hub")
    source, *owner = map(int, sys.argv[1:])
    with open(source, "rb", closefd=source != 0) as file:
        config = msgspec.json.decode(file.read(), type=HubConfig)
    if config.served and not config.batch and os.fork():
        os._exit(0)  # So that its creator is left no child to wait for.
    try:
        reason = asyncio.run(_serve(config, owner))
    except TorchcrewError as error:
        sys.exit(f"torchcrew: {error}")
    if config.served:
        print(f"torchcrew: the job ended because {reason}", file=sys.stderr, flush=True)
    os._exit(0)


async def _serve(config: HubConfig, owner: list[int]) -> str:
    setup = changes_by_setup()
    config = _in_allocation(config) if config.batch else config
    hub = Hub(config, Membership(config.hosts or [Host(socket.gethostname())]))
    loop = asyncio.get_running_loop()
    for number in (*STOPPING, *FORWARDED):
        loop.add_signal_handler(number, hub.on_signal, number, number in STOPPING)
    folder = make_folder(config.name)
    agent = muster = None
    try:
        await loop.create_unix_server(lambda: _visitor(hub), socket_path(config.name))
        port = await _listen(hub, config.keys) if config.keys else 0
        if config.starter:
            muster = _muster(hub, port)
        else:
            agent = await _own_agent(hub)
        for descriptor in owner:
            link = Link(m.ClientToHub)
            hub.welcome(link, owner=not config.served)
            await link.attach(socket.socket(fileno=descriptor))
        assembling = asyncio.ensure_future(_assemble(hub, muster, setup))
        reason = await hub.live()
        assembling.cancel()
        await asyncio.wait([assembling])
        return reason
    finally:
        hub.crew.dismiss()
        if agent:
            agent.close()
        if muster:
            await muster.disband()
        remove_folder(folder)
        await _flush(hub)


def _in_allocation(config: HubConfig) -> HubConfig:
    from torchcrew.schedulers.allocation import current_allocation
    from torchcrew.schedulers.starters import choose_starter

    allocation = current_allocation(os.environ)
    if allocation is None:
        raise TorchcrewError("the batch job has no node list in its environment")
    hosts = tuple(allocation.hosts)
    alone = len(hosts) == 1 and is_this_host(hosts[0].name)
    starter = None if alone else choose_starter(config.starter, allocation, os.environ)
    return replace(config, hosts=hosts, starter=starter, slots_first=False)


def _visitor(hub: Hub, *, remote: bool = False) -> Link:
    """A new connection, which its first message shows to be an agent's or a client's."""
    link = Link(m.Join | m.ClientToHub)

    def on_first(message: m.Message) -> None:
        if isinstance(message, m.Join):
            hub.crew.admit(link, message)
        else:
            hub.welcome(link, remote=remote)
            link.on_message(message)

    link.on_message = on_first
    return link


async def _listen(hub: Hub, keys: Keys) -> int:
    from asyncio.sslproto import SSLProtocol

    from torchcrew.protocol.keys import candidate_ports, tls_context

    # Since Python 3.11 each connection holds a buffer of this size, by default 256 KB.
    SSLProtocol.max_size = _TLS_BUFFER
    context = tls_context(keys, server=True)
    for port in [*(candidate_ports(keys) if hub.config.batch else ()), 0]:
        with suppress(OSError):
            sock = listen(port, loopback=False)
            await asyncio.get_running_loop().create_server(
                lambda: _visitor(hub, remote=True), sock=sock, ssl=context, backlog=4096
            )
            return int(sock.getsockname()[1])
    raise TorchcrewError(f"cannot open a port on {socket.gethostname()} for the agents")


def _muster(hub: Hub, port: int) -> "AgentLauncher":
    from torchcrew.hub.agent_launcher import AgentLauncher

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 4 * len(hub.config.hosts) + 256
    with suppress(ValueError, OSError):
        if 0 <= soft < needed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard % 2**63), hard))
    return AgentLauncher(hub.config, hub.crew, port)


async def _own_agent(hub: Hub) -> "Agent":
    """On one host the agent shares this process, and still speaks through a channel."""
    from torchcrew.agent.agent import Agent

    ours, theirs = socket.socketpair()
    agent = Agent(await Link(m.HubToAgent).attach(theirs), remote=hub.config.batch, setup={})
    hub.crew.admit(await Link(m.AgentToHub).attach(ours), m.Join(0, __version__), remote=False)
    return agent


async def _assemble(hub: Hub, muster: "AgentLauncher | None", setup: Changes) -> None:
    config, members = hub.config, hub.crew.members
    window = max(_LEAST_WINDOW, _OUTPUT_IN_FLIGHT // len(members))
    indices = {member: index for index, member in enumerate(members)}

    def adoption(member: Node) -> m.Configure:
        name = f"{config.name}-{indices[member]}" if muster else config.name
        return m.Configure(member.name, name, window, config.project, dict(setup))

    try:
        if muster:
            await muster.gather(hub.say)
        for member, answer in zip(members, await hub.crew.demand(members, adoption), strict=True):
            member.mirrored = isinstance(answer, m.Configured) and answer.mirrored
        hub.assembled.set_result(None)
    except (TorchcrewError, OSError) as error:
        hub.assembled.set_exception(
            error if isinstance(error, HostStartError) else TorchcrewError(str(error))
        )
        if config.served:  # Its creator has a moment to come and learn why.
            asyncio.get_running_loop().call_later(10, hub.end, f"it could not start: {error}")


async def _flush(hub: Hub) -> None:
    for _ in range(200):
        if not any(link.backlog for link in hub.links):
            return
        await asyncio.sleep(0.01)
