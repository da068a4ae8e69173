"""Keep a run's record up to date, on a thread, so that no file system or git can delay the run."""

import os
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import Command, RunSpec, unpack
from torchcrew.system import git, run_records
from torchcrew.system.run_records import AttemptRecord, HubAddress, Process, RunOutcome, RunRecord
from torchcrew.text import printable

SIGN_OF_LIFE_SECONDS = 30.0
CALL = "@parallelize"
_GIT_SECONDS, _WRITE_SECONDS = 2.0, 5.0  # The longest that each may hold up the end.
_SUBMISSION_SECONDS = 3.0
_MOST_ATTEMPTS = 20
_MOST_REPORT = 1 << 15
_STOP_REASONS = (
    NoticeCode.JOB_SIGNALLED,
    NoticeCode.LAUNCHER_SIGNALLED,
    NoticeCode.LIFTED_TIMEOUT,
    NoticeCode.NO_PROGRESS,
    NoticeCode.RUN_STOPPING,
    NoticeCode.JOB_STOPPING,
    NoticeCode.QUIT_FROM_DEBUGGER,
)


_Event = m.Started | m.Stalled | m.Failed | m.Notice | git.Revision | RunOutcome


def command_words(command: Command) -> list[str]:
    """As it was typed, less the interpreter."""
    if command.kind == "call":
        return [CALL, *command.args]
    return [*command.python_flags, *command.switch(), command.target, *command.args]


def new_record(run_id: str, words: Sequence[str], cwd: str, known: Sequence[str]) -> RunRecord:
    """`known` has the values of secret variables."""
    from torchcrew.redaction import redact_command

    command = redact_command(words, known)
    return RunRecord(id=run_id, command=command, cwd=printable(cwd), started=time.time())


def record_submission(
    run_id: str, words: Sequence[str], scheduler: str, job_id: str, log: str, is_array: bool
) -> None:
    """The job's launch goes on with this record, and notes the commit that it finds then."""

    def write() -> None:
        from torchcrew.redaction import secret_values

        begun = run_records.read(run_id)
        record = begun or new_record(run_id, words, os.getcwd(), secret_values())
        record.scheduler, record.job_id, record.log = scheduler, job_id, printable(log)
        record.first_job_id = job_id
        if is_array:
            record.report = "it is an array, and each of its tasks is a run of its own"
        run_records.write(record)

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    writer.join(_WRITE_SECONDS)


def _hubs_launcher_records_here(record: RunRecord, hub: str) -> bool:
    """With a launcher on each host and one home folder, the run needs only one record."""
    is_elsewhere = record.hub is not None and hub != record.hub.name and not record.job_id
    return is_elsewhere and hub.isalnum() and run_records.read(hub) is not None


class RunRecorder:
    """Writes one run's record, or goes on with the one that submit has begun under `run_id`."""

    def __init__(
        self, run_id: str, spec: RunSpec, hub: HubAddress | None, *, is_submitted: bool
    ) -> None:
        self._is_submitted = is_submitted
        self._events: queue.SimpleQueue[tuple[float, _Event] | None] = queue.SimpleQueue()
        self._secrets: list[str] = []
        self._stop_reason = ""
        self._is_duplicate = False
        self._git = threading.Thread(
            target=lambda: self.note(git.revision(spec.command.target, spec.cwd)), daemon=True
        )
        self._writer = threading.Thread(target=self._write, args=(run_id, spec, hub), daemon=True)
        for thread in (self._writer, self._git):
            thread.start()

    def note(self, event: _Event) -> None:
        self._events.put((time.time(), event))

    def close(self) -> None:
        self._git.join(_GIT_SECONDS)
        self._events.put(None)
        self._writer.join(_WRITE_SECONDS)

    def _write(self, run_id: str, spec: RunSpec, hub: HubAddress | None) -> None:
        # A job can start before submit has heard its id, and this would write over that.
        deadline = time.monotonic() + _SUBMISSION_SECONDS * self._is_submitted
        while time.monotonic() < deadline and not run_records.last_written(run_id):
            time.sleep(0.05)
        record = self._begin(run_id, spec, hub)
        run_records.write(record)
        run_records.prune()
        while True:
            with suppress(queue.Empty):
                if (item := self._events.get(timeout=SIGN_OF_LIFE_SECONDS)) is None:
                    return
                if not self._apply(record, *item):
                    continue
            if self._is_duplicate:
                run_records.remove(run_id)
            else:
                run_records.write(record)

    def _begin(self, run_id: str, spec: RunSpec, hub: HubAddress | None) -> RunRecord:
        from torchcrew.redaction import secret_values

        self._secrets = secret_values({**os.environ, **unpack(spec.env)})
        new = new_record(run_id, command_words(spec.command), spec.cwd, self._secrets)
        record = run_records.read(run_id) or new
        record.command, record.launcher, record.hub = new.command, Process.this(), hub
        record.ended = record.status = record.report = None
        record.stopped = record.job_ended = False
        record.log = record.log or spec.logs.directory
        if record.scheduler == "pbs":
            record.job_id = os.environ.get("PBS_JOBID", record.job_id)
        return record

    def _apply(self, record: RunRecord, now: float, event: _Event) -> bool:
        """Returns whether the record may have changed."""
        match event:
            case git.Revision():
                record.commit, record.dirty = event
            case m.Started():
                self._is_duplicate = _hubs_launcher_records_here(record, event.hub)
                size, run_id = sum(event.counts), self._clean(event.spec.run_id)
                record.attempts.append(AttemptRecord(now, event.hosts, size, run_id, event.attempt))
                record.earlier_attempts += len(record.attempts[:-_MOST_ATTEMPTS])
                del record.attempts[:-_MOST_ATTEMPTS]
                record.report = None
            case m.Stalled():
                record.report = self._clean(event.report.text)
            case m.Failed():
                record.report = self._clean(event.report.text)
                self._end_attempt(record, now, event.report.status)
            case m.Notice() if event.code is NoticeCode.MOVING_AGAIN:
                record.report = None
            case m.Notice():
                if event.code in _STOP_REASONS:
                    self._stop_reason = event.text
                return False
            case RunOutcome():
                self._is_duplicate &= event.stopped or not event.reason  # Else the hub was lost.
                reasons = self._clean(event.reason), record.report, self._stop_reason
                record.report = "\n".join(filter(None, reasons)) if event.status else None
                record.ended, record.status, record.stopped = now, event.status, event.stopped
                self._end_attempt(record, now, event.status)
        return True

    def _end_attempt(self, record: RunRecord, now: float, status: int) -> None:
        for attempt in record.attempts[-1:]:
            if attempt.ended is None:
                attempt.ended, attempt.status, attempt.report = now, status, record.report

    def _clean(self, text: str) -> str:
        from torchcrew.redaction import redact

        return redact(text, self._secrets)[:_MOST_REPORT]
