"""Where a run's rows are kept: its directory, with nothing overwritten, or a temporary file."""

import errno
import fcntl
import itertools
import os
import tempfile
import weakref
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.metrics import formats
from torchcrew.metrics.formats import AttemptInfo, RunInfo, read_lines
from torchcrew.metrics.run import LoggedRun, parse
from torchcrew.system.files import replacing
from torchcrew.system.working_copy import write_through
from torchcrew.text import say, say_once


class Mark(NamedTuple):
    """The length and checksum of a run's rows so far. It tells them from any other run's."""

    size: int = 0
    crc: int = 0

    def after(self, data: bytes) -> "Mark":
        return Mark(self.size + len(data), zlib.crc32(data, self.crc))


def _begins_with(path: Path, mark: Mark) -> bool:
    found = Mark()
    try:
        for line in read_lines(path, mark.size):
            found = found.after(line)
    except (OSError, UsageError):
        return False
    return found == mark


def _run_info(directory: Path) -> RunInfo:
    """Training does not end over a description that cannot be read."""
    try:
        return formats.read_run_info(directory)
    except UsageError as error:
        say_once(f"{error.cause}, so the run goes on without it")
        return RunInfo()


class Spool:
    """A temporary file for the rows of a History that has no directory."""

    def __init__(self, data: bytes = b"") -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.append(data)

    def __reduce__(self) -> tuple[Any, ...]:
        self._file.seek(0)
        return Spool, (self._file.read(),)

    def append(self, data: bytes) -> None:
        self._file.seek(0, os.SEEK_END)
        self._file.write(data)
        self._file.flush()  # Or a fork that exits would write it a second time.

    def read(self) -> LoggedRun:
        self._file.seek(0)
        return parse(self._file, "the history")


class Directory:
    """A run's directory. Every rank follows `mark` and may read; rank 0 alone writes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or path == "":
            raise UsageError(f'History needs a directory such as "runs/first", not {path!r}')
        # The script may change directory later.
        self.path = write_through(Path(path).expanduser().absolute())
        self.mark = Mark()
        self._origin: Path | None = None  # Where a restored run was kept when it was saved.
        self._lock: IO[bytes] | None = None
        self._inode: int | None = None  # That of metrics.jsonl, while it is ours to add to.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_inode": None}  # A copy claims the files anew.

    def check(self) -> None:
        """Refuse a path that cannot be a directory now, and not at the first flush."""
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not nearest.is_dir():
            raise UsageError(f"{nearest} is a file, so History cannot write to {self.path}")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UsageError(f"{nearest} is not writable: give History another directory")

    def rewind(self, mark: Mark, origin: str | None) -> None:
        """Go back to a checkpoint. The files change only when there is something to add."""
        self.mark, self._origin, self._inode = mark, Path(origin) if origin else None, None

    def read(self) -> LoggedRun:
        if not self.mark.size:
            return parse([], self.path)
        source = self._find()
        if source is None:
            raise TorchcrewError(
                f"this run's rows are not in {self.path}: on hosts that share no file system, "
                "read the history on rank 0, or use what flush() returns"
            )
        return parse(read_lines(source / formats.ROWS, self.mark.size), source / formats.ROWS)

    def append(self, data: bytes, run_id: str, attempt: AttemptInfo) -> None:
        if not self._is_ours():
            self._claim(run_id, attempt)
        with (self.path / formats.ROWS).open("ab") as file:
            file.write(data)
        self.mark = self.mark.after(data)

    def sync(self) -> None:
        """Put the rows on disk, so that they last as long as a checkpoint that refers to them."""
        if self._is_ours():
            with (self.path / formats.ROWS).open("ab") as file:
                os.fsync(file.fileno())

    def finish(self, *, whole: bool) -> None:
        info = _run_info(self.path)
        info.finished = whole
        formats.write_run_info(self.path, info)
        self._inode = None
        if self._lock:
            self._lock.close()
            self._lock = None

    def _is_ours(self) -> bool:
        """False also after a write that failed halfway, or a later History in this process."""
        try:
            status = (self.path / formats.ROWS).stat()
        except FileNotFoundError:
            return False
        return (status.st_ino, status.st_size) == (self._inode, self.mark.size)

    def _find(self) -> Path | None:
        """The folder whose rows begin with this run's."""
        for root in filter(None, (self.path, self._origin)):
            for folder in itertools.chain([root], root.glob(f"{formats.EARLIER}/*")):
                if _begins_with(folder / formats.ROWS, self.mark):
                    return folder
        return None

    def _holds(self, run_id: str) -> bool:
        return (self.path / formats.ROWS).exists() and _run_info(self.path).id == run_id

    def _claim(self, run_id: str, attempt: AttemptInfo) -> None:
        """Make metrics.jsonl hold this run's rows up to the mark, and nothing else."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._take_lock()
        source = self._find() if self.mark.size else None
        if self.mark.size and source is None:
            say(f"the earlier rows of this run are not in {self.path}, so it starts from here")
            self.mark = Mark()
        elif not self.mark.size and self._holds(run_id):  # Saved before its first flush.
            source = self.path
        attempts = _run_info(source).attempts if source else []
        if source != self.path or (self.path / formats.ROWS).stat().st_size != self.mark.size:
            self._start_from(source)
        attempts = [earlier for earlier in attempts if earlier.started != attempt.started]
        formats.write_run_info(self.path, RunInfo(id=run_id, attempts=[*attempts, attempt]))
        self._inode = (self.path / formats.ROWS).stat().st_ino

    def _start_from(self, source: Path | None) -> None:
        with replacing(self.path / formats.ROWS) as draft:
            with draft.open("wb") as file:
                file.writelines(read_lines(source / formats.ROWS, self.mark.size) if source else [])
            self._set_aside(resuming=source == self.path)

    def _set_aside(self, resuming: bool) -> None:
        names = [formats.RUN_INFO, formats.CSV, formats.PAGE, formats.PLOTS]
        names += [formats.ENDINGS, formats.ROWS]
        if not resuming and (self.path / formats.RUN_INFO).exists():
            names.insert(0, formats.TENSORBOARD)
        present = [name for name in names if os.path.lexists(self.path / name)]
        if not present:
            return
        folders = (self.path / formats.EARLIER / str(number) for number in itertools.count(1))
        folder = next(folder for folder in folders if not os.path.lexists(folder))
        folder.mkdir(parents=True)
        for name in present:
            (self.path / name).rename(folder / name)
        if resuming:
            say(f"the history continues from the checkpoint; the rows after it stay in {folder}")
        else:
            say(f"{self.path} held another run, which is now in {folder}")

    def _take_lock(self) -> None:
        if self._lock:
            return
        file = (self.path / formats.LOCK).open("ab")
        try:
            # Unlike flock, this kind is not inherited by loader workers, which may outlive us.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Any other: a file system without.
                file.close()
                raise UsageError(
                    f"a live run is writing to {self.path}: give each run a directory of its own"
                ) from None
        self._lock = file
        weakref.finalize(self, file.close)
