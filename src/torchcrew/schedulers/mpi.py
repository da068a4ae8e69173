"""Commands for the programs that are called mpiexec: PALS, Open MPI, MPICH's Hydra and Intel's."""

import math
import re
import shutil
from collections.abc import Mapping

from torchcrew.cluster.environment import DEVICE_MASKS, JOIN_TOKEN, portable
from torchcrew.cluster.hosts import Host
from torchcrew.errors import UsageError
from torchcrew.schedulers.shell import hide_from_starter
from torchcrew.schedulers.tool import run_tool

RANK_VARIABLES = {
    "pals": ("PALS_RANKID", "PMI_RANK"),
    "openmpi": ("OMPI_COMM_WORLD_RANK",),
    "hydra": ("PMI_RANK",),
    "intel": ("PMI_RANK",),
}
_VERSIONS = {
    "openmpi": r"Open MPI|OpenRTE|open-mpi\.org|Spectrum MPI",
    "intel": r"Intel\(R\) MPI",
    "hydra": r"HYDRA",
    "pals": r"(?m)^(mpiexec|mpirun) version \d|\bPALS\b",
}
# Wrong on another host, and not needed by mpiexec itself as the scheduler's variables are.
_LOCAL_ONLY = {*DEVICE_MASKS, "HOSTNAME", "SLURMD_NODENAME", "TMPDIR", "XDG_RUNTIME_DIR"}

# Open MPI ends every task when one fails. Its own switch against that differs by release, and
# in 4.1 hangs on a missing program. Hydra, once told to go on, does not say that one has failed.
TASK_FAILED = "torchcrew: a task failed"  # The hub looks for this in mpiexec's output.
_REPORT_FAILURE = (
    f'trap : USR1 USR2; "$@" || echo "{TASK_FAILED}: $1 on $(uname -n) ended with status $?" >&2'
)
# Hydra lets the other tasks go on after a non-zero exit, unless it is asked through PMI.
_ABORT_ON_FAILURE = (
    'trap : USR1 USR2 TERM; "$@" && exit; status=$?; '
    'echo "cmd=abort exitcode=$status" >&"${PMI_FD:-2}"; exit $status'
)


def program(env: Mapping[str, str]) -> str:
    return env.get("TORCHCREW_MPIEXEC") or "mpiexec"


def dialect(env: Mapping[str, str]) -> str:
    """Which mpiexec `env` leads to. Its name does not say: only --version does."""
    name = program(env)
    if not shutil.which(name, path=env.get("PATH")):
        raise UsageError(f"{name} is not on PATH; load its module, or set TORCHCREW_MPIEXEC")
    answer = run_tool([name, "--version"], env=env, timeout=20)
    for known, pattern in _VERSIONS.items():
        if re.search(pattern, f"{answer.output}\n{answer.error}"):
            return known
    said = f"{'says' if answer.ok else 'failed with'} {answer.error[:200]!r}"
    raise UsageError(
        f"{name} is not PALS, Open MPI, Intel MPI or Hydra: its --version {said}. "
        "Name one that is in TORCHCREW_MPIEXEC"
    )


def agent_command(
    kind: str, names: list[str], command: list[str], env: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The argv and environment for one task on each host, which outlives the others' failure."""
    options = {
        "pals": ["--cpu-bind", "none", "--no-abort-on-failure"],
        "openmpi": ["--bind-to", "none"],
        "hydra": ["-bind-to", "none", "-disable-auto-cleanup"],
        "intel": ["-disable-auto-cleanup"],
    }[kind]
    if kind == "intel":  # It takes -bind-to none, and binds all the same.
        env = {**env, "I_MPI_PIN": "0"}
    command = ["/bin/sh", "-c", _REPORT_FAILURE, "sh", *command]
    return _mpiexec(kind, [Host(name, 1) for name in names], options, command, env, "/")


def direct_command(
    kind: str, hosts: list[Host], command: list[str], env: dict[str, str], cwd: str
) -> tuple[list[str], dict[str, str]]:
    """The argv and environment for one task in each slot."""
    if kind in ("hydra", "intel"):
        command = ["bash", "-c", _ABORT_ON_FAILURE, "bash", *command]
    return _mpiexec(kind, hosts, [], command, env, cwd)


def _mpiexec(
    kind: str,
    hosts: list[Host],
    options: list[str],
    command: list[str],
    env: dict[str, str],
    cwd: str,
) -> tuple[list[str], dict[str, str]]:
    if kind == "openmpi":
        placement = _open_mpi(hosts, env, cwd)
    else:
        placement = {"hydra": _hydra, "intel": _intel, "pals": _pals}[kind](hosts, cwd)
        if kind == "intel":  # Or the job's own tasks for each host would win over -ppn.
            env = {**env, "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0"}
        # These send all that they have. Hydra's -genvlist would cut a long list short.
        env = {k: v for k, v in env.items() if len(hosts) == 1 or k not in _LOCAL_ONLY}
    total = sum(host.slots or 1 for host in hosts)
    return [program(env), "-n", str(total), *placement, *options, *hide_from_starter(command)], env


def _open_mpi(hosts: list[Host], env: Mapping[str, str], cwd: str) -> list[str]:
    # Every mapper but seq gives rank 0 to the host that runs mpiexec.
    slots = ",".join(host.name for host in hosts for _ in range(host.slots or 1))
    carried = [name for name in (*portable(env), JOIN_TOKEN) if name in env]
    exports = [word for name in carried for word in ("-x", name)]
    placement = ["-H", slots, "--map-by", "seq", "--oversubscribe"]
    return [*placement, "--stdin", "none", "--wdir", cwd, *exports]


def _hydra(hosts: list[Host], cwd: str) -> list[str]:
    slots = ",".join(f"{host.name}:{host.slots or 1}" for host in hosts)
    return ["-hosts", slots, "-wdir", cwd]


def _intel(hosts: list[Host], cwd: str) -> list[str]:
    """It ignores the counts in `-hosts a:1`, and would fill the first host up to its cores."""
    each = math.gcd(*(host.slots or 1 for host in hosts))
    turns = ",".join(host.name for host in hosts for _ in range((host.slots or 1) // each))
    return ["-hosts", turns, "-ppn", str(each), "-wdir", cwd]


def _pals(hosts: list[Host], cwd: str) -> list[str]:
    *full, last = [host.slots or 1 for host in hosts]
    each = full[0] if full else last
    if any(count != each for count in full) or last > each:
        raise UsageError(
            f"PALS puts the same number of tasks on each host but the last, not {[*full, last]}; "
            "even them out, or drop --direct"
        )
    placement = ["--hosts", ",".join(host.name for host in hosts), "--ppn", str(each)]
    # By default PALS runs a copy of the program, and a copied Python loses its packages.
    return [*placement, "--no-transfer", "--wdir", cwd, "--envall"]
