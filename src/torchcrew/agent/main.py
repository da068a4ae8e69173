"""An agent on another host: it finds its hub, and lives as long as their session."""

import asyncio
import os
import shutil
import signal
import socket
import ssl
import sys
import threading
from contextlib import ExitStack, suppress
from functools import partial

import msgspec

from torchcrew import __version__
from torchcrew.agent.agent import Agent
from torchcrew.agent.uplink import CONNECT_SECONDS, Uplink
from torchcrew.cluster.environment import JOIN_TOKEN, changes_by_setup, describes_mpi_task
from torchcrew.errors import TorchcrewError
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import HubLost, traceback_of
from torchcrew.protocol.link import Link
from torchcrew.protocol.relay import copy, relay_stdio
from torchcrew.protocol.spec import JoinToken, SetupChanges
from torchcrew.system.event_loop import on_unexpected
from torchcrew.system.folders import checked_root, make_folder
from torchcrew.system.network import is_loopback, own_addresses
from torchcrew.system.processes import FORWARDED, STOPPING, name_process

_DIAL_SECONDS = 20
_STAGGER = 0.25


def main() -> None:
    """Arguments: `stdio JOB INDEX`, `file PATH INDEX`, or `variable`: how to find the hub."""
    name_process("torchcrew-agent")
    try:
        asyncio.run(_join_and_serve(sys.argv[1:]))
    except TorchcrewError as error:
        sys.exit(f"torchcrew: on {socket.gethostname()}: {error}")
    os._exit(0)


async def _join_and_serve(arguments: list[str]) -> None:
    setup = changes_by_setup()
    with ExitStack() as stack:
        uplink = await (
            _over_stdio(stack, *arguments[1:]) if arguments[0] == "stdio" else _dial(arguments)
        )
        # They count agents. A library in a rank would take them for the rank's own place.
        for name in list(filter(describes_mpi_task, os.environ)):
            del os.environ[name]
        await serve(uplink, setup)


async def serve(uplink: Uplink, setup: SetupChanges) -> None:
    """Be the agent of the hub on `uplink`, until that ends."""
    loop = asyncio.get_running_loop()
    for number in STOPPING:
        loop.add_signal_handler(number, _stop, uplink)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
    agent = Agent(uplink, remote=True, setup=setup)
    for number in FORWARDED:
        loop.add_signal_handler(number, uplink.send, m.Signal(number))
    # The hub ends the run with the traceback, and hangs up.
    on_unexpected(lambda error: uplink.send(m.Crashed(traceback_of(error))))
    try:
        reason = await uplink.ended
    finally:
        agent.close()
    if reason and (reason.kind == "other_version" or not uplink.session.has_heard):
        raise TorchcrewError(
            f"the hub turned away this host's torchcrew {__version__}; "
            "install the same version on all hosts"
        )


def _stop(uplink: Uplink) -> None:
    """The hub stops the whole run, with time to save, if it can be told."""
    uplink.send(m.Signal(signal.SIGTERM, stop=True))
    uplink.is_stopping = True


async def _over_stdio(stack: ExitStack, job: str, index: str) -> Uplink:
    """After an outage, the hub runs the same command again, which then only leads to the first."""
    name = f"{job}-{index}"
    path = os.path.join(checked_root(), name, "agent")
    with socket.socket(socket.AF_UNIX) as first:
        if first.connect_ex(path) == 0:
            relay_stdio(first)
    # Until `serve` handles them, these would end the agent and leave its folder.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    stack.callback(shutil.rmtree, make_folder(name), ignore_errors=True)
    ours, theirs = socket.socketpair()
    stdin, stdout = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def pump(source: int, target: int) -> None:
        copy(source, target)
        with suppress(OSError):
            theirs.shutdown(socket.SHUT_RDWR)

    # Threads, because stdio may be two pipes, one socket, or anything else that ssh likes.
    for ends in ((stdin, theirs.fileno()), (theirs.fileno(), stdout)):
        threading.Thread(target=pump, args=ends, daemon=True).start()
    hub_address, _, address, *_ = [*os.environ.get("SSH_CONNECTION", "").split(), "", "", ""]
    if address and is_loopback(address):  # The login has come through a tunnel.
        address = own_addresses()[0]
    uplink = Uplink(m.Join(int(index), __version__, address, hub_address), m.HubToAgent, None)

    class Relayed(Link):
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            super().connection_made(transport)
            uplink.attach(self)

    await asyncio.get_running_loop().create_unix_server(lambda: Relayed(m.HubToAgent), path)
    await Relayed(m.HubToAgent).attach(ours)
    return uplink


async def _dial(arguments: list[str]) -> Uplink:
    from torchcrew.protocol.keys import tls_context
    from torchcrew.schedulers.starters import task_index

    token = _read_token(arguments)
    if arguments[0] == "file":
        index = int(arguments[-1])
    else:
        index = task_index(token.starter, os.environ, list(token.hosts))
    context = tls_context(token.keys, server=False)

    async def attempt(address: str, delay: float) -> Link:
        await asyncio.sleep(delay)
        link, loop = Link(m.HubToAgent), asyncio.get_running_loop()
        await loop.create_connection(lambda: link, address, token.port, ssl=context)
        return link

    async def redial(address: str) -> Link:
        try:
            return await asyncio.wait_for(attempt(address, 0), 2 * CONNECT_SECONDS)
        except (ConnectionRefusedError, ssl.SSLCertVerificationError):
            raise HubLost("its port is closed") from None

    attempts = [
        asyncio.ensure_future(attempt(address, turn * _STAGGER))
        for turn, address in enumerate(token.addresses)
    ]
    for finished in asyncio.as_completed(attempts, timeout=_DIAL_SECONDS):
        try:
            link = await finished
        except (OSError, asyncio.TimeoutError):
            continue
        for other in attempts:
            other.cancel()
        own, hub = (link.transport.get_extra_info(end)[0] for end in ("sockname", "peername"))
        uplink = Uplink(m.Join(index, __version__, own, hub), m.HubToAgent, partial(redial, hub))
        uplink.attach(link)
        return uplink
    raise TorchcrewError(
        f"cannot reach the hub at {' or '.join(token.addresses)}, port {token.port}. If a "
        "firewall is in between, launch from a compute host, or use --starter ssh"
    )


def _read_token(arguments: list[str]) -> JoinToken:
    try:
        if arguments[0] == "file":
            with open(arguments[1]) as file:
                return msgspec.json.decode(file.read(), type=JoinToken)
        return msgspec.json.decode(os.environ.pop(JOIN_TOKEN), type=JoinToken)
    except (OSError, KeyError, msgspec.DecodeError) as error:
        raise TorchcrewError(
            f"the hub's address did not arrive ({error!r}); try --starter ssh"
        ) from None
