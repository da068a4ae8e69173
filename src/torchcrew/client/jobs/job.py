"""A served job, as any process of its user sees it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

from torchcrew.client.hub import request
from torchcrew.client.jobs import job_file
from torchcrew.client.jobs.job_file import JobRecord
from torchcrew.client.jobs.routes import DialError, DialFailure, connect
from torchcrew.client.options import app, plan
from torchcrew.client.options.command import parse_command
from torchcrew.client.options.launch import LaunchOptions
from torchcrew.client.run import RunClient, RunResult
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.calls import refuse_while_importing
from torchcrew.protocol.channel import HubChannel
from torchcrew.protocol.errors import HubLost
from torchcrew.protocol.spec import Command, RunSpec
from torchcrew.system.files import StrPath
from torchcrew.text import say


class JobEnded(TorchcrewError):
    """The job has been stopped, or has reached its idle timeout or its time limit."""


@dataclass(frozen=True)
class JobStatus:
    """What a served job is doing.

    `state` is "queued", "starting", "ready", "running", "unreachable" or "ended".
    """

    state: str
    name: str
    scheduler: str
    job_id: str | None = None
    hosts: tuple[str, ...] = ()
    runs: int = 0
    command: str | None = None  # Of the run in progress.
    world_size: int = 0
    paused: tuple[int, ...] = ()  # Ranks that wait for the debugger.
    last_status: int | None = None
    detail: str = ""  # Why it is queued, is unreachable, or has ended.


class Job:
    """Reserved hosts with torch loaded. Get one from `serve` or `job_load`.

    As a context manager, it stops at the end of the block. Otherwise it outlives this process.
    """

    def __init__(self, path: str, record: JobRecord) -> None:
        self._path, self._record = path, record

    def __repr__(self) -> str:
        return f"<torchcrew.Job {self._record.name} ({self._record.scheduler}) at {self._path}>"

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def run_spmd(
        self, command: Sequence[str] | None = None, *, env: Mapping[str, str] | None = None
    ) -> RunResult:
        """Run the job's command on fresh ranks, with the code and environment as they are now.

        Args:
            command: another command list. The job's options apply, unless it has its own.
            env: variables to add to this process's environment.

        Raises RunFailed with the report if a rank fails. The job then stays ready.
        """
        refuse_while_importing("run_spmd")
        options = LaunchOptions() if command is None else app.read_command(command)
        _, spec = plan_run(self, options, _checked(env or {}))
        with connection(self, sync=True) as channel:
            return RunClient(channel, spec).result()

    def status(self) -> JobStatus:
        """What the job is doing now."""
        record = self._record
        known = partial(
            JobStatus, name=record.name, scheduler=record.scheduler, job_id=record.job_id or None
        )
        try:
            channel, live = connect(record)
        except DialError as error:
            state, detail = without_hub(record, error)
            return known(state, detail=detail)
        channel.close()
        return known(
            live.state,
            hosts=tuple(live.hosts),
            runs=live.runs,
            command=live.command or None,
            world_size=live.world_size,
            paused=tuple(live.paused),
            last_status=live.last_status,
        )

    def sync(self) -> int:
        """Copy changed files to the hosts that do not share the folder, and return their number.

        Each run does this by itself.
        """
        with connection(self) as channel:
            mirrored = request(channel, m.GetStatus(), m.HubStatus).mirrored
            return _sync(self._record, channel) if mirrored else 0

    def stop(self) -> None:
        """End any run and release the hosts. It does nothing to a job that has ended.

        Raises TorchcrewError, and keeps the job file, if the job may still be running.
        """
        from torchcrew.client.jobs.stop import stop

        refuse_while_importing("stop")
        try:
            stop(self._record)
        except TorchcrewError as error:
            raise TorchcrewError(f"cannot stop the job of {self._path}: {error}") from None
        job_file.remove(self._path, self._record)


def _checked(env: Mapping[str, str]) -> Mapping[str, str]:
    if not isinstance(env, Mapping):
        raise UsageError(f'env={env!r} must be a dict, such as {{"SEED": "1"}}')
    for name, value in env.items():
        is_name = isinstance(name, str) and name and "=" not in name
        if not is_name or value is None or "\0" in f"{name}{value}":
            raise UsageError(
                f"env cannot set {name!r} to {value!r}; give a variable's name and its text"
            )
    return env


def job_load(path: StrPath | None = None) -> Job:
    """The job that `serve` started, in this process or another. By default .torchcrew/job.json."""
    job = load(path)
    if (status := job.status()).state == "ended":
        raise _ended(job, status.detail)
    return job


def load(path: StrPath | None) -> Job:
    """Whether or not it still lives."""
    path = job_file.absolute(path)
    return Job(path, job_file.read(path))


def plan_run(
    job: Job, own: LaunchOptions, extra: Mapping[str, str]
) -> tuple[LaunchOptions, RunSpec]:
    options = app.run_options(job._record.argv, own)
    if not options.command:
        raise UsageError(
            "the job was served without a command; name one, as in: torchcrew run train.py"
        )
    cwd = plan.working_directory() if own.command else job._record.cwd
    env = environment(job, extra)
    spec = plan.run_spec(options, parse_command(options, cwd, env, say), cwd, env)
    plan.remark_on(options)
    if not options.dry_run:
        plan.open_logs(options, spec)
    return options, spec


def plan_call(job: Job, command: Command, size: int | None) -> RunSpec:
    options = app.run_options(job._record.argv, LaunchOptions(n=size))
    spec = plan.run_spec(options, command, plan.working_directory(), environment(job, {}))
    plan.open_logs(options, spec)
    return spec


def environment(job: Job, extra: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, **job._record.env, **{key: str(value) for key, value in extra.items()}}


@contextmanager
def connection(job: Job, *, sync: bool = False) -> Iterator[HubChannel]:
    try:
        channel, status = connect(job._record)
    except DialError as error:
        state, detail = without_hub(job._record, error)
        if state == "ended":
            raise _ended(job, detail) from None
        raise TorchcrewError(f"the job of {job._path} is {state}: {detail}") from None
    try:
        with closing(channel):
            if sync and status.mirrored:
                _sync(job._record, channel)
            yield channel
    except HubLost as lost:
        raise HubLost(lost.reason, job._record.host) from None


def _sync(record: JobRecord, channel: HubChannel) -> int:
    from torchcrew.client.jobs.sync import push

    return push(channel, record.project.root, record.sync_limit_mb) if record.project else 0


def without_hub(record: JobRecord, error: DialError) -> tuple[str, str]:
    """The state of a job whose hub cannot be used, and the reason."""
    if error.failure in (DialFailure.SILENT, DialFailure.OTHER_VERSION):
        return "unreachable", str(error)
    if not record.job_id:
        gone = error.failure is DialFailure.NO_HUB
        return ("ended", job_file.log_tail(record)) if gone else ("unreachable", str(error))
    from torchcrew.schedulers import batch

    if end := job_file.job_end(record):
        return "ended", f"the job ended because {end.reason}"
    state = batch.SCHEDULERS[record.scheduler].poll(record.job_id)
    if state.phase == "ended" or (state.phase == "waiting" and record.host):
        return "ended", job_file.log_tail(record) or f"{record.scheduler} says {state}"
    return ("queued", str(state)) if state.phase == "waiting" else ("starting", str(error))


def _ended(job: Job, detail: str) -> JobEnded:
    end = job_file.job_end(job._record)
    why = f" because {end.reason}" if end else f" ({detail})" if detail else ""
    return JobEnded(f"the job of {job._path} has ended{why}; start another with torchcrew serve")
