"""Which launcher started this process, and as which rank, told from its environment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from torchcrew.cluster.hosts import expand_counts, parse_hosts, read_hostfile
from torchcrew.errors import UsageError


@dataclass(frozen=True)
class Launcher:
    """The variables that one launcher sets. Each field lists names, and the first one set wins."""

    name: str
    needs: str  # All of these are set in its tasks.
    rank: str
    size: str
    local_rank: str = ""
    local_size: str = ""
    node_rank: str = ""
    job: str = ""  # Together, these tell one launch from another. The first is required.


# The innermost launcher comes first. A task inherits the variables of the outer ones too, so all
# of its fields are read from one row.
LAUNCHERS = (
    Launcher(
        "torchrun",
        needs="RANK WORLD_SIZE LOCAL_RANK",
        rank="RANK",
        size="WORLD_SIZE",
        local_rank="LOCAL_RANK",
        local_size="LOCAL_WORLD_SIZE",
        node_rank="GROUP_RANK NODE_RANK",
    ),
    Launcher(
        "Open MPI",
        needs="OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE",
        rank="OMPI_COMM_WORLD_RANK",
        size="OMPI_COMM_WORLD_SIZE",
        local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
        local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
        job="PMIX_NAMESPACE OMPI_MCA_ess_base_jobid OMPI_MCA_orte_precondition_transports",
    ),
    Launcher(
        "MPICH",
        needs="MPI_LOCALRANKID PMI_RANK PMI_SIZE",  # srun and Flux set the PMI names too.
        rank="PMI_RANK",
        size="PMI_SIZE",
        local_rank="MPI_LOCALRANKID",
        local_size="MPI_LOCALNRANKS",
    ),
    Launcher(
        "PALS",
        needs="PALS_RANKID",
        rank="PALS_RANKID",
        size="PMI_SIZE TORCHCREW_WORLD_SIZE WORLD_SIZE",
        local_rank="PALS_LOCAL_RANKID PMI_LOCAL_RANK",
        local_size="PALS_LOCAL_SIZE PMI_LOCAL_SIZE",
        node_rank="PALS_NODEID",
        job="PALS_APID",
    ),
    Launcher(
        "PALS",
        needs="PMI_RANK PMI_LOCAL_RANK",
        rank="PMI_RANK",
        size="PMI_SIZE TORCHCREW_WORLD_SIZE WORLD_SIZE",
        local_rank="PMI_LOCAL_RANK",
        local_size="PMI_LOCAL_SIZE",
        job="PALS_APID",
    ),
    Launcher(
        "jsrun",
        needs="JSM_NAMESPACE_RANK JSM_NAMESPACE_SIZE",
        rank="JSM_NAMESPACE_RANK",
        size="JSM_NAMESPACE_SIZE",
        local_rank="JSM_NAMESPACE_LOCAL_RANK",
        local_size="JSM_NAMESPACE_LOCAL_SIZE",
        job="PMIX_NAMESPACE LSB_JOBID",
    ),
    Launcher(
        "Flux",
        needs="FLUX_TASK_RANK FLUX_JOB_SIZE",
        rank="FLUX_TASK_RANK",
        size="FLUX_JOB_SIZE",
        local_rank="FLUX_TASK_LOCAL_ID",
        job="FLUX_JOB_ID",
    ),
    Launcher(
        "srun",
        # Not SLURM_NTASKS: a batch script has it, and SLURM_PROCID, yet is one process.
        needs="SLURM_PROCID SLURM_STEP_NUM_TASKS",
        rank="SLURM_PROCID",
        size="SLURM_STEP_NUM_TASKS",
        local_rank="SLURM_LOCALID",
        node_rank="SLURM_NODEID",
        job="SLURM_JOB_ID SLURM_STEP_ID SLURM_CLUSTER_NAME",
    ),
    # Set by hand or by a Kubernetes operator, often outside a real launcher, so it comes last.
    Launcher("env", needs="RANK WORLD_SIZE", rank="RANK", size="WORLD_SIZE"),
)

# Every variable by which a launcher marks a process as a rank. Without them, it is none.
RANK_VARIABLES = frozenset(
    name
    for row in LAUNCHERS
    for name in f"{row.rank} {row.size} {row.local_rank} {row.local_size} {row.node_rank}".split()
) | {
    "GROUP_WORLD_SIZE",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
    "OMPI_COMM_WORLD_NODE_RANK",
    "PMIX_RANK",
}


@dataclass(frozen=True)
class Identity:
    """A process's place in its launch. None stands for what the launcher does not tell."""

    launcher: Launcher | None = None
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = 0
    local_world_size: int | None = 1
    node_rank: int | None = 0


def find_launcher(env: Mapping[str, str]) -> Launcher | None:
    """The innermost launcher whose variables are set."""
    for launcher in LAUNCHERS:
        if all(env.get(name) for name in launcher.needs.split()):
            if launcher.name == "srun" and env[launcher.size] == "1":
                continue  # A shell, or a lone task.
            step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
            if launcher.name == "PALS" and env.get("PALS_APID") == step:
                continue  # Slurm's plugin for Cray systems sets PALS's variables too.
            return launcher
    return None


def launched(env: Mapping[str, str]) -> bool:
    """Whether a launcher started this process as a rank.

    A lone task of srun or MPI is not one: it may be a shell, or mean to start ranks itself.
    """
    launcher = find_launcher(env)
    return launcher is not None and (launcher.rank == "RANK" or _number(env, launcher.size) != 1)


def detect(env: Mapping[str, str]) -> Identity:
    """Read a process's identity. Only where PALS gives no size does it read a file, too."""
    launcher = find_launcher(env)
    if launcher is None:
        return Identity()
    rank = _number(env, launcher.rank) or 0
    size = _number(env, launcher.size)
    local_rank = _number(env, launcher.local_rank)
    local_size = _number(env, launcher.local_size)
    node_rank = _number(env, launcher.node_rank)
    if launcher.name == "srun":
        local_size = _tasks_on_node(env, node_rank)
    size_variable = "TORCHCREW_WORLD_SIZE" if launcher.name == "PALS" else launcher.size
    if size is None:
        size = (local_size or 0) * len(job_hosts(env))
        if not size:
            raise UsageError(
                f"{launcher.name} does not tell how many ranks it started",
                f"set {size_variable} to the number given to mpiexec -n",
            )
    if rank >= size:
        raise UsageError(
            f"{launcher.rank}={rank} does not fit a world size of {size}",
            f"set {size_variable} to the number of ranks, or unset both if they are "
            "left over from another run",
        )
    if size in (1, local_size):
        return Identity(launcher, rank, size, rank if local_rank is None else local_rank, size, 0)
    return Identity(launcher, rank, size, local_rank, local_size, 0 if rank == 0 else node_rank)


def size_is_guessed(env: Mapping[str, str]) -> bool:
    """Whether the world size assumes that the launch fills every host of the job alike."""
    launcher = find_launcher(env)
    return launcher is not None and _number(env, launcher.size) is None


def job_hosts(env: Mapping[str, str]) -> list[str]:
    """The hosts that `launch --direct` names, or else those of the PBS job, each once."""
    if listed := env.get("TORCHCREW_HOSTS"):
        return [host.name for host in parse_hosts(",".join(listed.split()), "TORCHCREW_HOSTS")]
    path = env.get("PBS_NODEFILE", "")
    # PBS need not write the file on any host but the first.
    return [host.name for host in read_hostfile(path)] if os.access(path, os.R_OK) else []


def idle_tasks(env: Mapping[str, str]) -> int:
    """How many tasks a Slurm job has, if this is its batch script running alone, else 0."""
    tasks = env.get("SLURM_NTASKS", "")
    alone = "SLURM_PROCID" in env and "SLURM_STEP_NUM_TASKS" not in env and not find_launcher(env)
    return int(tasks) if alone and tasks.isdecimal() and int(tasks) > 1 else 0


def _number(env: Mapping[str, str], names: str) -> int | None:
    for name in names.split():
        if value := env.get(name):
            if not value.strip().isdecimal():
                raise UsageError(
                    f'{name}="{value}" must be a whole number, 0 or more', "correct it or unset it"
                )
            return int(value)
    return None


def _tasks_on_node(env: Mapping[str, str], node: int | None) -> int | None:
    if node is not None and (text := env.get("SLURM_STEP_TASKS_PER_NODE")):
        counts = expand_counts(text)
        if node < len(counts):
            return counts[node]
    return len(env["SLURM_GTIDS"].split(",")) if env.get("SLURM_GTIDS") else None
