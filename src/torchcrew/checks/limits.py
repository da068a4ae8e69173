"""Checks of what a host gives its ranks: shared memory, descriptors, CPUs and folders."""

from collections.abc import Iterator, Mapping, Sequence

from torchcrew.checks.check import Verdict, fail, ok, skip, warn
from torchcrew.checks.facts import HostFacts, RankFacts
from torchcrew.text import counted, grouped, numbered, rank_list

_ENOUGH_SHARED_MEMORY = 1 << 30
_ENOUGH_DESCRIPTORS = 4096


def shared_memory(host: HostFacts) -> Iterator[Verdict]:
    free = host.shared_memory
    remedy = "Start the container with --shm-size=8g or --ipc=host, or clear old files in /dev/shm"
    if free is None:
        yield skip("this system has no /dev/shm, and needs none")
    elif not free:
        message = "/dev/shm is full or cannot be written to, and DataLoader workers need it"
        yield fail(message, remedy)
    elif free < _ENOUGH_SHARED_MEMORY:
        message = f"/dev/shm has {free >> 20} MiB free, too little for DataLoader workers and NCCL"
        yield warn(message, remedy)
    else:
        yield ok(f"{free >> 30} GiB free in /dev/shm")


def descriptors(host: HostFacts, world_size: int) -> Iterator[Verdict]:
    soft, hard = host.descriptors
    # Gloo holds a socket to every other rank for each group. 1024, the usual limit, is enough for
    # a small job, though DataLoader workers take a descriptor for each tensor on its way.
    needed = 4 * world_size + 512
    if soft >= needed:
        yield ok(f"each rank may open {soft} files")
        return
    wanted = max(2 * needed, _ENOUGH_DESCRIPTORS)
    if hard >= needed:
        remedy = f"Run ulimit -n {min(hard, wanted)} before the launch; for ssh, in ~/.bashrc"
    else:
        remedy = (
            f"Have the hard limit raised to {wanted}: nofile in /etc/security/limits.conf, or "
            "docker's --ulimit nofile"
        )
    message = f"each rank may open only {soft} files, and {world_size} ranks can need {needed}"
    yield warn(message, remedy)


def cpus(host: HostFacts, ranks: Sequence[RankFacts], env: Mapping[str, str]) -> Iterator[Verdict]:
    own = [rank for rank in ranks if rank.host == host.name]
    count, usable = max(1, len(own)), host.usable_cpus
    groups = grouped(own, lambda rank: tuple(rank.cpus))
    places = [f"{rank_list(r.rank for r in g)} on {numbered('CPU', g[0].cpus)}" for g in groups]
    where = "; ".join(places) or numbered("CPU", host.cpus)
    if usable < len(host.cpus):
        where += f", under a quota of {usable}"
    unbind = "See that no taskset, SLURM_CPU_BIND or mpiexec binding confines the launcher"
    threads = env.get("OMP_NUM_THREADS", "")
    by_pbs = "PBS_JOBID" in env and threads == env.get("NCPUS")  # A launch drops that value.
    if host.granted_cpus and 2 * len(host.cpus) <= host.granted_cpus:
        yield warn(f"{where}, though the job has {host.granted_cpus} CPUs", unbind)
    elif count > usable:
        message = f"{where}: {count} ranks share {counted(usable, 'CPU')}"
        yield warn(message, f"Ask for more CPUs, or start fewer ranks. {unbind}")
    elif threads.isdecimal() and int(threads) * count > usable and not by_pbs:
        message = f"{where}: OMP_NUM_THREADS={threads} makes {int(threads) * count} threads"
        yield warn(message, "Unset OMP_NUM_THREADS, and each rank gets its share")
    else:
        yield ok(where)


def working_directory(host: HostFacts, folder: str, host_count: int) -> Iterator[Verdict]:
    share = "Work in a folder that all hosts share, or use torchcrew serve, which copies the code"
    if not host.folder_exists:
        yield fail(f"{folder} does not exist", share)
    elif host.folder_shared is False:
        message = f"{folder} is another folder by the same name, so code and checkpoints can differ"
        yield warn(message, share)
    elif not host.folder_writable:
        remedy = "Give logs, metrics and checkpoints a shared folder that you can write to"
        yield warn(f"{folder} cannot be written to", remedy)
    elif host.folder_shared:
        yield ok(f"{folder} is shared")
    else:
        unknown = "; whether it is shared is unknown, as no file could be made in it"
        yield ok(f"{folder} can be written to{unknown * (host_count > 1)}")


def temporary_folder(host: HostFacts) -> Iterator[Verdict]:
    if host.temporary_error:
        yield warn(
            f"{host.temporary_folder} cannot hold the sockets of DataLoader workers: "
            f"{host.temporary_error}",
            "Set TMPDIR to a short path that you can write to, such as /tmp",
        )
    else:
        yield ok(f"{host.temporary_folder} can hold sockets")
