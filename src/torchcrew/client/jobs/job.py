"""A served job, as any process of its user sees it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from torchcrew.client.hub import HubLost, request
from torchcrew.client.jobs import job_file
from torchcrew.client.jobs.job_file import Record, StrPath
from torchcrew.client.jobs.routes import Dialer
from torchcrew.client.options import app, plan
from torchcrew.client.options.command import parse_command
from torchcrew.client.options.launch import LaunchOptions
from torchcrew.client.run import Run, RunResult
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.calls import refuse_while_importing
from torchcrew.protocol.channel import Closed, HubChannel
from torchcrew.protocol.spec import Command, RunSpec
from torchcrew.text import say


class JobEnded(TorchcrewError):
    """The job has been stopped, or has reached its idle timeout or its time limit."""


@dataclass(frozen=True)
class JobStatus:
    """`state` is "queued", "starting", "ready", "running", "unreachable" or "ended"."""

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

    def __init__(self, path: str, record: Record) -> None:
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
            return Run(channel, spec).result()

    def status(self) -> JobStatus:
        """What the job is doing now."""
        record = self._record
        known = {
            "name": record.name,
            "scheduler": record.scheduler,
            "job_id": record.job_id or None,
        }
        dialer = Dialer(record)
        if channel := dialer.connect():
            with closing(channel), suppress(HubLost):
                live = request(channel, m.GetStatus(), m.Status)
                return JobStatus(
                    live.state,
                    **known,  # type: ignore[arg-type]
                    hosts=tuple(live.hosts),
                    runs=live.runs,
                    command=live.command or None,
                    world_size=live.world_size,
                    paused=tuple(live.paused),
                    last_status=live.last_status,
                )
        if channel and (channel := dialer.connect()):  # It has not just ended, so it must be kept.
            channel.close()
            state, detail = "unreachable", f"its hub on {record.host} listens, but does not answer"
        else:
            state, detail = without_hub(record, dialer)
        return JobStatus(state, **known, detail=detail)  # type: ignore[arg-type]

    def sync(self) -> int:
        """Copy changed files to the hosts that do not share the folder, and return their number.

        Each run does this by itself.
        """
        with connection(self) as channel:
            return _sync(self._record, channel)

    def stop(self) -> None:
        """End any run and release the hosts. It does nothing to a job that has ended."""
        refuse_while_importing("stop")
        record = self._record
        dialer = Dialer(record)
        if channel := dialer.connect():
            with closing(channel), suppress(Closed):
                channel.send(m.Shutdown())
                while True:  # Until the hub has gone. Ranks have their time to save.
                    channel.receive()
        elif not record.job_id and (found := without_hub(record, dialer))[0] != "ended":
            raise TorchcrewError(f"cannot stop the job: {found[1]}")
        if record.job_id:
            from torchcrew.schedulers import batch

            batch.cancel(record.scheduler, record.job_id)
        job_file.remove(self._path, record)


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
    dialer = Dialer(job._record)
    channel = dialer.connect()
    if channel is None:
        state, detail = without_hub(job._record, dialer)
        if state == "ended":
            raise _ended(job, detail)
        raise TorchcrewError(f"the job of {job._path} is {state}: {detail}")
    try:
        with closing(channel):
            if sync:
                _sync(job._record, channel)
            yield channel
    except HubLost as lost:
        raise HubLost(lost.reason, job._record.host) from None


def _sync(record: Record, channel: HubChannel) -> int:
    if record.project is None or not request(channel, m.GetStatus(), m.Status).mirrored:
        return 0
    from torchcrew.client.jobs.sync import push

    return push(channel, record.project.root, record.sync_limit_mb)


def without_hub(record: Record, dialer: Dialer) -> tuple[str, str]:
    """The state of a job whose hub does not answer, and the reason."""
    tried = "; ".join(f"{way}: {why}" for way, why in dialer.complaints.items())
    unreachable = f"its hub on {record.host} does not answer" + (f" ({tried})" if tried else "")
    if not record.job_id:
        gone = not tried or "no hub listens" in tried
        return ("ended", last_words(record)) if gone else ("starting", unreachable)
    from torchcrew.schedulers import batch

    state = batch.SCHEDULERS[record.scheduler].poll(record.job_id)
    words = last_words(record)
    if (
        state.phase == "ended"
        or "the job ended because" in words
        or (state.phase == "waiting" and record.host)
    ):
        return "ended", words or f"{record.scheduler} says {state}"
    return ("queued", str(state)) if state.phase == "waiting" else ("starting", unreachable)


def last_words(record: Record, lines: int = 1) -> str:
    with suppress(OSError), open(record.log, errors="replace") as log:
        return "\n".join(log.read().strip().splitlines()[-lines:]).removeprefix("torchcrew: ")
    return ""


def _ended(job: Job, detail: str) -> JobEnded:
    why = detail.removeprefix("the job ended")
    why = why if why != detail else f" ({detail})" if detail else ""
    return JobEnded(f"the job of {job._path} has ended{why}; start another with torchcrew serve")
