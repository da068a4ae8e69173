"""How the ranks find rank 0 under srun and mpiexec, which name no address or port for it.

The launcher's variables give the hosts to try, and a key that is unique to the launch. All ranks
derive the same few ports from the key. Rank 0 listens on the first that is free, and answers each
caller with the key's digest and the port of its store. So a port that something else holds, even
another job of ours, misleads nobody.
"""

import hashlib
import os
import re
import socket
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait

from torchcrew.cluster.hosts import expand_hostlist
from torchcrew.cluster.launchers import Identity, Launcher, detect, job_hosts
from torchcrew.errors import UsageError
from torchcrew.runtime import pmi
from torchcrew.system.network import LOOPBACK, listen, ports_for

_CONNECT_SECONDS = 1.0


@dataclass(frozen=True)
class Search:
    """The hosts on which rank 0 may be, likeliest first, and what marks this launch."""

    hosts: list[str]
    key: str


def plan_search(env: Mapping[str, str], identity: Identity) -> Search:
    """Where to look for rank 0, or an error that names the variables to set. Collective."""
    launcher = _outer_launcher(env, identity)
    hosts = _known_hosts(env, launcher, identity.local_world_size == identity.world_size)
    key = _key(env, launcher)
    if launcher.name == "MPICH" and not (hosts and key):
        host, key = _ask_hydra(env, identity.rank)
        hosts = hosts or ([LOOPBACK, host] if host else [])
    elif not hosts and "PMIX_NAMESPACE" in env and "OMPI_MCA_orte_hnp_uri" not in env:
        hosts = [LOOPBACK, host] if (host := pmi.first_host_from_pmix(env)) else []
    if not (hosts and key):
        raise UsageError(_advice(env, launcher, identity))
    return Search(list(dict.fromkeys(hosts)), f"{key}/{identity.world_size}/{os.getuid()}")


def launch_mark(env: Mapping[str, str], identity: Identity) -> str:
    """What the tasks of one srun or mpiexec have in common, or "" if that is not known."""
    with suppress(UsageError):
        if identity.launcher and "TORCHELASTIC_RUN_ID" not in env:
            launcher = _outer_launcher(env, identity)
            job = launcher.name == "MPICH" and (env.get("PBS_JOBID") or env.get("SLURM_JOB_ID"))
            key = _key(env, launcher) if launcher.job else job
            return hashlib.sha256(os.fsencode(key)).hexdigest()[:16] if key else ""
    return ""


def _outer_launcher(env: Mapping[str, str], identity: Identity) -> Launcher:
    """The launcher that placed the ranks, even if a wrapper has copied its numbers to RANK."""
    assert identity.launcher is not None
    if identity.launcher.rank == "RANK":
        outer = detect({**env, "RANK": ""})
        same = outer.rank == identity.rank and outer.world_size == identity.world_size
        if outer.launcher and same:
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
        return pmi.hydra_launch_id()
    values = [env.get(name, "") for name in launcher.job.split()]
    return "/".join(values) if values and values[0] else None


def _ask_hydra(env: Mapping[str, str], rank: int) -> tuple[str | None, str | None]:
    """Rank 0's host, and a key that it draws."""
    host = env.get("MPIR_CVAR_CH3_INTERFACE_HOSTNAME") or socket.gethostname()
    own = f"{host}/{os.urandom(8).hex()}"
    mpi = sys.modules.get("mpi4py.MPI")  # Never imported here: that can abort the process.
    if mpi is not None and mpi.Is_initialized():  # Then the channel to Hydra is MPI's.
        told = mpi.COMM_WORLD.bcast(own)
    else:
        told = pmi.broadcast_by_pmi(env, own if rank == 0 else None)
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
                connection = socket.create_connection((host, port), _CONNECT_SECONDS)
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
    while stopped not in wait([listener, stopped]):
        with suppress(OSError), listener.accept()[0] as caller:  # One may hang up first.
            caller.sendall(answer)
