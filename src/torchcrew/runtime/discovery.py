"""How rank 0 tells the other ranks its port, when the launcher carries no messages.

All ranks derive the same few ports from a key that is unique to their launch. Rank 0 listens on
the first that is free, and answers each caller with the key's digest and the port of its store.
So a port that something else holds, even another job of ours, misleads nobody.
"""

import hashlib
import selectors
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from torchcrew.errors import UsageError
from torchcrew.system.network import listen, ports_for

_CALL_SECONDS = 1.0


@contextmanager
def announce(key: str, port: int, *, loopback: bool) -> Iterator[None]:
    """Tell `port` to every caller until the block ends."""
    answer = _greeting(key) + b"%05d" % port
    stop, stopped = socket.socketpair()
    with stop, stopped, _first_free(key, loopback) as listener:
        thread = threading.Thread(target=_answer, args=(listener, stopped, answer), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.send(b".")
            thread.join()


def find(key: str, hosts: Sequence[str]) -> tuple[str, int] | None:
    """The first of `hosts` that announces a port for this launch, and that port."""
    greeting = _greeting(key)
    for host in hosts:
        for port in ports_for(key):
            try:
                connection = socket.create_connection((host, port), _CALL_SECONDS)
            except ConnectionRefusedError:
                continue
            except OSError:  # The host is unreachable, so its other ports are too.
                break
            with suppress(OSError), connection, connection.makefile("rb") as stream:
                answer = stream.read(len(greeting) + 5)
                if answer[:-5] == greeting and answer[-5:].isdigit():
                    return host, int(answer[-5:])
    return None


def _greeting(key: str) -> bytes:
    return b"torchcrew 1 " + hashlib.sha256(key.encode()).hexdigest().encode()


def _first_free(key: str, loopback: bool) -> socket.socket:
    for port in ports_for(key):
        with suppress(OSError):
            return listen(port, loopback=loopback)
    raise UsageError(
        f"rank 0 cannot listen on any of the ports {ports_for(key)} of {socket.gethostname()}: "
        "set MASTER_ADDR to this host and MASTER_PORT to a free port, for every rank"
    )


def _answer(listener: socket.socket, stopped: socket.socket, answer: bytes) -> None:
    listener.setblocking(False)
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        selector.register(stopped, selectors.EVENT_READ)
        while all(ready.fileobj is listener for ready, _ in selector.select()):
            with suppress(OSError), listener.accept()[0] as caller:  # One may hang up first.
                caller.sendall(answer)
