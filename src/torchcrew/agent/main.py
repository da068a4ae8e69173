"""An agent on another host: it finds its hub, and lives as long as that connection."""

import asyncio
import os
import signal
import socket
import sys
import threading

import msgspec

from torchcrew import __version__
from torchcrew.agent.agent import Agent
from torchcrew.cluster.environment import JOIN_TOKEN, changes_by_setup, describes_mpi_task
from torchcrew.errors import TorchcrewError
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import traceback_of
from torchcrew.protocol.link import CloseReason, Link
from torchcrew.protocol.relay import copy
from torchcrew.protocol.spec import JoinToken, SetupChanges
from torchcrew.system.event_loop import on_unexpected
from torchcrew.system.processes import FORWARDED, STOPPING, name_process

_DIAL_SECONDS = 20
_STAGGER = 0.25


def main() -> None:
    """Arguments: `stdio INDEX`, `file PATH INDEX`, or `variable`, for where the hub is found."""
    name_process("torchcrew-agent")
    try:
        asyncio.run(_join_and_serve(sys.argv[1:]))
    except TorchcrewError as error:
        sys.exit(f"torchcrew: on {socket.gethostname()}: {error}")
    os._exit(0)


async def _join_and_serve(arguments: list[str]) -> None:
    setup = changes_by_setup()
    link, join = await (_over_stdio(arguments) if arguments[0] == "stdio" else _dial(arguments))
    # They count agents. A library in a rank would take them for the rank's own place.
    for name in list(filter(describes_mpi_task, os.environ)):
        del os.environ[name]
    await serve(link, join, setup)


async def serve(link: Link, join: m.Join, setup: SetupChanges) -> None:
    """Be the agent of the hub on `link`, until that closes or falls silent."""
    agent = Agent(link, remote=True, setup=setup)
    loop = asyncio.get_running_loop()
    closed: asyncio.Future[CloseReason] = loop.create_future()
    link.on_close = closed.set_result
    for number in STOPPING:  # The hub stops the whole run, with time to save.
        loop.add_signal_handler(number, link.send, m.Signal(signal.SIGTERM, stop=True))
    for number in FORWARDED:
        loop.add_signal_handler(number, link.send, m.Signal(number))
    # The hub ends the run with the traceback, and hangs up.
    on_unexpected(lambda error: link.send(m.Crashed(traceback_of(error))))
    link.send(join)
    link.keep_alive()
    try:
        reason = link.close_reason or await closed
    finally:
        agent.close()
    if reason.kind == "other_version" or not link.has_heard:  # A hub pings those that it admits.
        raise TorchcrewError(
            f"the hub turned away this host's torchcrew {__version__}; "
            "install the same version on all hosts"
        )


async def _over_stdio(arguments: list[str]) -> tuple[Link, m.Join]:
    ours, theirs = socket.socketpair()
    stdin, stdout = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def pump(source: int, target: int) -> None:
        copy(source, target)
        theirs.shutdown(socket.SHUT_RDWR)

    # Threads, because stdio may be two pipes, one socket, or anything else that ssh likes.
    for ends in ((stdin, theirs.fileno()), (theirs.fileno(), stdout)):
        threading.Thread(target=pump, args=ends, daemon=True).start()
    hub_address, _, address, *_ = [*os.environ.get("SSH_CONNECTION", "").split(), "", "", ""]
    join = m.Join(int(arguments[-1]), __version__, address, hub_address)
    return await Link(m.HubToAgent).attach(ours), join


async def _dial(arguments: list[str]) -> tuple[Link, m.Join]:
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
        return link, m.Join(index, __version__, own, hub)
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
