"""srun commands, for use inside a Slurm job."""

import re
from collections.abc import Mapping

from torchcrew.cluster.environment import DEVICE_MASKS, host_specific
from torchcrew.cluster.hosts import Host, expand_hostlist
from torchcrew.schedulers import slurm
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
_REQUEST = re.compile(r"S(LURM|RUN)_(GPUS|GPUS_PER_\w+|\w+_PER_TASK)")
# It prints the signals that it gets, and ends at a line of input, or once nobody reads.
_LISTEN = (
    'for name in TERM USR1 USR2; do trap "echo SIG$name" $name; done; '
    "until read -r _; do echo; sleep 1; done"
)


def agent_commands(
    names: list[str], command: list[str], env: dict[str, str]
) -> list[tuple[list[str], dict[str, str], list[str]]]:
    """The argv, environment and hosts of steps with a task on each host, and all the job has there.

    That is one step, unless the hosts have unequal GPUs and a step around us already holds them.
    """
    # --quiet, or srun remarks on --cpu-bind wherever Slurm cannot bind at all.
    options = ["--whole", "--cpu-bind=none", "--quiet"]
    options += ["--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--mpi=none"]
    step_env = {k: v for k, v in _step_environment(env).items() if not _SHARE.fullmatch(k)}
    gpus = slurm.job_gpus(env)
    apart = in_slurm_step(env) and len({gpus.by_host.get(name) for name in names}) > 1
    steps = []
    for group in [[name] for name in names] if apart else [names]:
        argv = [*_srun(list(map(Host, group)), env, "/"), *_all_gpus(group, gpus, env), *options]
        steps.append(([*argv, *hide_from_starter(command)], step_env, group))
    return steps


def _all_gpus(names: list[str], gpus: slurm.JobGpus, env: Mapping[str, str]) -> list[str]:
    """The options for a step that is to have every GPU of its hosts, and overlap if it can.

    A step that asks for none inherits the job's request, be it for each task or for all its hosts.
    """
    counts = [gpus.by_host.get(name, 0) for name in names]
    if gpus.inherited:
        return ["--overlap"]
    if not any(counts):  # Slurm has not said how it split them.
        return ["--overlap"] if in_slurm_step(env) else []
    total = f"--gpus={gpus.kind}{sum(counts)}"
    if len(names) == 1:  # Slurm 24.11 would look for the GPUs on the job's first host, and wait.
        others = [host for host in gpus.by_host if host != names[0]]
        return [total, "--overlap", *([f"--exclude={','.join(others)}"] if others else [])]
    if not in_slurm_step(env):
        return [total]  # With --overlap, Slurm would give the first host one GPU, or refuse.
    even = f"--gpus-per-node={gpus.kind}{counts[0]}"
    return [even if len(set(counts)) == 1 else total, "--overlap"]


def direct_command(
    hosts: list[Host], command: list[str], env: dict[str, str], cwd: str
) -> tuple[list[str], dict[str, str]]:
    """The argv and environment for one task in each slot."""
    options, step_env = ["--kill-on-bad-exit=1", "--quit-on-interrupt"], _step_environment(env)
    tasks, gpus = slurm.by_host(env, "SLURM_TASKS_PER_NODE"), slurm.job_gpus(env)
    spare = [tasks.get(host.name, 0) - (host.slots or 1) for host in hosts]
    if any(spare) or not gpus.by_task:
        options += _all_gpus([host.name for host in hosts], gpus, env)
    elif in_slurm_step(env):  # Each of the job's own tasks inherits its GPUs.
        options.append("--overlap")
    cpus = env.get("SRUN_CPUS_PER_TASK") or env.get("SLURM_CPUS_PER_TASK")
    if min(spare) < 0:
        options.append("--overcommit")  # The job was not asked for this many tasks.
    elif cpus:  # Slurm 22.05 to 23.02 do not inherit it. Ranks take the CPUs of spare tasks too.
        share = min(int(cpus) * tasks[host.name] // (host.slots or 1) for host in hosts)
        options.append(f"--cpus-per-task={share}")
    if any(spare) or not (gpus.inherited or gpus.by_task):
        # srun must not read these as options. The ranks still get them.
        hidden = [k for k, v in step_env.items() if _REQUEST.fullmatch(k) or _binds_by_task(k, v)]
        command = ["env", *(f"{name}={step_env.pop(name)}" for name in hidden), *command]
    return [*_srun(hosts, env, cwd), *options, *hide_from_starter(command)], step_env


def _binds_by_task(name: str, value: str) -> bool:
    return name == "SLURM_TRES_BIND" and "per_task" in value


def listener_command(host: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The argv and environment for a step that holds nothing, and prints the signals it gets."""
    step_env = {k: v for k, v in _step_environment(env).items() if not _SHARE.fullmatch(k)}
    argv = ["srun", "--job-name=torchcrew-signals", *slurm.beside_the_job(host)]
    return [*argv, "sh", "-c", _LISTEN], step_env


def cpus_withheld(env: Mapping[str, str]) -> int:
    """How many of the job's CPUs on this host the step around this process does not have."""
    held = slurm.by_host(env, "SLURM_JOB_CPUS_PER_NODE").get(env.get("SLURMD_NODENAME", ""), 0)
    own = env.get("SLURM_CPUS_ON_NODE", "")
    return max(0, held - int(own)) if in_slurm_step(env) and own.isdecimal() else 0


def _srun(hosts: list[Host], env: Mapping[str, str], cwd: str) -> list[str]:
    return ["srun", *_placement(hosts, env), "--input=none", "--export=ALL", f"--chdir={cwd}"]


def _placement(hosts: list[Host], env: Mapping[str, str]) -> list[str]:
    names = [host.name for host in hosts]
    slots = [host.name for host in hosts for _ in range(host.slots or 1)]
    counts = {host.slots or 1 for host in hosts}
    if len(counts) == 1 and names == expand_hostlist(env.get("SLURM_JOB_NODELIST", "")):
        layout = [f"--nodes={len(hosts)}", f"--ntasks-per-node={counts.pop()}"]
        return [f"--ntasks={len(slots)}", *layout, "--distribution=block"]
    # Only this distribution keeps both the order of the hosts and unequal counts.
    return [f"--ntasks={len(slots)}", f"--nodelist={','.join(slots)}", "--distribution=arbitrary"]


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
