"""Submit, watch and end batch jobs. Each function takes the scheduler: "slurm" or "pbs"."""

import os
import re
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.schedulers import pbs, shell, slurm
from torchcrew.schedulers.request import BatchRequest, BatchState, Submission
from torchcrew.schedulers.tool import run_tool


class Scheduler(Protocol):
    """What the module of each batch scheduler offers."""

    SUBMIT: str
    JOB_ID: re.Pattern[str]  # The line with which SUBMIT accepts a job.
    GONE: re.Pattern[str]  # An error that means that the job has ended.

    def submission(self, request: BatchRequest) -> Submission: ...

    def log_path(self, request: BatchRequest, job_id: str) -> str:
        """Where the job's output goes. The `output` option may move it, with %j for the id."""

    def poll(self, job_id: str) -> BatchState:
        """How the job is doing. A scheduler that is silent gives "unknown", never "ended"."""

    def exit_status(self, request: BatchRequest, job_id: str) -> int | None:
        """The status of a job that has just ended, or None if it left none."""

    def cancel_command(self, job_id: str) -> list[str]: ...
    def requeue_command(self, job_id: str) -> list[str]: ...


# Slurm first: its sites often have a qsub that only imitates PBS.
SCHEDULERS: dict[str, Scheduler] = {"slurm": slurm, "pbs": pbs}


def installed_scheduler() -> str:
    for name, scheduler in SCHEDULERS.items():
        if shutil.which(scheduler.SUBMIT):
            return name
    raise UsageError(
        "neither sbatch nor qsub is on PATH; submit from a cluster's login node, "
        "or run here with torchcrew launch"
    )


def describe(scheduler: str, request: BatchRequest) -> str:
    """The command and the script that `submit` would use, less the environment and secrets."""
    hidden = replace(request, env={}, stdin=request.stdin and "(not shown)")
    submission = SCHEDULERS[scheduler].submission(hidden)
    return f"{shlex.join(submission.argv)} <<'SCRIPT'\n{submission.script}SCRIPT"


def submit(scheduler: str, request: BatchRequest) -> str:
    """Queue the job and return its id."""
    submission = SCHEDULERS[scheduler].submission(request)
    env = {"PATH": os.environ.get("PATH", os.defpath), **submission.env}
    output = run_tool(submission.argv, stdin=submission.script, env=env).or_raise("accept the job")
    for line in reversed(output.splitlines()):  # A site's wrapper may print more.
        if SCHEDULERS[scheduler].JOB_ID.fullmatch(line.strip()):
            return line.strip()
    raise TorchcrewError(f"{submission.argv[0]} printed no job id, but {output!r}")


def cancel(scheduler: str, job_id: str) -> None:
    """End the job. One that has already ended is fine."""
    answer = run_tool(SCHEDULERS[scheduler].cancel_command(job_id))
    if not SCHEDULERS[scheduler].GONE.search(answer.error):
        answer.or_raise(f"cancel job {job_id}")


def requeue(scheduler: str, job_id: str) -> bool:
    """Put a running job back in the queue. That ends its processes, the caller among them.

    A job that is already being ended is left alone, and gives False. Cancelling one stops its
    ranks just as the warning does, and must not bring it back.
    """
    if SCHEDULERS[scheduler].poll(job_id).phase in ("waiting", "ended"):
        return False
    run_tool(SCHEDULERS[scheduler].requeue_command(job_id)).or_raise(f"requeue job {job_id}")
    return True


def remote_commands(scheduler: str, job_id: str, host: str, command: list[str]) -> list[list[str]]:
    """Ways to run `command` on a host of the job with binary stdio, the best first."""
    ways = [shell.ssh_command(host, command, os.environ)]
    if scheduler == "slurm":
        ways.append(slurm.step_command(job_id, host, command))
    return ways


def pauses() -> Iterator[float]:
    """Seconds to wait between polls: short at first, then easy on a shared scheduler."""
    pause = 0.1
    while True:
        yield pause
        pause = min(pause * 1.2, 10.0)


def wait_until_running(scheduler: str, job_id: str, say: Callable[[str], None]) -> BatchState:
    """Wait in the queue, saying each new state and reason. Ctrl-C cancels the job."""
    said, delays = None, pauses()
    try:
        while (state := SCHEDULERS[scheduler].poll(job_id)).phase != "running":
            if state.phase == "ended":
                raise TorchcrewError(f"job {job_id} ended before it could be used: {state}")
            if state.hopeless:
                cancel(scheduler, job_id)
                raise TorchcrewError(
                    f"job {job_id} was {state} and is cancelled, since it cannot start as it is; "
                    "ask for fewer hosts or less time, or for another partition"
                )
            if state != said:
                say(f"job {job_id} is {state}")
                said = state
            time.sleep(next(delays))
    except KeyboardInterrupt:
        cancel(scheduler, job_id)
        say(f"job {job_id} is cancelled")
        raise
    return state
