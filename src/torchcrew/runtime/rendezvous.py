"""The rendezvous, which brings the ranks together before any process group exists.

Each rank connects to torch's key-value store, reports to rank 0 through it, and gets its
assignment back. Across hosts the store is open to the network, so the messages are JSON and
nothing is unpickled.
"""

import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta

import msgspec
import torch.distributed as dist

from torchcrew.cluster.device_choice import VisibleDevices, choose
from torchcrew.cluster.launchers import Identity
from torchcrew.errors import PeerLost, UsageError
from torchcrew.runtime import discovery
from torchcrew.runtime.discovery import Search
from torchcrew.runtime.store import host_privately, host_store
from torchcrew.system.network import LOOPBACK, bare_address, is_loopback, listen, resolve
from torchcrew.text import rank_list, say_once

_OPEN = "torchcrew/open"  # Holds the key prefix of the rendezvous in progress, or nothing.
_SLOW_SECONDS = 30.0
_THIS_HOST = ("localhost", LOOPBACK, "::1")
_ABSENT_REMEDY = (
    "check that all were started and are alive, that the world size is right, and that across "
    "hosts MASTER_ADDR is not localhost on any rank, or raise `timeout`"
)


class RankReport(msgspec.Struct, frozen=True):
    """What one rank knows of itself. None stands for what its launcher does not tell."""

    visible: VisibleDevices
    world_size: int
    local_rank: int | None
    local_world_size: int | None
    node_rank: int | None
    store_address: str | None  # The IP address at which this rank reached the store.
    cpus: int = 0  # Equal between ranks that are bound to the same CPUs.


class RankAssignment(msgspec.Struct, frozen=True, tag=True):
    """One rank's position among the hosts, and its device and backend."""

    local_rank: int
    local_world_size: int
    node_rank: int
    nodes: int
    cpu_sharers: int  # How many ranks, this one included, run on its CPUs.
    device: str
    backend: str
    notice: str | None
    store_address: str | None  # One that works from the other hosts too.


class _NoAssignment(msgspec.Struct, tag=True):
    """Rank 0's answer to every rank when the run cannot start."""

    message: str
    timed_out: bool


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
    if host := os.environ.get("MASTER_ADDR"):  # torch reads it too, and takes no brackets.
        host = os.environ["MASTER_ADDR"] = bare_address(host)
    port = _given_port()
    with ExitStack() as stack:
        if _last is not None and _last.port == port:
            _last.store.set_timeout(timeout)
        elif host and port:
            _last = _connect_or_serve(host, port, identity, timeout)
        else:
            if host and identity.local_world_size == identity.world_size:
                os.environ["MASTER_ADDR"] = LOOPBACK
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
    several_hosts = identity.local_world_size and not one_host  # The launcher may not tell.
    if by_scheduler and several_hosts and host in _THIS_HOST:
        raise UsageError(
            f"MASTER_ADDR={host} cannot join ranks on several hosts: unset it, or set it to "
            "rank 0's host"
        )
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _connect(host, port, timeout)
    private = one_host or (host in _THIS_HOST and not several_hosts)
    if private:  # Libraries that read the variable must find the store too.
        host = os.environ["MASTER_ADDR"] = LOOPBACK
    if identity.rank == 0:
        return StoreConnection(_serve(port, timeout, private=private), host, port)
    _await_listener(host, port, timeout)
    return _connect(host, port, timeout)


def _serve_and_announce(
    search: Search, port: int, identity: Identity, timeout: timedelta, stack: ExitStack
) -> StoreConnection:
    private = search.hosts == [LOOPBACK] and identity.local_world_size == identity.world_size
    if port:
        store = _serve(port, timeout, private=private)
    else:
        listener = listen(0, loopback=private)
        port = listener.getsockname()[1]
        store = host_store(listener, timeout)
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
    for waited in _polls(
        timeout, lambda: f"still looking for rank 0 on {where}; if it is up, {remedy}"
    ):
        # It is nearly always on one of the first, so a large job does not call all its hosts.
        if found := discovery.find(search.key, search.hosts[: 3 + int(waited)]):
            return found
    remedy = f"check that it is alive and calls setup(), or {remedy}"
    raise _timed_out(timeout, f"rank 0 did not answer on {where}", remedy)


def _serve(port: int, timeout: timedelta, *, private: bool) -> dist.Store:
    if private:
        host_privately(port)
    try:
        return host_store(port, timeout)
    except RuntimeError as error:
        if _is_free(port):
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
    for _ in _polls(timeout, lambda: f"still waiting for rank 0 at {where}"):
        try:
            socket.create_connection((host, port), 2).close()
        except socket.gaierror:  # No error yet: Kubernetes publishes a name once its pod is up.
            say_once(f"MASTER_ADDR={host} does not resolve on {socket.gethostname()}; still trying")
        except OSError:
            continue
        else:
            return
    remedy = "check that it is alive and calls setup(), and that the address is its host's"
    raise _timed_out(timeout, f"rank 0 did not answer at {where}", remedy)


def _connect(host: str, port: int, timeout: timedelta) -> StoreConnection:
    return StoreConnection(dist.TCPStore(host, port, timeout=timeout), host, port)


def rendezvous(
    store: dist.Store, identity: Identity, report: RankReport, timeout: timedelta
) -> tuple[dist.Store, RankAssignment]:
    """Wait for all ranks. Returns an unused part of the store, and this rank's assignment.

    torchrun's store outlives a restart, with the dead ranks' keys in it, and its agents may count
    restarts differently. So rank 0 draws a new prefix, and withdraws it before it answers: a
    prefix that a rank finds published has no old answers under it.
    """
    rank, launch = identity.rank, discovery.launch_mark(os.environ, identity)
    if rank:
        prefix = _join(store, rank, launch, report, timeout)
    else:
        prefix = _coordinate(store, launch, report, timeout)
    answer = msgspec.json.decode(
        store.get(f"{prefix}/answer/{rank}"), type=RankAssignment | _NoAssignment
    )
    if isinstance(answer, _NoAssignment):
        _acknowledge_error(store, prefix, rank, report.world_size)
        if answer.timed_out:
            raise PeerLost(answer.message, timed_out=True)
        raise UsageError(answer.message)
    return dist.PrefixStore(prefix, store), answer


def assign(reports: Sequence[RankReport]) -> list[RankAssignment]:
    """Complete each rank's identity from where the ranks really are, and choose the devices."""
    _check_sizes(reports)
    # Containers on different machines may share a name, and the launcher's node rank parts them.
    by_number = all(report.node_rank is not None for report in reports)
    nodes = [(r.visible.host, r.node_rank if by_number else None) for r in reports]
    sizes, seen = Counter(nodes), Counter[tuple[str, int | None]]()
    order = {node: index for index, node in enumerate(sizes)}
    namesakes = len({host for host, _ in sizes}) < len(sizes)
    all_visible = []
    for report, node in zip(reports, nodes, strict=True):
        local_rank = seen[node] if report.local_rank is None else report.local_rank
        host = f"{node[0]} (node {node[1]})" if namesakes else node[0]
        all_visible.append(replace(report.visible, host=host, local_rank=local_rank))
        seen[node] += 1
    choice = choose(all_visible)
    sharers = Counter((report.visible.host, report.cpus) for report in reports)
    public = [r.store_address for r in reports if r.store_address]
    address = next((address for address in public if not is_loopback(address)), None)
    return [
        RankAssignment(
            local_rank=visible.local_rank,
            local_world_size=report.local_world_size or sizes[node],
            node_rank=order[node] if node[1] is None else node[1],
            nodes=len(sizes),
            cpu_sharers=sharers[report.visible.host, report.cpus],
            device=device,
            backend=choice.backend,
            notice=choice.notice,
            store_address=address,
        )
        for report, node, visible, device in zip(
            reports, nodes, all_visible, choice.devices, strict=True
        )
    ]


def _check_sizes(reports: Sequence[RankReport]) -> None:
    for rank, report in enumerate(reports):
        if report.world_size != len(reports):
            raise UsageError(
                f"rank 0 counts {len(reports)} ranks but rank {rank} on {report.visible.host} "
                f"counts {report.world_size}: set WORLD_SIZE to the number of ranks on every host"
            )


def _coordinate(store: dist.Store, launch: str, own: RankReport, timeout: timedelta) -> str:
    """Rank 0's part: collect the reports, and answer each. Returns the key prefix."""
    prefix = f"torchcrew/{launch}/{os.urandom(8).hex()}"
    ranks = range(own.world_size)
    keys = [f"{prefix}/report/{rank}" for rank in ranks]
    store.set(keys[0], msgspec.json.encode(own).decode())
    store.set(_OPEN, prefix)

    def absent() -> str:
        missing = [rank for rank in ranks if not store.check([keys[rank]])]
        return f"{rank_list(missing)} of {own.world_size}" if missing else "some ranks"

    answers: Sequence[RankAssignment | _NoAssignment]
    try:
        waiting = _polls(timeout, lambda: f"setup() is still waiting for {absent()}")
        if not any(store.check(keys) for _ in waiting):
            raise _timed_out(timeout, f"{absent()} did not call setup()", _ABSENT_REMEDY)
        texts = store.multi_get(keys)
        answers = assign([msgspec.json.decode(text, type=RankReport) for text in texts])
    except (UsageError, PeerLost) as error:
        answers = [_NoAssignment(str(error), isinstance(error, PeerLost))] * own.world_size
    store.set(_OPEN, "")
    store.multi_set(  # type: ignore[attr-defined]
        [f"{prefix}/answer/{rank}" for rank in ranks],
        [msgspec.json.encode(answer).decode() for answer in answers],
    )
    return prefix


def _join(store: dist.Store, rank: int, launch: str, report: RankReport, timeout: timedelta) -> str:
    """Any other rank's part: report, and wait for the answer. Returns the key prefix."""
    joined = ""
    for _ in _polls(timeout + timedelta(seconds=1)):  # Rank 0 knows better who is missing.
        published = store.compare_set(_OPEN, "", "").decode()  # A read that does not wait.
        if joined and store.check([f"{joined}/answer/{rank}"]):
            return joined
        if published and published != joined:
            if launch and published.split("/")[1] not in ("", launch):
                raise UsageError(
                    f"rank {rank} has reached another job's rank 0 at MASTER_PORT="
                    f"{os.environ.get('MASTER_PORT')}: give each job its own port, or unset it"
                )
            store.set(f"{published}/report/{rank}", msgspec.json.encode(report).decode())
            joined = published
    who = "some ranks" if joined else f"rank 0 of {report.world_size}"
    raise _timed_out(timeout, f"{who} did not call setup()", _ABSENT_REMEDY)


def _acknowledge_error(store: dist.Store, prefix: str, rank: int, size: int) -> None:
    """Rank 0 may host the store, so it stays a moment for the others to read the error."""
    store.add(f"{prefix}/left", 1)
    if rank == 0:
        any(store.add(f"{prefix}/left", 0) >= size for _ in _polls(timedelta(seconds=2)))


def _timed_out(timeout: timedelta, what: str, remedy: str) -> PeerLost:
    return PeerLost(f"{what} within {timeout.total_seconds():g} s: {remedy}", timed_out=True)


def _polls(timeout: timedelta, slow: Callable[[], str] | None = None) -> Iterator[float]:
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
