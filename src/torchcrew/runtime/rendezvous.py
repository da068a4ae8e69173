"""The rendezvous: each rank reports to rank 0 through the store, and gets its assignment back.

It takes place before any process group exists. The store is open to the network, so the messages
are JSON and nothing is unpickled.
"""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

import msgspec
import torch.distributed as dist

from torchcrew.cluster.device_choice import VisibleDevices, choose
from torchcrew.errors import PeerLost, UsageError
from torchcrew.runtime.store import polls
from torchcrew.system.network import is_loopback
from torchcrew.text import rank_list

_OPEN = "torchcrew/open"  # Holds the key prefix of the rendezvous in progress, or nothing.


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


class _Failure(msgspec.Struct, tag=True):
    """Rank 0's answer to every rank when the run cannot start."""

    message: str
    timed_out: bool


def rendezvous(
    store: dist.Store, rank: int, report: RankReport, timeout: timedelta
) -> tuple[dist.Store, RankAssignment]:
    """Wait for all ranks. Returns an unused part of the store, and this rank's assignment.

    torchrun's store outlives a restart, with the dead ranks' keys in it, and its agents may count
    restarts differently. So rank 0 draws a new prefix, and withdraws it before it answers: a
    prefix that a rank finds on offer has no old answers under it.
    """
    prefix = _join(store, rank, report, timeout) if rank else _coordinate(store, report, timeout)
    answer = msgspec.json.decode(
        store.get(f"{prefix}/answer/{rank}"), type=RankAssignment | _Failure
    )
    if isinstance(answer, _Failure):
        _leave_together(store, prefix, rank, report.world_size)
        raise (
            PeerLost(answer.message, timed_out=True)
            if answer.timed_out
            else UsageError(answer.message)
        )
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


def _coordinate(store: dist.Store, own: RankReport, timeout: timedelta) -> str:
    """Rank 0's part: collect the reports, and answer each. Returns the key prefix."""
    prefix = f"torchcrew/{os.urandom(8).hex()}"
    ranks = range(own.world_size)
    keys = [f"{prefix}/report/{rank}" for rank in ranks]
    store.set(keys[0], msgspec.json.encode(own).decode())
    store.set(_OPEN, prefix)

    def absent() -> str:
        return _names([rank for rank in ranks if not store.check([keys[rank]])], own.world_size)

    answers: Sequence[RankAssignment | _Failure]
    try:
        waiting = polls(timeout, lambda: f"setup() is still waiting for {absent()}")
        if not any(store.check(keys) for _ in waiting):
            raise PeerLost(_absence(absent(), timeout), timed_out=True)
        texts = store.multi_get(keys)
        answers = assign([msgspec.json.decode(text, type=RankReport) for text in texts])
    except (UsageError, PeerLost) as error:
        answers = [_Failure(str(error), isinstance(error, PeerLost))] * own.world_size
    store.set(_OPEN, "")
    store.multi_set(  # type: ignore[attr-defined]
        [f"{prefix}/answer/{rank}" for rank in ranks],
        [msgspec.json.encode(answer).decode() for answer in answers],
    )
    return prefix


def _join(store: dist.Store, rank: int, report: RankReport, timeout: timedelta) -> str:
    """Any other rank's part: report, and wait for the answer. Returns the key prefix."""
    joined = ""
    for _ in polls(timeout + timedelta(seconds=1)):  # Rank 0 knows better who is missing.
        offered = store.compare_set(_OPEN, "", "").decode()  # A read that does not wait.
        if joined and store.check([f"{joined}/answer/{rank}"]):
            return joined
        if offered and offered != joined:
            store.set(f"{offered}/report/{rank}", msgspec.json.encode(report).decode())
            joined = offered
    raise PeerLost(
        _absence(_names([] if joined else [0], report.world_size), timeout), timed_out=True
    )


def _leave_together(store: dist.Store, prefix: str, rank: int, size: int) -> None:
    """Rank 0 may host the store, so it stays a moment for the others to read the error."""
    store.add(f"{prefix}/left", 1)
    if rank == 0:
        any(store.add(f"{prefix}/left", 0) >= size for _ in polls(timedelta(seconds=2)))


def _names(absent: list[int], size: int) -> str:
    return f"{rank_list(absent)} of {size}" if absent else "some ranks"


def _absence(who: str, timeout: timedelta) -> str:
    return (
        f"{who} did not call setup() within {timeout.total_seconds():g} s: check "
        "that all were started and are alive, and that the world size is right, or raise `timeout`"
    )
