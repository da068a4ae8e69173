"""Submit, watch and end batch jobs. Each function takes the scheduler: "slurm" or "pbs"."""

import os
import re
import shlex
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Protocol

from torchcrew.cluster.host_shares import HostShare
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.schedulers import pbs, shell, slurm
from torchcrew.schedulers.allocation import Allocation
from torchcrew.schedulers.request import BatchRequest, BatchState, Submission
from torchcrew.schedulers.tool import run_tool

_NO_ANSWER = re.compile("timed out|End of File|Zero Bytes")  # The job may be queued all the same.
_ASK_OTHERWISE = "ask for other hosts or less time, or for another partition"


class JobRefused(TorchcrewError):
    """The scheduler will not run the job, and does not hold it."""


class Scheduler(Protocol):
    """What the module of each batch scheduler offers."""

    SUBMIT: str
    JOB_ID: re.Pattern[str]  # The line with which SUBMIT accepts a job.
    GONE: re.Pattern[str]  # An error that means that the job has ended.
    ADVICE: dict[str, str]  # Remedies, by the words with which SUBMIT refuses a job.

    def submission(self, request: BatchRequest) -> Submission: ...

    def host_counts(self, request: BatchRequest) -> range | None:
        """The numbers of hosts that the job may get, if the request tells."""

    def obstacle(self, request: BatchRequest, job_id: str | None) -> str | None:
        """Why the job can never start, or else "". None if only the queued job can tell."""

    def log_path(self, request: BatchRequest, job_id: str) -> str:
        """Where the job's output goes. The `output` option may move it, with %j for the id."""

    def poll(self, job_id: str) -> BatchState:
        """How the job is doing. A scheduler that is silent gives "unknown", never "ended"."""

    def exit_status(self, request: BatchRequest, job_id: str) -> int | None:
        """The status of a job that has just ended, or None if it left none."""

    def successor(self, request: BatchRequest, job_id: str) -> str | None:
        """The job that goes on with the run of one that has ended, if there is one."""

    def cancel_command(self, job_id: str) -> list[str]: ...

    def requeue(self, job_id: str) -> None:
        """From inside the job: have it run again, once the caller has exited or been ended."""

    def host_shares(self, allocation: Allocation, env: Mapping[str, str]) -> list[HostShare]:
        """From inside the job: its share of each host."""

    def is_ending(self, job_id: str) -> bool:
        """From inside a job that has had SIGTERM: whether the scheduler's SIGKILL will follow."""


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
    """The command and the script that `submit` sends, but for the job's key on standard input."""
    hidden = replace(request, stdin=request.stdin and "(not shown)")
    submission = SCHEDULERS[scheduler].submission(hidden)
    return f"{shlex.join(submission.argv)} <<'SCRIPT'\n{submission.script}SCRIPT"


def submit(scheduler: str, request: BatchRequest) -> str:
    """Queue the job and return its id."""
    submission = SCHEDULERS[scheduler].submission(request)
    if obstacle := SCHEDULERS[scheduler].obstacle(request, None):
        raise JobRefused(f"the job cannot start as it is, since {obstacle}; {_ASK_OTHERWISE}")
    env = {"PATH": os.environ.get("PATH", os.defpath), **submission.env}
    answer = run_tool(submission.argv, stdin=submission.script, env=env)
    if not answer.ok and not _NO_ANSWER.search(answer.error):
        advice = [text for key, text in SCHEDULERS[scheduler].ADVICE.items() if key in answer.error]
        reason = ". ".join([answer.error, *advice])
        raise JobRefused(f"{answer.program} did not accept the job: {reason}")
    output = answer.or_raise("accept the job")
    lines = map(str.strip, reversed(output.splitlines()))  # A site's wrapper may print more.
    if not (job_id := next(filter(SCHEDULERS[scheduler].JOB_ID.fullmatch, lines), None)):
        raise TorchcrewError(f"{submission.argv[0]} printed no job id, but {output!r}")
    if obstacle is None and (obstacle := SCHEDULERS[scheduler].obstacle(request, job_id)):
        refuse_if_hopeless(scheduler, job_id, BatchState("waiting", "queued", obstacle, None, True))
    return job_id


def cancel(scheduler: str, job_id: str) -> None:
    """End the job. One that has already ended is fine."""
    answer = run_tool(SCHEDULERS[scheduler].cancel_command(job_id))
    if not SCHEDULERS[scheduler].GONE.search(answer.error):
        answer.or_raise(f"cancel job {job_id}")


def requeue(scheduler: str, job_id: str) -> bool:
    """Put a running job back in the queue. That may end the caller.

    A job that is already being ended is left alone, and gives False. Cancelling one stops its
    ranks just as the warning does, and must not bring it back.
    """
    if SCHEDULERS[scheduler].poll(job_id).phase in ("waiting", "ended"):
        return False
    SCHEDULERS[scheduler].requeue(job_id)
    return True


def remote_commands(scheduler: str, job_id: str, host: str, command: list[str]) -> list[list[str]]:
    """Ways to run `command` on a host of the job with binary stdio, the best first."""
    ways = [shell.ssh_command(host, command, os.environ)]
    if scheduler == "slurm":
        ways.append(slurm.step_command(job_id, host, command))
    return ways


def pauses() -> Iterator[float]:
    """Seconds to wait between polls: short at first, then easy on a shared scheduler."""
    pause = 1.0
    while True:
        yield pause
        pause = min(pause * 1.5, 30.0)


def refuse_if_hopeless(scheduler: str, job_id: str, state: BatchState) -> None:
    """Cancel a job that the scheduler would keep in its queue for ever."""
    if state.hopeless:
        cancel(scheduler, job_id)
        raise JobRefused(
            f"job {job_id} was {state} and is cancelled, since it cannot start as it is; "
            + _ASK_OTHERWISE
        )


def wait_until_running(scheduler: str, job_id: str, say: Callable[[str], None]) -> BatchState:
    """Wait in the queue, saying each new state and reason. Ctrl-C cancels the job."""
    said, delays = None, pauses()
    try:
        time.sleep(0.2)  # An idle cluster has started the job by then.
        while (state := SCHEDULERS[scheduler].poll(job_id)).phase != "running":
            if state.phase == "ended":
                raise TorchcrewError(f"job {job_id} ended before it could be used: {state}")
            refuse_if_hopeless(scheduler, job_id, state)
            if state != said:
                say(f"job {job_id} is {state}")
                said = state
            time.sleep(next(delays))
    except KeyboardInterrupt:
        cancel(scheduler, job_id)
        say(f"job {job_id} is cancelled")
        raise
    return state
