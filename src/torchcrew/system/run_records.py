"""The record of each run: one JSON file in the user's state folder, which outlasts the run."""

import os
import socket
import time
from contextlib import suppress

import msgspec
from msgspec import Struct

from torchcrew.system.files import write_whole
from torchcrew.system.folders import state_folder

VERSION = 1
MOST_KEPT = 500
ID_VARIABLE = "TORCHCREW_SUBMITTED_RUN"  # By which a batch job's launch finds submit's record.
_PRUNING_SLACK = 50
_LONGEST_QUEUE_SECONDS = 30 * 86400


class Process(Struct, frozen=True):
    """A process, told apart from any that gets its pid later, or after a reboot."""

    host: str
    pid: int
    start_time: str = msgspec.field(name="birth")

    @classmethod
    def this(cls) -> "Process":
        return cls(socket.gethostname(), os.getpid(), _start_time(os.getpid()))

    def is_alive(self) -> bool | None:
        """None if it is on another host."""
        return (
            _start_time(self.pid) == self.start_time if self.host == socket.gethostname() else None
        )


def _start_time(pid: int) -> str:
    """Empty if there is no such process. On Linux no change of the clock affects it."""
    if os.path.exists("/proc/self/stat"):
        with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b") ")[2].decode().split()
            with open("/proc/sys/kernel/random/boot_id") as boot:
                return "" if fields[0] == "Z" else f"{boot.read().strip()} {fields[19]}"
        return ""
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return "" if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
    return ""


class HubAddress(Struct, frozen=True):
    """Where a hub listens, and the batch job that it runs in, if any."""

    name: str
    host: str
    sockets: str
    scheduler: str = ""
    job_id: str = ""


class AttemptRecord(Struct):
    """One start of a run's ranks. A restart or a requeue makes another."""

    started: float
    hosts: list[str]
    world_size: int
    run_id: str = ""  # As its ranks know it, in TORCHELASTIC_RUN_ID.
    number: int = 0  # Its restart count.
    ended: float | None = None
    status: int | None = None
    report: str | None = None


class RunOutcome(Struct, frozen=True):
    """A run's exit status, with the reason if no report has it."""

    status: int
    reason: str = ""
    stopped: bool = False


class RunRecord(Struct, kw_only=True):
    """What was run, and how it ended. Its text is stored without secrets."""

    version: int = VERSION
    id: str
    command: list[str]
    cwd: str
    started: float
    commit: str | None = None
    dirty: bool | None = None
    launcher: Process | None = None  # None until a submitted job has started.
    hub: HubAddress | None = None
    scheduler: str | None = None  # Set with the next two for a submitted job,
    job_id: str | None = None
    log: str | None = None  # where this is otherwise the folder of the ranks' logs.
    first_job_id: str | None = None  # Under PBS, a requeue is another job.
    job_ended: bool = False  # The scheduler has said so, and need not be asked again.
    attempts: list[AttemptRecord] = []  # The latest ones.
    earlier_attempts: int = 0
    ended: float | None = None
    status: int | None = None
    stopped: bool = False  # By a signal from outside, and not by a failure.
    report: str | None = None  # Why it did not finish, or the stall that it is in.


def _path(run_id: str) -> str:
    return os.path.join(state_folder("runs"), f"{run_id}.json")


def write(record: RunRecord) -> None:
    """If it cannot be stored, as on a full disk, the earlier version stands."""
    with suppress(OSError):
        write_whole(_path(record.id), msgspec.json.encode(record) + b"\n", mode=0o600)


def last_written(run_id: str) -> float:
    """A live launcher writes its record again every so often, as a sign of life."""
    with suppress(OSError):
        return os.stat(_path(run_id)).st_mtime
    return 0.0


def read(run_id: str) -> RunRecord | None:
    """None for one that is missing, damaged, or of a later version."""
    with suppress(OSError, ValueError, msgspec.DecodeError), open(_path(run_id), "rb") as file:
        record = msgspec.json.decode(file.read(), type=RunRecord)
        return record if record.version <= VERSION else None
    return None


def read_all() -> list[RunRecord]:
    """Newest first."""
    with suppress(OSError):
        ids = [name[:-5] for name in os.listdir(state_folder("runs")) if name.endswith(".json")]
        return sorted(filter(None, map(read, ids)), key=lambda record: -record.started)
    return []


def remove(run_id: str) -> None:
    with suppress(OSError):
        os.unlink(_path(run_id))


def prune() -> None:
    """Keep the records that were written last, as live runs' are, and those of queued jobs."""
    with suppress(OSError):  # Another run may be pruning too.
        entries = list(os.scandir(state_folder("runs")))
        if len(entries) > MOST_KEPT + _PRUNING_SLACK:
            for entry in sorted(entries, key=lambda each: -each.stat().st_mtime)[MOST_KEPT:]:
                record = read(entry.name.removesuffix(".json"))
                is_recent = time.time() - entry.stat().st_mtime < _LONGEST_QUEUE_SECONDS
                if not (record and is_recent and not record.launcher and not record.job_ended):
                    os.unlink(entry.path)
