"""What a batch job holds on each host, and the sentence for the part that a run leaves idle."""

from collections.abc import Sequence

from msgspec import Struct

from torchcrew.cluster.layout import HostResources, Layout
from torchcrew.text import counted, some


class HostShare(Struct, frozen=True):
    """A job's share of one host. A count is 0 where the scheduler does not tell it."""

    name: str
    gpus: int = 0
    cpus: int = 0
    cpus_withheld: int = 0  # By the step in which the launch was started.
    reachable: bool = True  # Not so in the later components of a heterogeneous job.


def short_name(name: str) -> str:
    """A key under which the scheduler's and the user's spellings of a host meet."""
    return name if name.replace(".", "").isdecimal() else name.partition(".")[0].lower()


def idle_sentence(
    job: Sequence[HostShare], layout: Layout, hosts: Sequence[HostResources], counts: Sequence[int]
) -> str:
    """What `counts` ranks on `hosts` leave unused, and why. It is empty if they use it all."""
    placed = {short_name(h.name): (h, n) for h, n in zip(hosts, counts, strict=True) if n}
    if len(placed.keys() & {short_name(held.name) for held in job}) < sum(map(bool, counts)):
        return ""  # These are not the job's hosts, or not by its names for them.
    causes: dict[str, str] = {}  # The first of each kind.
    idle = {"host": 0, "GPU": 0, "CPU": 0}
    for held in job:
        if short_name(held.name) not in placed:
            idle["host"] += 1
            idle["GPU"] += held.gpus
            causes.setdefault("host", _why_no_rank(held, layout, hosts))
            continue
        host, ranks = placed[short_name(held.name)]
        seen = held.gpus if host.accelerators is None else min(held.gpus, host.accelerators)
        idle["GPU"] += held.gpus - min(seen, ranks)
        idle["CPU"] += held.cpus_withheld
        if ranks < seen:
            causes.setdefault("ranks", _ranks_asked(layout))
        if seen < held.gpus:
            sight = f"torch sees {seen or 'none'} of the {held.gpus} on {held.name}"
            causes.setdefault("sight", f"{sight} (see torchcrew doctor)")
        if held.cpus_withheld:
            causes.setdefault("step", "the srun step around it has only part of its host")
    total = {"host": len(job), "GPU": sum(h.gpus for h in job), "CPU": sum(h.cpus for h in job)}
    parts = [f"{n:,} of the job's {counted(total[noun], noun)}" for noun, n in idle.items() if n]
    why = ", and ".join(dict.fromkeys(causes.values()))
    return f"this run leaves {' and '.join(parts)} idle, because {why}" if parts else ""


def _why_no_rank(held: HostShare, layout: Layout, hosts: Sequence[HostResources]) -> str:
    if not held.reachable:
        return "only the first component of a heterogeneous job is used"
    if layout.hosts == len(hosts):
        return f"it asks for {counted(len(hosts), 'host')} (--nnodes or --standalone)"
    if layout.total and layout.total <= len(hosts):
        return _ranks_asked(layout)
    return f"it is on {some(host.name for host in hosts)} alone"


def _ranks_asked(layout: Layout) -> str:
    if layout.per_host:
        return f"it asks for --nproc-per-node {layout.per_host}"
    if layout.total:
        return f"it asks for {counted(layout.total, 'rank')} (-n)"
    return "its hosts are named with fewer slots"
