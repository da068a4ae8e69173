"""The Slurm or PBS job that this process runs in."""

from collections.abc import Mapping
from dataclasses import dataclass

from torchcrew.cluster.hosts import Host, expand_counts, expand_hostlist, read_hostfile
from torchcrew.errors import UsageError

_INTERACTIVE_STEP = "4294967290"


@dataclass(frozen=True)
class Allocation:
    """A job's hosts. They have slots only where the user asked the scheduler for tasks."""

    scheduler: str
    job_id: str
    hosts: list[Host]


def current_allocation(env: Mapping[str, str]) -> Allocation | None:
    """The job that `env` describes, if any."""
    # Slurm first: some Slurm sites imitate PBS's variables.
    return _slurm_allocation(env) or _pbs_allocation(env)


def in_batch_job(env: Mapping[str, str]) -> bool:
    """Whether this is a process of a Slurm or PBS job, on any of its hosts."""
    return any(batch_job(env))


def batch_job(env: Mapping[str, str]) -> tuple[str, str]:
    """The scheduler and the id of the job that this process is in. Both are empty outside one."""
    if job_id := env.get("SLURM_JOB_ID") or env.get("SLURM_JOBID"):
        return "slurm", job_id
    return ("pbs", env["PBS_JOBID"]) if env.get("PBS_JOBID") else ("", "")


def in_slurm_step(env: Mapping[str, str]) -> bool:
    """Whether srun started us, as in `srun --pty bash`. salloc's own shell does not count."""
    return env.get("SLURM_STEP_ID", _INTERACTIVE_STEP) != _INTERACTIVE_STEP


def _slurm_allocation(env: Mapping[str, str]) -> Allocation | None:
    scheduler, job_id = batch_job(env)
    nodelist = env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    nodelist = nodelist or env.get("SLURM_JOB_NODELIST_HET_GROUP_0")  # All that salloc sets.
    if scheduler != "slurm" or not nodelist:
        return None
    # The last task of an array has the array's own id, which scontrol takes to mean every task.
    if (array := env.get("SLURM_ARRAY_JOB_ID")) and (task := env.get("SLURM_ARRAY_TASK_ID")):
        job_id = f"{array}_{task}"
    names = expand_hostlist(nodelist)
    counts = _requested_tasks(env, len(names))
    hosts = list(map(Host, names, counts)) if counts else list(map(Host, names))
    return Allocation("slurm", job_id, hosts)


def _requested_tasks(env: Mapping[str, str], host_count: int) -> list[int] | None:
    per_node = env.get("SLURM_NTASKS_PER_NODE", "")
    # SLURM_TASKS_PER_NODE is always set, and srun always sets SLURM_NTASKS: neither is a request.
    if (per_node or env.get("SLURM_NTASKS")) and not in_slurm_step(env):
        counts = expand_counts(env.get("SLURM_TASKS_PER_NODE") or "1")
        if "SLURM_TASKS_PER_NODE" in env and len(counts) == host_count:
            return counts
    return [int(per_node)] * host_count if per_node.isdecimal() else None


def _pbs_allocation(env: Mapping[str, str]) -> Allocation | None:
    job_id, nodefile = env.get("PBS_JOBID"), env.get("PBS_NODEFILE")
    if not job_id or not nodefile:
        return None
    try:
        hosts = read_hostfile(nodefile)
    except UsageError as error:
        raise UsageError(
            f"PBS_NODEFILE: {error}. Run this on the job's first host, or give --hosts"
        ) from None
    if any(host.slots for host in hosts):
        hosts = [Host(host.name, host.slots or 1) for host in hosts]
    return Allocation("pbs", job_id, hosts)
