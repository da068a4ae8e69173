"""Where to look for rank 0 under srun and mpiexec, which name no address for it."""

import os
import re
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from torchcrew.cluster.hosts import expand_hostlist
from torchcrew.cluster.launchers import Identity, Launcher, detect, job_hosts
from torchcrew.errors import UsageError
from torchcrew.system.network import LOOPBACK


@dataclass(frozen=True)
class Search:
    """The hosts on which rank 0 may be, likeliest first, and what marks this launch."""

    hosts: list[str]
    key: str


def plan_search(env: Mapping[str, str], identity: Identity) -> Search:
    """Call it on every rank. Raises UsageError, naming the variables to set, if there is no way."""
    launcher = _placer(env, identity)
    hosts = _known_hosts(env, launcher, identity.local_world_size == identity.world_size)
    key = _key(env, launcher)
    if launcher.name == "MPICH" and not (hosts and key):
        host, key = _ask_hydra(env, identity.rank)
        hosts = hosts or ([LOOPBACK, host] if host else [])
    elif not hosts and "PMIX_NAMESPACE" in env and "OMPI_MCA_orte_hnp_uri" not in env:
        from torchcrew.runtime.pmi import first_host_from_pmix

        hosts = [LOOPBACK, host] if (host := first_host_from_pmix(env)) else []
    if not (hosts and key):
        raise UsageError(_advice(env, launcher, identity))
    return Search(list(dict.fromkeys(hosts)), f"{key}/{identity.world_size}/{os.getuid()}")


def _placer(env: Mapping[str, str], identity: Identity) -> Launcher:
    """The launcher that placed the ranks, even if a wrapper has copied its numbers to RANK."""
    assert identity.launcher is not None
    if identity.launcher.rank == "RANK":
        outer = detect({**env, "RANK": ""})
        if outer.launcher and (outer.rank, outer.world_size) == (
            identity.rank,
            identity.world_size,
        ):
            return outer.launcher
    return identity.launcher


def _known_hosts(env: Mapping[str, str], launcher: Launcher, one_host: bool) -> list[str]:
    if env.get("MASTER_ADDR"):
        return [env["MASTER_ADDR"]]
    if one_host:
        return [LOOPBACK]
    if env.get("TORCHCREW_HOSTS") or launcher.name == "PALS":
        hosts = job_hosts(env)
    elif launcher.name == "srun":
        hosts = expand_hostlist(env.get("SLURM_STEP_NODELIST", ""))
    elif "OMPI_MCA_orte_hnp_uri" in env:
        hosts = _orte_hosts(env)
    elif launcher.name == "MPICH":
        # Not PBS's file, which some hosts lack: either all ranks must ask Hydra, or none.
        hosts = expand_hostlist(env.get("SLURM_JOB_NODELIST", ""))
    else:
        hosts = []
    # Its neighbours find rank 0 on loopback, whatever the host's own name resolves to.
    return [LOOPBACK, *hosts] if hosts else []


def _orte_hosts(env: Mapping[str, str]) -> list[str]:
    """The hosts of Open MPI 4, from a list such as `login,node[2:1-3,7]@0(5)`."""

    def padded(match: re.Match[str]) -> str:
        return "[" + re.sub(r"\d+", lambda number: number[0].zfill(int(match[1])), match[2]) + "]"

    if regex := env.get("OMPI_MCA_orte_node_regex", "").partition("@")[0]:
        return expand_hostlist(re.sub(r"\[(\d+):([\d,-]+)\]", padded, regex))
    allocation = expand_hostlist(env.get("SLURM_JOB_NODELIST", "")) or job_hosts(env)
    # Ranks on mpirun's own host get no list, and the first of them is rank 0.
    beside_mpirun = env.get("OMPI_MCA_orte_local_daemon_uri") == env["OMPI_MCA_orte_hnp_uri"]
    return allocation or ([LOOPBACK] if beside_mpirun else [])


def _key(env: Mapping[str, str], launcher: Launcher) -> str | None:
    if launcher.name == "MPICH":
        from torchcrew.runtime.pmi import hydra_launch_id

        return hydra_launch_id()
    values = [env.get(name, "") for name in launcher.job.split()]
    return "/".join(values) if values and values[0] else None


def _ask_hydra(env: Mapping[str, str], rank: int) -> tuple[str | None, str | None]:
    """Rank 0's host, and a key that it draws."""
    from torchcrew.runtime.pmi import broadcast_by_pmi

    host = env.get("MPIR_CVAR_CH3_INTERFACE_HOSTNAME") or socket.gethostname()
    own = f"{host}/{os.urandom(8).hex()}"
    mpi = sys.modules.get("mpi4py.MPI")  # Never imported here: that can abort the process.
    if mpi is not None and mpi.Is_initialized():  # Then the channel to Hydra is MPI's.
        told = mpi.COMM_WORLD.bcast(own)
    else:
        told = broadcast_by_pmi(env, own if rank == 0 else None)
    return (told.partition("/")[0], told) if told else (None, None)


def _advice(env: Mapping[str, str], launcher: Launcher, identity: Identity) -> str:
    needs = {"MASTER_ADDR": "rank 0's host", "MASTER_PORT": "a free port there"}
    missing = " and ".join(f"{name} to {what}" for name, what in needs.items() if not env.get(name))
    if launcher.rank == "RANK":
        return (
            f"RANK={identity.rank} and WORLD_SIZE={identity.world_size} are set, but not where "
            f"the ranks meet: set {missing}, or unset them if they are left over from another run"
        )
    passing = " (mpirun -x NAME=VALUE)" if launcher.name == "Open MPI" else ""
    return (
        f"{launcher.name} does not tell rank {identity.rank} on {socket.gethostname()} where "
        f"rank 0 is: set {missing} for every rank{passing}, or use torchcrew launch"
    )
