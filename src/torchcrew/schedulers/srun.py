"""srun commands, for use inside a Slurm job."""

import re
from collections.abc import Mapping

from torchcrew.cluster.environment import DEVICE_MASKS, host_specific
from torchcrew.cluster.hosts import Host, expand_counts, expand_hostlist
from torchcrew.schedulers.allocation import in_slurm_step
from torchcrew.schedulers.shell import hide_from_starter

# srun reads these as options. They describe the job's tasks, or an outer step's.
_LAYOUT = re.compile(
    r"SLURM_(NTASKS\w*|NPROCS|NNODES|JOB_NUM_NODES|TASKS_PER_NODE|DISTRIBUTION|HOSTFILE)"
    r"|SLURM_(LABELIO|UNBUFFEREDIO|STD(IN|OUT|ERR)MODE|PTY_\w+)"
)
# These would limit a step to one task's share of its host.
_SHARE = re.compile(
    r"S(LURM|RUN)_(CPUS_PER_\w+|TRES_\w+|GPUS|GPUS_PER_\w+|MEM_PER_\w+|\w+_BIND\w*|EXACT|HINT)"
)


def agent_command(
    names: list[str], command: list[str], env: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The argv and environment for one task on each host, with all that the job has there."""
    # --quiet, or srun remarks on --cpu-bind wherever Slurm cannot bind at all.
    everything = ["--whole", "--cpu-bind=none", "--quiet", *_all_gpus(names, env)]
    independent = ["--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--mpi=none"]
    argv = [*_srun([Host(name) for name in names], env, "/"), *everything, *independent]
    step_env = {k: v for k, v in _step_environment(env).items() if not _SHARE.fullmatch(k)}
    return [*argv, *hide_from_starter(command)], step_env


def _all_gpus(names: list[str], env: Mapping[str, str]) -> list[str]:
    """A step inherits the job's GPUs, but only one task's if they were asked for by the task."""
    kind, colon, each = env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")
    if not each.isdecimal():
        return []
    tasks = _job_tasks(env)
    counts = [tasks.get(name, 1) * int(each) for name in names]
    if len(set(counts)) == 1:
        return [f"--gpus-per-node={kind}{colon}{counts[0]}"]
    return [f"--gpus={kind}{colon}{sum(counts)}"]


def direct_command(
    hosts: list[Host], command: list[str], env: dict[str, str], cwd: str
) -> tuple[list[str], dict[str, str]]:
    """The argv and environment for one task in each slot."""
    step_env = _step_environment(env)
    options = ["--kill-on-bad-exit=1", "--quit-on-interrupt"]
    tasks = _job_tasks(env)
    if any((host.slots or 1) > tasks.get(host.name, 0) for host in hosts):
        options.append("--overcommit")  # The job was not asked for this many tasks.
        step_env = {k: v for k, v in step_env.items() if not k.endswith("_PER_TASK")}
    elif cpus := env.get("SRUN_CPUS_PER_TASK") or env.get("SLURM_CPUS_PER_TASK"):
        options.append(f"--cpus-per-task={cpus}")  # Slurm 22.05 to 23.02 do not inherit it.
    return [*_srun(hosts, env, cwd), *options, *hide_from_starter(command)], step_env


def _srun(hosts: list[Host], env: Mapping[str, str], cwd: str) -> list[str]:
    argv = ["srun", *_placement(hosts, env), "--input=none", "--export=ALL", f"--chdir={cwd}"]
    # Slurm 22.05 refuses an overlapping step when the hosts have unequal numbers of GPUs.
    maybe_unequal = {"SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU"} & env.keys()
    return argv if maybe_unequal and not in_slurm_step(env) else [*argv, "--overlap"]


def _placement(hosts: list[Host], env: Mapping[str, str]) -> list[str]:
    names = [host.name for host in hosts]
    slots = [host.name for host in hosts for _ in range(host.slots or 1)]
    counts = {host.slots or 1 for host in hosts}
    if len(counts) == 1 and names == expand_hostlist(env.get("SLURM_JOB_NODELIST", "")):
        layout = [f"--nodes={len(hosts)}", f"--ntasks-per-node={counts.pop()}"]
        return [f"--ntasks={len(slots)}", *layout, "--distribution=block"]
    # Only this distribution keeps both the order of the hosts and unequal counts.
    return [f"--ntasks={len(slots)}", f"--nodelist={','.join(slots)}", "--distribution=arbitrary"]


def _job_tasks(env: Mapping[str, str]) -> dict[str, int]:
    names, counts = env.get("SLURM_JOB_NODELIST"), env.get("SLURM_TASKS_PER_NODE")
    if not names or not counts:
        return {}
    return dict(zip(expand_hostlist(names), expand_counts(counts), strict=False))


def _step_environment(env: Mapping[str, str]) -> dict[str, str]:
    outer_step = in_slurm_step(env)
    return {
        name: value
        for name, value in env.items()
        if name not in DEVICE_MASKS  # Slurm sets each host's own.
        and not _LAYOUT.fullmatch(name)
        and not (
            outer_step and re.match(r"SLURM_(CPU|MEM)_BIND|PMIX?_", name) and host_specific(name)
        )
    }
