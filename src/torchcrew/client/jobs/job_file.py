"""The file through which any process of this user finds a served job. It holds the job's key."""

import fcntl
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import msgspec

from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol.spec import JobEnd, Keys, Project
from torchcrew.system.files import StrPath, write_whole
from torchcrew.system.folders import checked_root
from torchcrew.system.text_files import read_text

VERSION = 1
_LIMIT_MB = 4
DEFAULT_PATH = os.path.join(".torchcrew", "job.json")
_OUR_FOLDERS = (".torchcrew", ".monarch")
_START_ANOTHER = "start one with torchcrew serve"


class JobRecord(msgspec.Struct, kw_only=True):
    """The content of a job file."""

    version: int = VERSION
    name: str
    scheduler: Annotated[str, msgspec.Meta(pattern="^(local|ssh|slurm|pbs)$")]
    job_id: str = ""  # The scheduler's.
    host: str = ""  # The hub's. Empty while the job is queued.
    route: str = ""  # The way to the hub that worked first.
    # The hub's, which a terminal with another TORCHCREW_RUNTIME_DIR would not find.
    sockets: str = msgspec.field(default_factory=checked_root)
    log: str = ""
    cwd: str
    argv: list[str]  # The words of a launch.
    env: dict[str, str] = {}  # An AppDef's. The caller's own is never stored.
    keys: Keys | None = None
    project: Project | None = None
    sync_limit_mb: float = 0.0


class _AnyVersion(msgspec.Struct):
    """What every version of the job file has."""

    version: Annotated[int, msgspec.Meta(ge=1)]


def absolute(path: StrPath | None) -> str:
    return os.path.abspath(os.path.expanduser(DEFAULT_PATH if path is None else path))


def read(path: str) -> JobRecord:
    try:
        with open(path, "rb") as file:
            owner, data = os.fstat(file.fileno()).st_uid, read_text(file, _LIMIT_MB)
    except FileNotFoundError:
        raise UsageError(
            f"there is no job file {path}; {_START_ANOTHER}. A launch, or a job from torchcrew "
            "submit, has none: torchcrew runs lists those"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot read the job file {path}: {error.strerror}") from None
    if owner != os.getuid():  # It would be given this user's environment.
        raise UsageError(f"the job file {path} belongs to another user; name a path of your own")
    try:
        version = msgspec.json.decode(data, type=_AnyVersion).version
        if version > VERSION:
            raise UsageError(
                f"the job file {path} has format {version}, and this torchcrew reads up to "
                f"{VERSION}; upgrade torchcrew"
            )
        return msgspec.json.decode(data, type=JobRecord)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(
            f"{path} is damaged, or is no job file ({error}). Remove it, and {_START_ANOTHER}. "
            "A job that it named ends at its idle timeout"
        ) from None


def write(path: str, record: JobRecord) -> None:
    text = msgspec.json.format(msgspec.json.encode(record)) + b"\n"
    try:
        write_whole(path, text, mode=0o600, durable=True)
    except OSError as error:
        raise TorchcrewError(f"cannot write the job file {path}: {error.strerror}") from None


def remove(path: str, record: JobRecord) -> None:
    """Remove what a job has left, but not the file of a later job at the same path."""
    with suppress(TorchcrewError, OSError):
        if read(path).name == record.name:
            os.unlink(path)
    if record.project and record.name in record.project.marker:
        with suppress(OSError):
            os.unlink(os.path.join(record.project.root, record.project.marker))
    if record.name in os.path.basename(record.log):  # Otherwise the user has named it.
        with suppress(OSError):
            os.unlink(record.log)


def log_tail(record: JobRecord, lines: int = 1) -> str:
    """The last lines of the hub's log, as text for the user."""
    shown = [
        f"the job ended because {end.reason}" if (end := _job_end(line)) else line
        for line in _log_lines(record)[-lines:]
    ]
    return "\n".join(shown).removeprefix("torchcrew: ")


def job_end(record: JobRecord) -> JobEnd | None:
    """None unless the job's hub has ended in good order, and has stored why."""
    ends = filter(None, map(_job_end, _log_lines(record)))
    return next((end for end in ends if end.job == record.name), None)


def _log_lines(record: JobRecord) -> list[str]:
    with suppress(OSError), open(record.log, errors="replace") as log:
        last = "".join(deque(log, maxlen=100))  # A scheduler may add lines after ours.
        return last.strip().splitlines()
    return []


def _job_end(line: str) -> JobEnd | None:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(line, type=JobEnd)
    return None


def make_ignored_folder(folder: str) -> None:
    """Ours are hidden from git. Any other that exists is the user's, to track or not."""
    if not os.path.isdir(folder) or os.path.basename(folder) in _OUR_FOLDERS:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with suppress(FileExistsError), open(os.path.join(folder, ".gitignore"), "x") as file:
            file.write("*\n")


@contextmanager
def claimed(path: str) -> Iterator[None]:
    """Held while a job is being started, so that two at once cannot overwrite each other's file."""
    lock = f"{path}.lock"
    try:
        make_ignored_folder(os.path.dirname(path))
        descriptor = os.open(lock, os.O_WRONLY | os.O_CREAT, 0o600)
    except OSError as error:
        raise UsageError(f"cannot write the job file {path}: {error.strerror}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise UsageError(f"another process is starting a job at {path}; wait for it") from None
    except OSError:  # Some parallel file systems have no locks.
        pass
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(lock)
        os.close(descriptor)
