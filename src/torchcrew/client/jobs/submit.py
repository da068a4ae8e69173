"""Run `torchcrew launch` as a batch job, and follow it to its end."""

import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from torchcrew.client.options.launch import LaunchOptions
from torchcrew.cluster.environment import SETUP_FD
from torchcrew.errors import UsageError
from torchcrew.schedulers import batch, pbs
from torchcrew.schedulers.request import BatchRequest, BatchState, safe_name
from torchcrew.system.files import copy_from
from torchcrew.system.run_records import RunRecord

_READ_EVERY = 0.2
_STATUS_TIMEOUT = 5.0  # A network file system may show the job's last writes late.


def launch_request(
    launch: LaunchOptions, *, options: Mapping[str, object], setup: Sequence[str], wait: bool
) -> BatchRequest:
    """A job that runs the launch from here, is warned before its limit, and may be requeued."""
    cwd, name = os.getcwd(), _job_name(launch.command)
    requeue = options.get("requeue") is not False and not options.get("no-requeue")
    env = {name: value for name, value in os.environ.items() if name != "TORCHCREW_REQUEUE"}
    # Not in the environment, which -o export=NONE would drop.
    prefix = ["env", "TORCHCREW_REQUEUE=1"] if requeue else []
    words = launch.without("dry_run").argv()
    named_log = any(key.lstrip("-") in ("o", "output") for key in options)
    ids = "%A_%a" if "array" in options else "%j"
    return BatchRequest(
        name=name,
        command=[*prefix, sys.executable, "-m", "torchcrew", "launch", *words],
        cwd=cwd,
        log_path=None,
        env=env,
        nodes=launch.with_variables(os.environ).node_count,
        options=options if named_log else {"output": f"{name}-{ids}.log", **options},
        # The launch takes the environment as the lines leave it, and needs no record of changes.
        setup=[*setup, f"unset {SETUP_FD}"] if setup else (),
        warn_signal=not launch.direct,  # srun would pass it on to a script without a handler.
        requeue=requeue,
        elastic=bool(launch.with_variables(os.environ).min_nodes),
        status_path=os.path.join(cwd, f".{name}-{secrets.token_hex(4)}.status") if wait else None,
    )


def _job_name(command: Sequence[str]) -> str:
    scripts = [word for word in command if word.endswith(".py")]
    words = scripts or [word for word in command if not word.startswith("-")] or [""]
    return safe_name(os.path.basename(words[0]).removesuffix(".py"))


@dataclass
class SubmittedJob:
    """A batch job that has been queued, and its log."""

    scheduler: str
    request: BatchRequest
    id: str
    log: Path
    state: BatchState  # When it was last asked for.
    _read: int  # How much of the log is older than the job, or has been shown.

    def follow(self, output: BinaryIO, say: Callable[[str], None]) -> int:
        """Copy the log to `output` until the job ends, across requeues. Returns its status."""
        try:
            status = self._follow_one(output, say)
            while later := batch.SCHEDULERS[self.scheduler].successor(self.request, self.id):
                self.id, self.state = later, batch.SCHEDULERS[self.scheduler].poll(later)
                status = self._follow_one(output, say)
        finally:
            with suppress(OSError):
                os.unlink(self.request.status_path or "")
        self._copy_log(output)
        if status != 0:
            say(self._bad_ending(self.state, status))
        return 1 if status is None else status

    def _follow_one(self, output: BinaryIO, say: Callable[[str], None]) -> int | None:
        scheduler = batch.SCHEDULERS[self.scheduler]
        said, pauses, touched = None, batch.pauses(), self._touched()
        while self.state.phase != "ended":
            if self.state != said:
                say(f"job {self.id} is {self.state}")
                said = self.state
            next_poll = time.monotonic() + next(pauses)
            while time.monotonic() < next_poll:
                self._copy_log(output)
                if touched != (touched := self._touched()):  # The job is about to end.
                    pauses, next_poll = batch.pauses(), 0
                time.sleep(_READ_EVERY)
            self.state = scheduler.poll(self.id)
        deadline = time.monotonic() + _STATUS_TIMEOUT
        while (status := scheduler.exit_status(self.request, self.id)) is None:
            if time.monotonic() > deadline:
                break
            time.sleep(1)
        return status

    def _touched(self) -> int:
        with suppress(OSError), open(self.request.status_path or "", "rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
        return 0

    def _copy_log(self, output: BinaryIO) -> None:
        with suppress(FileNotFoundError):
            self._read = copy_from(self.log, self._read, output)

    def _bad_ending(self, state: BatchState, status: int | None) -> str:
        ending = "left no status" if status is None else f"ended with status {status}"
        unwritten = "" if self.log.exists() else f". It wrote no {self.log}"
        return f"job {self.id} {ending}: {state}{unwritten}"


def submit(scheduler: str, request: BatchRequest) -> SubmittedJob:
    """Queue the job."""
    log = Path(batch.SCHEDULERS[scheduler].log_path(request, "%j"))
    _prepare_folder(log, request.cwd or "")
    earlier = log.stat().st_size if log.is_file() else 0
    if request.status_path and (field := re.search(r"%\d*N", log.name)):
        raise UsageError(f"--wait cannot follow a log with {field[0]} in its name; drop one")
    with ExitStack() as unless_queued:
        if request.status_path:
            with suppress(OSError):  # Slurm tells the status itself.
                Path(request.status_path).touch()
                unless_queued.callback(os.unlink, request.status_path)
        job_id = batch.submit(scheduler, request)
        state = batch.SCHEDULERS[scheduler].poll(job_id)
        batch.refuse_if_hopeless(scheduler, job_id, state)
        unless_queued.pop_all()
    log = Path(batch.SCHEDULERS[scheduler].log_path(request, job_id))
    return SubmittedJob(scheduler, request, job_id, log, state, earlier)


def next_job(record: RunRecord) -> str | None:
    """Under PBS a stopped run goes on as a new job, which is not in its record until it starts."""
    if record.stopped and record.scheduler == "pbs" and not record.job_ended:
        return pbs.successor_in_log(record.log or "", record.job_id or "")
    return None


def _prepare_folder(log: Path, cwd: str) -> None:
    """A job that cannot open its log fails without a word, after its wait in the queue."""
    remedy = "choose another with -o output=FILE"
    if re.search(r"%\d*[jJAaN]", str(log.parent).removeprefix(cwd)) or log.is_dir():
        raise UsageError(f"the log {log} must be a file, with %j only in its name; {remedy}")
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder of {log}: {error.strerror}; {remedy}") from None
    if not os.access(log if log.exists() else log.parent, os.W_OK):
        raise UsageError(f"cannot write the log {log}; {remedy}")
