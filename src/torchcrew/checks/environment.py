"""Checks of the shell that ran doctor: its scheduler, its mpiexec, and stale rank variables."""

import shutil
from collections.abc import Iterator, Mapping

from torchcrew.checks.check import Verdict, fail, ok, skip, warn
from torchcrew.cluster.launchers import RANK_VARIABLES, detect
from torchcrew.errors import UsageError
from torchcrew.protocol.spec import HubConfig
from torchcrew.schedulers import mpi as mpiexec
from torchcrew.schedulers.allocation import current_allocation
from torchcrew.text import counted, some

_NAMES = {"slurm": "Slurm", "pbs": "PBS", "openmpi": "Open MPI", "hydra": "Hydra", "pals": "PALS"}
_NAMES |= {"intel": "Intel MPI"}
_SUBMITTERS = {"sbatch": "Slurm", "qsub": "PBS"}
# Harmless alone, since job scripts set them for torchrun, but part of any leftovers.
_COMPANIONS = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "WORLD_SIZE")


def scheduler(config: HubConfig, env: Mapping[str, str], error: str) -> Iterator[Verdict]:
    """`error` is why no launch can be placed, if none can."""
    if error:
        remedy = (
            "Load the scheduler's module, or choose another --starter. If the job has ended, "
            "unset its SLURM_ or PBS_ variables"
        )
        yield fail(error, remedy)
        return
    if job := current_allocation(env):
        where = f"{_NAMES[job.scheduler]} job {job.job_id}, of {counted(len(job.hosts), 'host')}"
    else:
        found = [name for tool, name in _SUBMITTERS.items() if _on_path(tool, env)]
        where = f"not in a job; torchcrew submit can use {found[0]}" if found else "none"
    if config.starter:
        where += f"; hosts are reached by {_NAMES.get(config.starter, config.starter)}"
    yield ok(where)


def mpi(env: Mapping[str, str]) -> Iterator[Verdict]:
    program, demanded = mpiexec.program(env), bool(env.get("TORCHCREW_MPIEXEC"))
    if not (demanded or _on_path(program, env)):
        yield skip("no mpiexec is on PATH, and torchcrew needs none")
        return
    try:
        yield ok(f"{_on_path(program, env)} is {_NAMES[mpiexec.dialect(env)]}")
    except UsageError as error:
        remedy = "Load the site's MPI module, and set TORCHCREW_MPIEXEC only to a working mpiexec"
        yield Verdict("fail" if demanded else "warn", str(error), remedy)


def rank_variables(env: Mapping[str, str]) -> Iterator[Verdict]:
    # A batch script and a shell under srun rightly have Slurm's, and srun may add PMI's.
    schedulers_own = ("SLURM_", "PMI_", "PMIX_") if env.get("SLURM_JOB_ID") else ()
    marks = sorted(
        name for name in (*RANK_VARIABLES, "TORCHELASTIC_USE_AGENT_STORE") if name in env
    )
    stale = [name for name in marks if not name.startswith(schedulers_own)]
    companions = [name for name in _COMPANIONS if name in env]
    unset = f"unset {' '.join(dict.fromkeys([*(stale or marks), *companions]))}"
    try:
        identity = detect(env)
    except UsageError as error:
        yield fail(error.cause, unset)
        return
    if identity.launcher and identity.world_size > 1:
        yield fail(
            f"this shell looks like rank {identity.rank} of {identity.world_size}, so a plain "
            "python train.py would wait for the others",
            f"Run doctor with no launcher before it. If there was none: {unset}",
        )
    elif set(stale) - set(_COMPANIONS):
        yield warn(f"{some(stale)} may be left over from another launch", unset)
    else:
        yield ok("none is left over")


def _on_path(program: str, env: Mapping[str, str]) -> str | None:
    return shutil.which(program, path=env.get("PATH"))
