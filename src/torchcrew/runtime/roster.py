"""What each rank tells rank 0 at setup, and the plan that rank 0 makes of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchcrew.cluster.device_choice import Request, VisibleDevices, choose
from torchcrew.errors import UsageError
from torchcrew.system.network import is_loopback


@dataclass(frozen=True)
class Report:
    """One rank's view. None stands for what its launcher does not tell."""

    seat: VisibleDevices
    world_size: int
    local_rank: int | None
    local_world_size: int | None
    node_rank: int | None
    store_address: str | None  # The IP address at which this rank reached the store.
    cpus: int = 0  # Equal between ranks that are bound to the same CPUs.


@dataclass(frozen=True)
class RankAssignment:
    """One rank's part of the plan."""

    local_rank: int
    local_world_size: int
    node_rank: int
    nodes: int
    cpu_sharers: int  # How many ranks, this one included, run on its CPUs.
    device: str
    backend: str
    notice: str | None
    store_address: str | None  # One that works from the other hosts too.


def report_to_json(report: Report) -> dict[str, object]:
    """The report as plain values. The store is open to the network, so nothing is pickled."""
    return {**vars(report), "seat": {**vars(report.seat), "request": vars(report.seat.request)}}


def report_from_json(values: dict[str, Any]) -> Report:
    """The reverse of `report_to_json`."""
    seat = {**values["seat"], "request": Request(**values["seat"]["request"])}
    return Report(**{**values, "seat": VisibleDevices(**seat)})


def plan(reports: Sequence[Report]) -> list[RankAssignment]:
    """Complete each rank's identity from where the ranks really are, and choose the devices."""
    _check_sizes(reports)
    # Containers on different machines may share a name, and the launcher's node rank parts them.
    by_number = all(report.node_rank is not None for report in reports)
    nodes = [(r.seat.host, r.node_rank if by_number else None) for r in reports]
    sizes, seen = Counter(nodes), Counter[tuple[str, int | None]]()
    order = {node: index for index, node in enumerate(sizes)}
    namesakes = len({host for host, _ in sizes}) < len(sizes)
    seats = []
    for report, node in zip(reports, nodes, strict=True):
        local_rank = seen[node] if report.local_rank is None else report.local_rank
        host = f"{node[0]} (node {node[1]})" if namesakes else node[0]
        seats.append(replace(report.seat, host=host, local_rank=local_rank))
        seen[node] += 1
    choice = choose(seats)
    sharers = Counter((report.seat.host, report.cpus) for report in reports)
    public = [r.store_address for r in reports if r.store_address]
    address = next((address for address in public if not is_loopback(address)), None)
    return [
        RankAssignment(
            local_rank=seat.local_rank,
            local_world_size=report.local_world_size or sizes[node],
            node_rank=order[node] if node[1] is None else node[1],
            nodes=len(sizes),
            cpu_sharers=sharers[report.seat.host, report.cpus],
            device=device,
            backend=choice.backend,
            notice=choice.notice,
            store_address=address,
        )
        for report, node, seat, device in zip(reports, nodes, seats, choice.devices, strict=True)
    ]


def _check_sizes(reports: Sequence[Report]) -> None:
    for rank, report in enumerate(reports):
        if report.world_size != len(reports):
            raise UsageError(
                f"rank 0 counts {len(reports)} ranks but rank {rank} on {report.seat.host} counts "
                f"{report.world_size}: set WORLD_SIZE to the number of ranks on every host"
            )
