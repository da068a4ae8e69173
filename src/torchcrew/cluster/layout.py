"""How many ranks go on each host."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from torchcrew.cluster.hosts import MOST_PER_HOST
from torchcrew.errors import UsageError

# In a run's arguments and variables, each host replaces this with its number.
REPLICA_ID = "${torchcrew_replica_id}"


class Layout(Struct, frozen=True):
    """The numbers of hosts and ranks asked for. What is None follows from the hosts."""

    hosts: int | None = None
    per_host: int | Literal["auto", "cpu", "gpu", "xpu"] | None = None
    total: int | None = None


class HostResources(Struct, frozen=True):
    """What a host has for ranks: the slots asked of it, its accelerators and its CPUs."""

    name: str
    slots: int | None = None
    accelerator: str = ""
    accelerators: int | None = 0  # None if they were not counted.
    cpus: int = 1


def rank_counts(
    layout: Layout, hosts: Sequence[HostResources], *, slots_first: bool = True
) -> list[int]:
    """The ranks on each host, in order. With fewer ranks than hosts, the last hosts get none."""
    if layout.per_host is not None:
        counts = [_named_count(layout.per_host, host) for host in hosts]
        if layout.total not in (None, sum(counts)):
            raise UsageError(
                f"-n {layout.total} contradicts --nproc-per-node {layout.per_host} on "
                f"{len(hosts)} host(s), which makes {sum(counts)} ranks; give only one of them"
            )
        return counts
    capacity = [_capacity(host, slots_first) for host in hosts]
    if layout.total is None:
        return capacity
    if layout.total > MOST_PER_HOST * len(hosts):
        raise UsageError(
            f"-n {layout.total} is over the limit of {MOST_PER_HOST:,} ranks on each host; "
            "lower it, or add hosts"
        )
    if slots_first and all(host.slots for host in hosts) and layout.total > sum(capacity):
        raise UsageError(
            f"-n {layout.total} is more than the {sum(capacity)} slots of the hosts; "
            "lower it, or raise the slot counts"
        )
    return _round_robin(
        layout.total, capacity if layout.total <= sum(capacity) else [layout.total] * len(capacity)
    )


def _capacity(host: HostResources, slots_first: bool) -> int:
    # Jobs written for torchrun ask for one task and eight GPUs on each node, and want eight ranks.
    if slots_first:
        return host.slots or host.accelerators or 1
    return host.accelerators or host.slots or 1


def _named_count(per_host: int | str, host: HostResources) -> int:
    if isinstance(per_host, int):
        return per_host
    if per_host == "cpu":
        return host.cpus
    if per_host == "auto":
        return host.accelerators or host.cpus
    if host.accelerator != {"gpu": "cuda"}.get(per_host, per_host):
        raise UsageError(
            f"--nproc-per-node {per_host}: torch sees no such device on {host.name}; "
            "give a number to run on CPU, or see torchcrew doctor"
        )
    return host.accelerators or 0


def _round_robin(total: int, capacity: Sequence[int]) -> list[int]:
    counts, free = [0] * len(capacity), list(range(len(capacity)))
    while total:
        free = [index for index in free if counts[index] < capacity[index]][:total]
        for index in free:
            counts[index] += 1
        total -= len(free)
    return counts
