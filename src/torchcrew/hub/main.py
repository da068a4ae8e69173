"""The hub's process: where it listens, how it gets its agents, and how it exits."""

import asyncio
import os
import shutil
import socket
import sys
from contextlib import AsyncExitStack, suppress

import msgspec
from msgspec.structs import replace

from torchcrew import __version__
from torchcrew.agent.template_start import give_up_guess
from torchcrew.cluster.environment import changes_by_setup
from torchcrew.cluster.hosts import Host, is_this_host
from torchcrew.errors import TorchcrewError
from torchcrew.hub.batch_job import make_server
from torchcrew.hub.server import CREATOR, LeanTLS, Server
from torchcrew.protocol import messages as m
from torchcrew.protocol.link import Link
from torchcrew.protocol.spec import HubConfig, JobEnd, Keys
from torchcrew.system.event_loop import on_unexpected
from torchcrew.system.folders import make_folder, socket_path
from torchcrew.system.network import listen
from torchcrew.system.processes import FORWARDED, STOPPING, name_process


def main() -> None:
    """Arguments: the descriptor to read the config from, then its creator's socket, if any."""
    name_process("torchcrew-hub")
    source, *creator = map(int, sys.argv[1:])
    with open(source, "rb", closefd=source != 0) as file:
        if not (text := file.read()):  # The launch that has started it needs none.
            return give_up_guess()
    config = msgspec.json.decode(text, type=HubConfig)
    if config.served and not config.batch and os.fork():
        os._exit(0)  # So that its creator is left no child to wait for.
    try:
        reason = asyncio.run(_serve(config, creator))
    except TorchcrewError as error:
        sys.exit(f"torchcrew: {error}")
    finally:
        give_up_guess()
    if config.served:
        end = msgspec.json.encode(JobEnd(job=config.name, reason=reason))
        print(end.decode(), file=sys.stderr, flush=True)
    os._exit(0)


async def _serve(config: HubConfig, creator: list[int]) -> str:
    """Returns why the job has ended."""
    if config.rendezvous:
        from torchcrew.hub.peer_launcher import PeerLauncher

        await PeerLauncher(config).run(socket.socket(fileno=creator[0]))
        return "its launch has ended"
    config = _in_allocation(config) if config.batch else config
    config = replace(config, hosts=config.hosts or (Host(socket.gethostname()),))
    server, loop = make_server(config, changes_by_setup()), asyncio.get_running_loop()
    on_unexpected(server.crash)
    for number in (*STOPPING, *FORWARDED):
        loop.add_signal_handler(number, server.post, m.Signal(number, stop=number in STOPPING))
    async with AsyncExitStack() as stack:
        stack.push_async_callback(server.flush)
        stack.callback(shutil.rmtree, make_folder(config.name), ignore_errors=True)
        await loop.create_unix_server(lambda: server.accept(remote=False), socket_path(config.name))
        port = await _listen(server, config.keys, findable=config.batch) if config.keys else 0
        for descriptor in creator:
            link = Link(m.ClientToHub)
            server.add_client(link, CREATOR)
            await link.attach(socket.socket(fileno=descriptor))
        if config.starter:
            _launch_agents(stack, config, server, port)
        else:
            await _run_own_agent(stack, config, server)
        return await server.ended


def _in_allocation(config: HubConfig) -> HubConfig:
    from torchcrew.schedulers.allocation import current_allocation
    from torchcrew.schedulers.starters import choose_starter

    allocation = current_allocation(os.environ)
    if allocation is None:
        raise TorchcrewError("the batch job has no node list in its environment")
    hosts = tuple(allocation.hosts)
    is_wrapped = config.wrapping.prefix or config.wrapping.options
    # Slurm tells only steps that a grace time has begun.
    needs_step = allocation.scheduler == "slurm" and shutil.which("srun")
    alone = len(hosts) == 1 and is_this_host(hosts[0].name) and not (is_wrapped or needs_step)
    starter = None if alone else choose_starter(config.starter, allocation, os.environ)
    return replace(config, hosts=hosts, starter=starter, slots_first=False)


async def _listen(server: Server, keys: Keys, *, findable: bool) -> int:
    """Returns the port. A `findable` one is among those that a client can tell from the keys."""
    from torchcrew.protocol.keys import candidate_ports, tls_context

    context, loop = tls_context(keys, server=True), asyncio.get_running_loop()

    def accept() -> LeanTLS:
        return LeanTLS.around(server.accept(remote=True), context)

    for port in [*(candidate_ports(keys) if findable else ()), 0]:
        with suppress(OSError):
            sock = listen(port, loopback=False)
            await loop.create_server(accept, sock=sock, backlog=4096)
            return int(sock.getsockname()[1])
    raise TorchcrewError(f"cannot open a port on {socket.gethostname()} for the agents")


def _launch_agents(stack: AsyncExitStack, config: HubConfig, server: Server, port: int) -> None:
    from torchcrew.hub.agent_launcher import AgentLauncher

    launcher = AgentLauncher(config, server, port)
    stack.push_async_callback(launcher.close)
    launcher.start()


async def _run_own_agent(stack: AsyncExitStack, config: HubConfig, server: Server) -> None:
    """On one host the agent shares this process, and still speaks through a link."""
    from torchcrew.agent.agent import Agent

    ours, theirs = socket.socketpair()
    agent = Agent(await Link(m.HubToAgent).attach(theirs), remote=config.batch, setup={})
    stack.callback(agent.close)
    stack.callback(server.close_agents)
    server.add_own_agent(await Link(m.AgentToHub).attach(ours), m.Join(0, __version__))
