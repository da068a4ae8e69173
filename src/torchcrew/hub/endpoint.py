"""The one fixed port of a run that has a launcher on each host: who listens, and how it is dialled.

The hub speaks first, with a Greeting in the clear. With a key, mutual TLS then begins.
"""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import UnionType

from torchcrew.agent.uplink import CONNECT_SECONDS
from torchcrew.cluster.hosts import is_this_host
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.hub.server import LeanTLS
from torchcrew.hub.state.startup import QUIET_SECONDS
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import HubLost, ProtocolError, VersionMismatch
from torchcrew.protocol.frames import FrameParser, encode
from torchcrew.protocol.link import Link
from torchcrew.protocol.spec import Keys, Rendezvous
from torchcrew.system.network import is_own_address, listen

_GREETING_SECONDS = 10.0
_PAUSE = 0.25
_SAME_KEY = "export the same TORCHCREW_KEY on every host"


class Endpoint:
    """This launcher's view of the endpoint."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        host = rendezvous.host
        self.name = f"[{host}]:{rendezvous.port}" if ":" in host else f"{host}:{rendezvous.port}"
        self._rendezvous = rendezvous
        self._hub = self._address = ""  # Of the first hub that has answered.
        self._keys: Keys | None = None
        self._contexts: dict[bool, ssl.SSLContext] = {}
        if rendezvous.key:
            from torchcrew.protocol.keys import derive_keys

            self._keys = derive_keys(rendezvous.key)

    async def find_hub(self, on_waiting: Callable[[str], None]) -> socket.socket | Link:
        """The socket to listen on if this launcher is to run the hub, or else a link to the hub."""
        loop, timeout = asyncio.get_running_loop(), self._rendezvous.dial_timeout
        timeout = self._rendezvous.join_timeout if timeout is None else timeout
        began, has_said = loop.time(), False
        while True:
            if listener := await self._listener():
                return listener
            try:
                return await self._dial(self._rendezvous.host, m.HubToLauncher)
            except (OSError, asyncio.TimeoutError) as error:
                problem = _problem(error)
            if loop.time() - began >= timeout:
                raise TorchcrewError(
                    f"no launcher has answered at {self.name} in {timeout:g} s: {problem}. Start "
                    "one there. If it does not know that name for its own, give it --node-rank 0 "
                    "or --rdzv-conf is_host=1"
                )
            if loop.time() - began >= QUIET_SECONDS and not has_said:
                has_said = True
                on_waiting(problem)
            await asyncio.sleep(_PAUSE)

    async def serve(
        self, listener: socket.socket, hub: str, accept: Callable[[], Link]
    ) -> asyncio.Server:
        loop, context = asyncio.get_running_loop(), self._context(server=True)
        greeting = encode(m.Greeting(hub, keyed=bool(context)))

        class Greeter(asyncio.Protocol):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                transport.write(greeting)  # type: ignore[attr-defined]
                protocol = LeanTLS.around(accept(), context) if context else accept()
                transport.set_protocol(protocol)
                protocol.connection_made(transport)

        return await loop.create_server(Greeter, sock=listener, backlog=4096)

    async def redial(self, incoming: UnionType = m.HubToLauncher) -> Link:
        """Another link to the hub that `find_hub` has found."""
        try:
            with suppress(asyncio.TimeoutError):
                return await self._dial(self._address, incoming)
        except ConnectionRefusedError:
            raise HubLost(f"{self.name} refuses connections") from None
        except OSError:
            pass
        # Its name may lead to the host that has replaced it, which spares the wait.
        return await self._dial(self._rendezvous.host, incoming)

    async def _listener(self) -> socket.socket | None:
        is_host, port = self._rendezvous.is_host, self._rendezvous.port
        if is_host or (is_host is None and await asyncio.to_thread(self._is_here)):
            try:
                return listen(port, loopback=False)
            except OSError as error:
                if is_host:  # Otherwise another launcher of this host may have come first.
                    raise UsageError(
                        f"cannot listen on port {port} of {socket.gethostname()}: "
                        f"{_problem(error)}. Give every launcher another port, and make only one "
                        "of them node rank 0 or is_host"
                    ) from None
        return None

    def _is_here(self) -> bool:
        return is_this_host(self._rendezvous.host) or is_own_address(self._rendezvous.host)

    async def _dial(self, host: str, incoming: UnionType) -> Link:
        loop, port = asyncio.get_running_loop(), self._rendezvous.port
        sock = await _connect(host, port)
        with ExitStack() as on_error:
            on_error.callback(sock.close)
            greeting = await asyncio.wait_for(self._greeting(sock), _GREETING_SECONDS)
            if self._hub not in ("", greeting.hub):
                raise HubLost(f"another launcher now listens at {self.name}")
            if greeting.keyed != bool(self._keys):
                has = "a key, and this one has none" if greeting.keyed else "no key"
                raise UsageError(f"the launcher at {self.name} has {has}; {_SAME_KEY}")
            address, link = sock.getpeername()[0], Link(incoming)
            context = self._context(server=False)
            try:
                await loop.create_connection(
                    lambda: link, sock=sock, ssl=context, server_hostname="" if context else None
                )
            except ssl.SSLCertVerificationError:
                message = f"the launcher at {self.name} has another key; {_SAME_KEY}"
                raise UsageError(message) from None
            on_error.pop_all()
        self._hub, self._address = greeting.hub, address
        return link

    async def _greeting(self, sock: socket.socket) -> m.Greeting:
        parser, loop = FrameParser(m.Greeting), asyncio.get_running_loop()
        try:
            while data := await loop.sock_recv(sock, 1024):
                for greeting in parser.feed(data):
                    assert isinstance(greeting, m.Greeting)
                    return greeting
        except VersionMismatch:
            raise UsageError(
                f"the launcher at {self.name} is another version of torchcrew; "
                "install the same version on all hosts"
            ) from None
        except ProtocolError:
            pass
        raise OSError("what listens there is no torchcrew")

    def _context(self, *, server: bool) -> ssl.SSLContext | None:
        from torchcrew.protocol.keys import tls_context

        if self._keys and server not in self._contexts:
            self._contexts[server] = tls_context(self._keys, server=server)
        return self._contexts.get(server)


async def _connect(host: str, port: int) -> socket.socket:
    loop, failure = asyncio.get_running_loop(), None
    try:
        found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise OSError("its name does not resolve") from None
    for family, *_, address in sorted(found, key=lambda entry: entry[0] != socket.AF_INET):
        with ExitStack() as on_error:
            try:
                sock = on_error.enter_context(socket.socket(family))
                sock.setblocking(False)
                await asyncio.wait_for(loop.sock_connect(sock, address), CONNECT_SECONDS)
            except (OSError, asyncio.TimeoutError) as error:
                failure = failure or error
                continue
            on_error.pop_all()
            return sock
    raise failure or OSError("its name has no address")


def _problem(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno).lower()
    return str(error) or "it is silent, or is no torchcrew"
