"""How each rank connects to torch's key-value store, under each launcher."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from torchcrew.cluster.launchers import Identity
from torchcrew.errors import PeerLost, UsageError
from torchcrew.runtime import discovery
from torchcrew.runtime.discovery import Search
from torchcrew.system.network import LOOPBACK, listen, resolve
from torchcrew.text import say

_SLOW_SECONDS = 30.0

_said: set[str] = set()


@dataclass(frozen=True)
class StoreConnection:
    """A connection to the store, and where it is."""

    store: dist.Store
    host: str
    port: int


# Kept to the end. Other libraries look for a store at MASTER_PORT, and a later setup() must not
# race with rank 0 closing this one.
_last: StoreConnection | None = None


@contextmanager
def connect_store(identity: Identity, timeout: timedelta) -> Iterator[StoreConnection]:
    """Connect to the launcher's store, or to one that rank 0 starts.

    Rank 0 can be found only until the block ends, so wait for all ranks inside it.
    """
    global _last
    host, port = os.environ.get("MASTER_ADDR"), _given_port()
    with ExitStack() as stack:
        if _last is not None and _last.port == port:
            _last.store.set_timeout(timeout)
        elif host and port:
            _last = _connect_or_serve(host, port, identity, timeout)
        else:
            search = discovery.plan_search(os.environ, identity)
            if identity.rank == 0:
                _last = _serve_and_announce(search, port, identity, timeout, stack)
            else:
                _last = _connect(*_find(search, timeout), timeout)
        yield _last


def _given_port() -> int:
    text = os.environ.get("MASTER_PORT") or "0"
    if not (text.strip().isdecimal() and int(text) < 2**16):
        raise UsageError(f'MASTER_PORT="{text}" is not a port: use a number from 1024 to 65535')
    return int(text)


def _connect_or_serve(
    host: str, port: int, identity: Identity, timeout: timedelta
) -> StoreConnection:
    one_host = identity.local_world_size == identity.world_size
    if one_host and resolve(host) is None:  # torchrun passes on a name that may not resolve.
        host = LOOPBACK
    by_scheduler = identity.launcher is not None and identity.launcher.rank != "RANK"
    if (
        by_scheduler
        and identity.local_world_size
        and not one_host
        and host in ("localhost", LOOPBACK)
    ):
        raise UsageError(
            f"MASTER_ADDR={host} cannot join ranks on several hosts: unset it, or set it to "
            "rank 0's host"
        )
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _connect(host, port, timeout)
    if identity.rank == 0:
        return StoreConnection(_serve(port, timeout), host, port)
    _await_listener(host, port, timeout)
    return _connect(host, port, timeout)


def _serve_and_announce(
    search: Search, port: int, identity: Identity, timeout: timedelta, stack: ExitStack
) -> StoreConnection:
    one_host = identity.local_world_size == identity.world_size
    private = one_host and search.hosts == [LOOPBACK]
    listener = None if port else listen(0, loopback=private)
    port = listener.getsockname()[1] if listener else port
    store = _serve(port, timeout, listener.detach() if listener else None)
    stack.enter_context(discovery.announce(search.key, port, loopback=private))
    return StoreConnection(store, LOOPBACK, port)


def _find(search: Search, timeout: timedelta) -> tuple[str, int]:
    if found := discovery.find(search.key, search.hosts[:1]):
        return found
    named = [host for host in search.hosts if host != LOOPBACK] or [LOOPBACK]
    where = ", ".join(named[:3]) + (", ..." if len(named) > 3 else "")
    remedy = "set MASTER_ADDR to rank 0's address and MASTER_PORT to an open port there"
    if not any(resolve(host) for host in named[:3]):
        raise UsageError(f"{socket.gethostname()} cannot resolve {where}: {remedy}")
    for waited in polls(
        timeout, lambda: f"still looking for rank 0 on {where}; if it is up, {remedy}"
    ):
        # It is nearly always on one of the first, so a large job does not call all its hosts.
        if found := discovery.find(search.key, search.hosts[: 3 + int(waited)]):
            return found
    raise PeerLost(
        f"rank 0 did not answer on {where} within {timeout.total_seconds():g} s: check that it is "
        f"alive and calls setup(), or {remedy}",
        timed_out=True,
    )


def _serve(port: int, timeout: timedelta, listener: int | None = None) -> dist.Store:
    try:
        return dist.TCPStore(
            LOOPBACK,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener,
            # Before torch 2.8, the libuv store refuses a socket that is already bound.
            use_libuv=listener is None or torch.__version__ >= "2.8",
        )
    except RuntimeError as error:
        if listener is not None or _is_free(port):
            raise
        raise UsageError(
            f"rank 0 cannot listen on port {port} of {socket.gethostname()}, which another job "
            "may hold: set MASTER_PORT to a free port"
        ) from error


def _is_free(port: int) -> bool:
    try:
        listen(port, loopback=False).close()
    except OSError:
        return False
    return True


def _await_listener(host: str, port: int, timeout: timedelta) -> None:
    """torch's own client would back off for most of a second if it came before rank 0."""
    where = f"MASTER_ADDR={host}, MASTER_PORT={port}"
    for _ in polls(timeout, lambda: f"still waiting for rank 0 at {where}"):
        try:
            socket.create_connection((host, port), 2).close()
        except socket.gaierror:  # No error yet: Kubernetes publishes a name once its pod is up.
            say_once(f"MASTER_ADDR={host} does not resolve on {socket.gethostname()}; still trying")
        except OSError:
            continue
        else:
            return
    raise PeerLost(
        f"rank 0 did not answer at {where} within {timeout.total_seconds():g} s: check that it "
        "is alive and calls setup(), and that the address is its host's",
        timed_out=True,
    )


def _connect(host: str, port: int, timeout: timedelta) -> StoreConnection:
    return StoreConnection(dist.TCPStore(host, port, timeout=timeout), host, port)


def polls(timeout: timedelta, slow: Callable[[], str] | None = None) -> Iterator[float]:
    """The seconds waited, until the time is up: often at first, and seldom in a long wait.

    A long wait is explained once, with the text that `slow` returns.
    """
    start = time.monotonic()
    while (waited := time.monotonic() - start) < timeout.total_seconds():
        yield waited
        if slow and waited > _SLOW_SECONDS:
            say_once(slow())
            slow = None
        time.sleep(min(0.001 + waited / 20, 0.2))
    yield waited


def say_once(notice: str) -> None:
    if notice not in _said:
        _said.add(notice)
        say(notice)
