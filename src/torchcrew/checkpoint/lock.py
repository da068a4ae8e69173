"""The lock that keeps a second live run from saving into a directory.

The operating system holds it for the process, so it ends with the process, however that ends.
On a file system without locks, the holder shows that it lives by touching the file.
"""

import _thread
import contextlib
import fcntl
import io
import os
import socket
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from torchcrew.checkpoint.failures import CheckpointError

NAME = ".torchcrew-lock"
_WAIT_SECONDS = 2.0  # For a run that is just exiting.
_TOUCH_SECONDS, _TOUCHES_AWAITED = 2.0, 3
# The variables that name a run, and those that count its attempts.
_ATTEMPTS = {
    "TORCHELASTIC_RUN_ID": "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID": "SLURM_RESTART_COUNT",
}


class _Holder(msgspec.Struct):
    """The content of the lock file."""

    process: str = ""
    attempts: dict[str, int] = {}
    touches: bool = False

    def follows(self, other: "_Holder") -> bool:
        return any(count > other.attempts.get(run, count) for run, count in self.attempts.items())


class FolderLock:
    """Held from `acquire` until nothing refers to it."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / NAME
        self._file: io.FileIO | None = None
        self._touches = False  # In place of a lock.
        self._found = self._holder()
        self.has_saved = False  # Set on every rank, of which one holds the lock for all.

    def acquire(self) -> bool:
        """Raise if another run holds it. Return False if the file system cannot lock."""
        self.check_attempt()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + _WAIT_SECONDS
        while not self._is_held():
            try:
                self._lock()
                break
            except BlockingIOError:
                self._wait_for_holder(deadline)
            except OSError:
                self._refuse_if_touched()
                self._begin_touching()
                return False
        return not self._touches

    def check_attempt(self) -> None:
        """Raise if the run has gone on without this process, as when its host was cut off."""
        holder = self._holder()
        if holder != self._found and holder.follows(_this_process()):
            raise CheckpointError(
                f"a later attempt of this run has saved there, from {holder.process}, "
                "so this one must not"
            )

    def release(self) -> None:
        file, touched, self._file, self._touches = self._file, self._touches, None, False
        if file:
            try:  # The modules that it could use may be gone at exit.
                with file:
                    if touched:  # So that the next run need not wait for a touch.
                        file.truncate(0)
            except OSError:
                pass

    __del__ = release

    def _is_held(self) -> bool:
        """It is lost if the directory was removed, or a later attempt has taken over."""
        try:
            found = self._path.stat()
            return bool(self._file and os.path.samestat(os.fstat(self._file.fileno()), found))
        except OSError:
            return False

    def _lock(self) -> None:
        self.release()
        self._file = io.FileIO(self._path, "a")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.release()
            raise
        with contextlib.suppress(OSError):  # A full disk is for the save to report.
            self._file.truncate(0)
            self._file.write(msgspec.json.encode(_this_process()))

    def _refuse_if_touched(self) -> None:
        holder = self._holder()
        if holder.touches and not _this_process().follows(holder):
            with contextlib.suppress(OSError):
                first = _last_touch(self._path)
                for _ in range(_TOUCHES_AWAITED):
                    time.sleep(_TOUCH_SECONDS)
                    if _last_touch(self._path) != first and self._holder().touches:
                        raise self._refusal(holder)

    def _begin_touching(self) -> None:
        with contextlib.suppress(OSError):  # The save reports what is wrong with the folder.
            self._path.unlink(missing_ok=True)  # So an earlier holder sees that it has lost it.
            self._file, self._touches = io.FileIO(self._path, "a"), True
            self._file.write(msgspec.json.encode(replace(_this_process(), touches=True)))
            os.fsync(self._file)
            _thread.start_new_thread(_touch_until_closed, (self._file, os.dup(self._file.fileno())))

    def _holder(self) -> _Holder:
        """The latest, whether or not it still lives."""
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=_Holder)
        except (OSError, msgspec.DecodeError):
            return _Holder("a process")

    def _wait_for_holder(self, deadline: float) -> None:
        holder = self._holder()
        if _this_process().follows(holder):  # Its host may be cut off, and not yet know.
            self._path.unlink(missing_ok=True)
        elif time.monotonic() > deadline:
            raise self._refusal(holder) from None
        time.sleep(0.05)

    def _refusal(self, holder: _Holder) -> CheckpointError:
        return CheckpointError(
            f"another run is saving there, from {holder.process}. Give each run a directory "
            f"of its own, or end the other one first. If its host is down, remove {self._path}"
        )


def _touch_until_closed(file: io.FileIO, duplicate: int) -> None:
    """Through a descriptor of its own, since the file's may be another file's by the call."""
    while not file.closed:
        with contextlib.suppress(OSError):
            os.utime(duplicate)
        time.sleep(_TOUCH_SECONDS)
    os.close(duplicate)


def _last_touch(path: Path) -> int:
    with path.open("rb") as file:  # NFS then asks its server.
        return os.fstat(file.fileno()).st_mtime_ns


def _this_process() -> _Holder:
    attempts = {
        f"{run}={os.environ[run]}": int(os.environ.get(count) or 0)
        for run, count in _ATTEMPTS.items()
        if os.environ.get(run, "none") != "none"  # torchrun's word for a run without a name.
    }
    return _Holder(f"process {os.getpid()} on {socket.gethostname()}", attempts)


_locks: "weakref.WeakValueDictionary[Path, FolderLock]" = weakref.WeakValueDictionary()


def lock_of(directory: Path) -> FolderLock:
    """The Checkpointers of one process share it."""
    return _locks.get(directory) or _locks.setdefault(directory, FolderLock(directory))


@contextlib.contextmanager
def released_locks() -> Iterator[None]:
    """Give up this process's locks for a while."""
    held = [(lock, lock._touches) for lock in list(_locks.values()) if lock._is_held()]
    for lock in list(_locks.values()):
        lock.release()
    try:
        yield
    finally:
        for lock, touched in held:
            with contextlib.suppress(OSError):  # The next save tries again, and reports it.
                lock._begin_touching() if touched else lock._lock()


def _release_in_fork() -> None:
    for lock in list(_locks.values()):
        lock._touches = False  # The parent goes on.
        lock.release()


# A fork shares the lock, and a loader's worker may outlive a killed rank.
os.register_at_fork(after_in_child=_release_in_fork)
