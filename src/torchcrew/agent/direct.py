"""A task of --direct: it sets torchrun's variables, then becomes the user's command."""

import bisect
import itertools
import os
import sys
from contextlib import suppress

from torchcrew.cluster.environment import place_variables
from torchcrew.cluster.launchers import detect, job_hosts
from torchcrew.errors import UsageError
from torchcrew.system.network import LOOPBACK, interface_towards, is_loopback, resolve
from torchcrew.system.processes import become
from torchcrew.system.resources import usable_cpus

_STALE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_USE_AGENT_STORE")


def main() -> None:
    """Arguments: the ranks on each host, as in 4,4,2, and then the command."""
    counts, command = [int(count) for count in sys.argv[1].split(",")], sys.argv[2:]
    env = {name: value for name, value in os.environ.items() if name not in _STALE}
    identity = detect(env)
    *firsts, size = itertools.accumulate(counts, initial=0)
    if identity.world_size != size:
        sys.exit(
            f"torchcrew: {size} tasks were asked for, but this one is in a world of "
            f"{identity.world_size}; check that mpiexec or srun is the site's own"
        )
    node = bisect.bisect_right(firsts, identity.rank) - 1
    local_rank = identity.rank - firsts[node]
    env |= place_variables(
        rank=identity.rank,
        size=size,
        local_rank=local_rank,
        local_size=counts[node],
        node_rank=node,
        nodes=len(counts),
    )
    threads = min(usable_cpus(), _shared_cpus(env) // counts[node])
    env.setdefault("OMP_NUM_THREADS", str(max(1, threads)))
    if interface := _interface(job_hosts(env), node) if counts[1:] else interface_towards(LOOPBACK):
        env.setdefault("GLOO_SOCKET_IFNAME", interface)
    command = [word.replace("${local_rank}", str(local_rank)) for word in command]
    try:
        become(command, env)
    except UsageError as error:
        sys.exit(f"torchcrew: {error}")


def _shared_cpus(env: dict[str, str]) -> int:
    """The CPUs of all this host's tasks. A task's own mask may be its share, a socket, or all."""
    count = usable_cpus()
    if sys.platform == "linux":
        bound = os.sched_getaffinity(0)
        with suppress(OSError):
            os.sched_setaffinity(0, range(os.cpu_count() or 1))  # Linux keeps it within the cgroup.
            count = usable_cpus()
            os.sched_setaffinity(0, bound)
    told = env.get("SLURM_CPUS_ON_NODE", env.get("NCPUS", "") if env.get("PBS_JOBID") else "")
    return min(count, int(told)) if told.isdecimal() else count


def _interface(hosts: list[str], node: int) -> str | None:
    """The one that leads to another host of the run."""
    address = resolve(hosts[0 if node else -1]) if hosts[1:] else None
    return interface_towards(address) if address and not is_loopback(address) else None
