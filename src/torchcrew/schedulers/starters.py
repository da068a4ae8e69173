"""Choose the program that starts processes on other hosts, and build its command lines."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from torchcrew.cluster.environment import SETUP_FD, bootstrap_variables
from torchcrew.cluster.hosts import Host, is_this_host, same_host
from torchcrew.cluster.wrapping import Wrapping
from torchcrew.errors import UsageError
from torchcrew.schedulers import mpi, shell, srun
from torchcrew.schedulers.allocation import Allocation

STARTERS = ("srun", "mpiexec", "pbs_tmrsh", "ssh")
_NEEDS_JOB = {"srun": "slurm", "pbs_tmrsh": "pbs"}
_PLAIN = Wrapping()


@dataclass(frozen=True)
class StarterCommand:
    """A command that starts processes, its whole environment, and the hosts that it reaches."""

    argv: list[str]
    env: dict[str, str] = field(repr=False)
    hosts: list[str]


def choose_starter(
    requested: str | None, allocation: Allocation | None, env: Mapping[str, str]
) -> str:
    """One of "srun", "pals", "openmpi", "hydra", "intel", "pbs_tmrsh" and "ssh"."""
    scheduler = allocation.scheduler if allocation else None
    if requested is None and scheduler == "pbs":
        return mpi.dialect(env) if env.get("TORCHCREW_MPIEXEC") else _best_under_pbs(env)
    starter = requested or ("srun" if scheduler == "slurm" else "ssh")
    check_starter(starter, scheduler)
    if starter == "mpiexec":
        return mpi.dialect(env)
    program = shell.ssh_program(env)[0] if starter == "ssh" else starter
    if not shutil.which(program, path=env.get("PATH")):
        raise UsageError(f"{program} is needed to reach the other hosts, but is not on PATH")
    return starter


def check_starter(starter: str | None, scheduler: str | None, *, direct: bool = False) -> None:
    """Refuse a starter that cannot work in a job of `scheduler`, or outside any if that is None."""
    if starter not in (None, *STARTERS):
        raise UsageError(f"there is no starter {starter!r}; choose from {', '.join(STARTERS)}")
    if starter and _NEEDS_JOB.get(starter, scheduler) != scheduler:
        raise UsageError(
            f"{starter} works only inside a {_NEEDS_JOB[starter]} job, and this is not one; "
            + ("drop --starter" if scheduler else "use torchcrew submit, or ssh")
        )
    if direct:
        _check_direct(starter)


def _check_direct(starter: str | None) -> None:
    if starter in ("ssh", "pbs_tmrsh"):
        raise UsageError(
            f"--direct needs srun or mpiexec to number the ranks, which {starter} cannot; "
            "drop --direct, or ask for mpiexec"
        )


def _best_under_pbs(env: Mapping[str, str]) -> str:
    """PALS and pbs_tmrsh start tasks inside the job. Another mpiexec may go by ssh."""
    dialect = None
    with suppress(UsageError):
        dialect = mpi.dialect(env)
    if dialect != "pals" and shutil.which("pbs_tmrsh", path=env.get("PATH")):
        return "pbs_tmrsh"
    return dialect or "ssh"


def agent_starts(
    starter: str,
    hosts: list[str],
    command: list[str],
    env: Mapping[str, str],
    *,
    setup: Sequence[str] = (),
    wrapping: Wrapping = _PLAIN,
) -> list[StarterCommand]:
    """Run `command` once on each host, after the `setup` lines, with all that the job has there.

    The commands of srun and mpiexec carry TORCHCREW_JOIN_TOKEN; see `task_index`. ssh and
    pbs_tmrsh give one for each host, carry no token, and append the host's index to `command`.
    Run all but ssh with stdin on /dev/null: Hydra and PALS cannot be told to leave it.
    """
    env = {name: value for name, value in env.items() if name != SETUP_FD}  # Only ours.
    command, options = wrapping.around(command), wrapping.options
    if starter == "ssh":
        return [
            _over_ssh(host, [*command, str(i)], env, setup, options) for i, host in enumerate(hosts)
        ]
    if setup:
        command = ["bash", "-c", f'{shell.setup_preamble(setup)}exec "$@"', "bash", *command]
    if starter == "pbs_tmrsh":
        # It runs no shell, and passes on nothing that the job's script exported.
        variables = [f"{name}={value}" for name, value in bootstrap_variables(env).items()]
        return [
            StarterCommand(
                ["pbs_tmrsh", *options, host, "/usr/bin/env", *variables, *command, str(i)],
                env,
                [host],
            )
            for i, host in enumerate(hosts)
        ]
    if starter == "srun":
        return [
            StarterCommand(_with_options(argv, options), step_env, names)
            for argv, step_env, names in srun.agent_commands(hosts, command, env)
        ]
    argv, env = mpi.agent_command(starter, hosts, command, env)
    return [StarterCommand(_with_options(argv, options), env, hosts)]


def _with_options(argv: list[str], options: Sequence[str]) -> list[str]:
    """srun takes an option's last value, so the user's go after ours, which are single words."""
    ours = takewhile(lambda word: word.startswith("-"), argv[1:]) if argv[0] == "srun" else ()
    place = 1 + len(list(ours))
    return [*argv[:place], *options, *argv[place:]]


def _over_ssh(
    host: str, command: list[str], env: dict[str, str], setup: Sequence[str], options: Sequence[str]
) -> StarterCommand:
    if not is_this_host(host, env):
        argv, place = shell.ssh_command(host, command, env, setup), len(shell.ssh_program(env))
        return StarterCommand([*argv[:place], *options, *argv[place:]], env, [host])
    # This host may have no ssh server. The agent must not take the user's own login for ours.
    own = {name: value for name, value in env.items() if name != "SSH_CONNECTION"}
    script = f"{shell.setup_preamble(setup)}exec {shell.join(command)}"
    return StarterCommand(["bash", "-c", script] if setup else command, own, [host])


def task_index(starter: str, env: Mapping[str, str], hosts: list[str]) -> int:
    """In a task that srun or mpiexec started: the index of its host in `hosts`."""
    # Slurm numbers tasks in its own order of the hosts, even beneath Hydra.
    if name := env.get("SLURMD_NODENAME"):
        for index, host in enumerate(hosts):
            if same_host(name, host):
                return index
    variables = mpi.RANK_VARIABLES.get(starter, ("SLURM_NODEID",))
    for variable in variables:
        if env.get(variable, "").isdecimal() and int(env[variable]) < len(hosts):
            index = int(env[variable])
            # An mpiexec that has put the task elsewhere must not pass for one that has not.
            named = [i for i, host in enumerate(hosts) if same_host(os.uname().nodename, host)]
            return named[0] if named and not is_this_host(hosts[index], env) else index
    raise UsageError(
        f"{variables[0]} is {env.get(variables[0], 'not set')}, so {starter} did not start this "
        f"as one of {len(hosts)} tasks; check that mpiexec or srun is the site's own"
    )


def direct_start(
    starter: str,
    hosts: list[Host],
    command: list[str],
    env: Mapping[str, str],
    cwd: str,
    wrapping: Wrapping = _PLAIN,
) -> StarterCommand:
    """One task for each slot, bound as the site binds them. One that fails ends them all."""
    _check_direct(starter)
    names = [host.name for host in hosts]
    env = {
        **env,
        "TORCHCREW_WORLD_SIZE": str(sum(host.slots or 1 for host in hosts)),
        "TORCHCREW_HOSTS": ",".join(names),
    }
    command = wrapping.around(command)
    if starter == "srun":
        argv, env = srun.direct_command(hosts, command, env, str(cwd))
    else:
        argv, env = mpi.direct_command(starter, hosts, command, env, str(cwd))
    return StarterCommand(_with_options(argv, wrapping.options), env, names)
