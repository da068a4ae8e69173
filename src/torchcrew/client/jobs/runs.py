"""This user's runs: find one by its id, tell whether it lives, reach it and stop it."""

import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Literal, NamedTuple

from msgspec.structs import replace

from torchcrew.client.hub import dial_socket, request
from torchcrew.client.jobs.job_file import JobRecord
from torchcrew.client.jobs.routes import DialError, connect
from torchcrew.client.jobs.submit import next_job
from torchcrew.client.jobs.submitted import recover_outputs
from torchcrew.client.recorder import CALL, SIGN_OF_LIFE_SECONDS
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import HubChannel
from torchcrew.protocol.errors import HubLost, HubSilent, VersionMismatch
from torchcrew.schedulers import batch
from torchcrew.schedulers.request import BatchState
from torchcrew.system import run_records
from torchcrew.system.folders import checked_root, socket_path
from torchcrew.system.run_records import HubAddress, RunRecord
from torchcrew.text import some

State = Literal["queued", "running", "unknown", "finished", "failed", "stopped", "lost", "ended"]

_SILENT_SECONDS = 5 * SIGN_OF_LIFE_SECONDS  # A shared file system may show a write a minute late.
_EXIT_SECONDS = 40.0
_RECORD_SECONDS = 5.0
_MOST_POLLS_AT_ONCE = 8


class KnownRun(NamedTuple):
    """A record, and the state that its run is in now."""

    record: RunRecord
    state: State

    @property
    def may_live(self) -> bool:
        return self.state in ("queued", "running", "unknown")


def all_runs() -> list[KnownRun]:
    """Newest first. Live runs on this host are among them even if they could store no record."""
    with ThreadPoolExecutor(_MOST_POLLS_AT_ONCE) as pool:
        runs = list(pool.map(look_at, run_records.read_all()))
    known = {run.record.hub.name for run in runs if run.may_live and run.record.hub}
    return [*_on_local_hubs(lambda name: name not in known), *runs]


def recorded(name: str) -> KnownRun | None:
    """The run whose id starts with `name`, or the latest that was submitted as that job."""
    records = run_records.read_all()
    jobs = [each for each in records if name in _job_names(each)]
    found = jobs[:1] or [each for each in records if each.id.startswith(name)]
    if len(found) > 1:
        raise UsageError(f"{name} is the start of several ids: {some(each.id for each in found)}")
    return look_at(found[0]) if found else None


def _job_names(record: RunRecord) -> set[str]:
    """With and without the server's name, which PBS adds."""
    ids = set(filter(None, (record.job_id, record.first_job_id, next_job(record))))
    return ids | {each.partition(".")[0] for each in ids}


def find(name: str) -> KnownRun:
    if name and (run := recorded(name)):
        return run
    if name and len(live := list(_on_local_hubs(lambda each: each.startswith(name)))) == 1:
        return live[0]
    raise UsageError(f"no run has the id {name!r}; torchcrew runs lists them")


def _on_local_hubs(wanted: Callable[[str], bool]) -> Iterator[KnownRun]:
    root, host = checked_root(), socket.gethostname()
    for name in filter(wanted, sorted(os.listdir(root))):
        if channel := dial_socket(socket_path(name)):
            with closing(channel), suppress(HubLost, VersionMismatch, OSError):
                status = request(channel, m.GetStatus(), m.HubStatus, timeout=5)
                if status.state == "running":
                    started = os.stat(socket_path(name)).st_mtime
                    words = status.command.split()
                    record = RunRecord(id=name, command=words, cwd="", started=started)
                    record.hub = HubAddress(name, host, root)
                    record.attempts = [
                        run_records.AttemptRecord(started, status.hosts, status.world_size)
                    ]
                    yield KnownRun(record, "running")


def look_at(record: RunRecord) -> KnownRun:
    """A launcher that was killed could not say so, and a job may be in the queue again."""
    lives = record.launcher.is_alive() if record.launcher and record.ended is None else False
    seen = run_records.last_written(record.id)
    if lives or (lives is None and time.time() - seen < _SILENT_SECONDS):
        return KnownRun(record, "running")
    may_return = record.job_id and (record.ended is None or record.stopped)
    job = _job_state(record) if may_return or lives is None else None
    if later := next_job(record):  # After the poll, as a job names the next before it ends.
        return look_at(replace(record, job_id=later))
    if may_return and job and (state := _in_job(record, job, is_silent=lives is None)):
        note = f"job {record.job_id} is {job}"
        return KnownRun(replace(record, ended=None, status=None, report=note), state)
    if record.ended is None:
        record = run_records.read(record.id) or record  # It may have ended a moment ago.
    has_ended = record.job_ended or bool(job and job.phase == "ended")
    if record.ended is None and lives is None and not has_ended:
        since = time.strftime("%Y-%m-%d %H:%M", time.localtime(seen))
        note = f"its launcher on another host has shown no sign of life since {since}"
        return KnownRun(replace(record, report=note), "unknown")
    if record.ended is None:
        record = replace(record, ended=seen, report=_without_ending(record, job))
        if job and job.phase == "ended" and (owner := record if record.job_id else record.hub):
            recover_outputs(record.cwd, f"{owner.scheduler} {owner.job_id}")
    if job and job.phase == "ended" and time.time() - seen > _SILENT_SECONDS:
        run_records.write(replace(record, job_ended=True))
    if record.status is None:
        return KnownRun(record, "lost" if record.hub else "ended")
    return KnownRun(
        record, "stopped" if record.stopped else "failed" if record.status else "finished"
    )


def _in_job(record: RunRecord, job: BatchState, *, is_silent: bool) -> State | None:
    """The state of a submitted run whose launcher is not seen to run, unless it has ended."""
    if job.phase == "waiting":
        return "queued"
    if job.phase == "running" and not is_silent:  # In its setup lines, or about to be requeued.
        return "running"
    return "unknown" if job.phase == "unknown" and not record.launcher else None


def _job_state(record: RunRecord) -> BatchState | None:
    job = record if record.job_id else record.hub
    if not (job and job.scheduler and job.job_id) or record.job_ended:
        return None
    return batch.SCHEDULERS[job.scheduler].poll(job.job_id)


def _without_ending(record: RunRecord, job: BatchState | None) -> str:
    if record.hub:
        why = "its launcher left no ending: it was killed, its host went down, or the disk was full"
    elif record.launcher:
        why = "it was handed to another launcher, so its exit status is not known"
    else:
        why = "" if record.report else "the job ended before its launch began; see its log"
    lines = why, job and job.phase == "ended" and f"the job is {job}", record.report
    return "\n".join(line for line in lines if line)


def _as_job(record: RunRecord) -> JobRecord:
    hub = record.hub
    assert hub
    return JobRecord(
        name=hub.name,
        scheduler=hub.scheduler or "local",
        job_id=hub.job_id,
        host=hub.host,
        sockets=hub.sockets,
        cwd=record.cwd,
        argv=[],
    )


@contextmanager
def connection(run: KnownRun) -> Iterator[tuple[m.HubStatus, HubChannel]]:
    """To the hub of a live run, on this host or through ssh or srun."""
    record = run.record
    if run.state not in ("running", "unknown"):
        state = "is queued" if run.may_live else "has ended"
        raise TorchcrewError(f"run {record.id} {state}; see torchcrew runs {record.id}")
    if not record.hub:
        why = "another launcher runs it" if record.launcher else "its launch has yet to begin"
        raise TorchcrewError(f"run {record.id} cannot be reached: {why}")
    try:
        channel, status = connect(_as_job(record))
    except DialError as error:
        raise TorchcrewError(f"run {record.id} cannot be reached: {error}") from None
    with closing(channel):
        if record.launcher and status.record_id not in ("", record.id):
            raise TorchcrewError(
                f"run {record.id} is not on its served job, whose latest run is {status.record_id}"
            )
        yield status, channel


def stop(run: KnownRun) -> None:
    """End a run as SIGTERM does, and a submitted one's job. A served job stays."""
    from torchcrew.client.jobs.stop import cancel

    record = run.record
    if record.scheduler and record.job_id:
        cancel(
            JobRecord(name="", scheduler=record.scheduler, job_id=record.job_id, cwd="", argv=[])
        )
        later = look_at(run_records.read(record.id) or record)
        if later.may_live and later.record.job_id != record.job_id:  # It had just been requeued.
            stop(later)
        return
    try:
        _stop_through_hub(run)
    except TorchcrewError:
        launcher = record.launcher
        if not (launcher and launcher.is_alive()) or record.command[0] == CALL:
            raise  # The caller of a function, such as a notebook, is not ours to end.
        with suppress(ProcessLookupError):
            for number in (signal.SIGTERM, signal.SIGCONT):
                os.kill(launcher.pid, number)
        if not _await_end(record, _EXIT_SECONDS):
            raise TorchcrewError(
                f"run {record.id} still lives {_EXIT_SECONDS:.0f} s after SIGTERM. Its ranks may "
                f"be saving; if not, run: kill -9 {launcher.pid}"
            ) from None
    _await_end(record, _RECORD_SECONDS)


def _stop_through_hub(run: KnownRun) -> None:
    with connection(run) as (status, channel):
        try:
            channel.send(m.Shutdown(run_only=True))
            # While the hub answers, the ranks have their time to save.
            while (now := request(channel, m.GetStatus(), m.HubStatus)).command:
                if now.runs != status.runs:
                    return
                time.sleep(0.1)
        except HubSilent:
            raise
        except HubLost:  # A launch's hub ends with its run, unless only our way to it is lost.
            if not _await_end(run.record, _RECORD_SECONDS):
                with suppress(DialError), closing(connect(_as_job(run.record))[0]):
                    raise


def _await_end(record: RunRecord, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while record.launcher and record.launcher.is_alive() is not False:
        if (run_records.read(record.id) or record).ended:
            break
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
