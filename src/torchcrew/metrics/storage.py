"""Keep a run's rows: in its directory without overwriting anything, or in a temporary file."""

import errno
import fcntl
import itertools
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.metrics import layout
from torchcrew.metrics.layout import Attempt, Manifest
from torchcrew.metrics.run import Run, parse, read_lines
from torchcrew.text import say


class Mark(NamedTuple):
    """The length and checksum of a run's rows so far. It tells them from any other run's."""

    size: int = 0
    crc: int = 0

    def after(self, data: bytes) -> "Mark":
        return Mark(self.size + len(data), zlib.crc32(data, self.crc))


def _chunks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(min(size, 1 << 20)):
            size -= len(chunk)
            yield chunk


def _begins_with(path: Path, mark: Mark) -> bool:
    found = Mark()
    try:
        for chunk in _chunks(path, mark.size):
            found = found.after(chunk)
    except OSError:
        return False
    return found == mark


class Spool:
    """The rows of a History with no directory. They stay out of memory all the same."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> None:
        self._file.seek(0, os.SEEK_END)
        self._file.write(data)
        self._file.flush()  # Or a fork that exits would write it a second time.

    def read(self) -> Run:
        self._file.seek(0)
        return parse(self._file, "the history")


class Directory:
    """A run's directory. Every rank follows `mark` and may read; rank 0 alone writes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or path == "":
            raise UsageError(f'History needs a directory such as "runs/first", not {path!r}')
        self.path = Path(path).expanduser().absolute()  # The script may change directory later.
        self.mark = Mark()
        self._origin: Path | None = None  # Where a restored run was kept when it was saved.
        self._lock: IO[bytes] | None = None
        self._inode: int | None = None  # That of metrics.jsonl, while it is ours to add to.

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

    def read(self) -> Run:
        if not self.mark.size:
            return parse([], self.path)
        source = self._find()
        if source is None:
            raise TorchcrewError(
                f"this run's rows are not in {self.path}: on hosts that share no file system, "
                "read the history on rank 0, or use what flush() returns"
            )
        return parse(read_lines(source / layout.ROWS, self.mark.size), source / layout.ROWS)

    def append(self, data: bytes, run_id: str, attempt: Attempt) -> None:
        if not self._is_ours():
            self._claim(run_id, attempt)
        with (self.path / layout.ROWS).open("ab") as file:
            file.write(data)
        self.mark = self.mark.after(data)

    def sync(self) -> None:
        """Put the rows on disk, so that they last as long as a checkpoint that refers to them."""
        if self._is_ours():
            with (self.path / layout.ROWS).open("ab") as file:
                os.fsync(file.fileno())

    def finish(self) -> None:
        manifest = layout.read_manifest(self.path)
        manifest.finished = True
        layout.write_manifest(self.path, manifest)
        self._inode = None
        if self._lock:
            self._lock.close()
            self._lock = None

    def _is_ours(self) -> bool:
        """False also after a write that failed halfway, or a later History in this process."""
        try:
            status = (self.path / layout.ROWS).stat()
        except FileNotFoundError:
            return False
        return (status.st_ino, status.st_size) == (self._inode, self.mark.size)

    def _find(self) -> Path | None:
        """The folder whose rows begin with this run's."""
        for root in filter(None, (self.path, self._origin)):
            for folder in itertools.chain([root], root.glob(f"{layout.EARLIER}/*")):
                if _begins_with(folder / layout.ROWS, self.mark):
                    return folder
        return None

    def _holds(self, run_id: str) -> bool:
        return (self.path / layout.ROWS).exists() and layout.read_manifest(self.path).id == run_id

    def _claim(self, run_id: str, attempt: Attempt) -> None:
        """Make metrics.jsonl hold this run's rows up to the mark, and nothing else."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._take_lock()
        source = self._find() if self.mark.size else None
        if self.mark.size and source is None:
            say(f"the earlier rows of this run are not in {self.path}, so it starts from here")
            self.mark = Mark()
        elif not self.mark.size and self._holds(run_id):  # Saved before its first flush.
            source = self.path
        attempts = layout.read_manifest(source).attempts if source else []
        if source != self.path or (self.path / layout.ROWS).stat().st_size != self.mark.size:
            self._start_from(source)
        attempts = [earlier for earlier in attempts if earlier.started != attempt.started]
        layout.write_manifest(self.path, Manifest(id=run_id, attempts=[*attempts, attempt]))
        self._inode = (self.path / layout.ROWS).stat().st_ino

    def _start_from(self, source: Path | None) -> None:
        with layout.replacing(self.path / layout.ROWS) as draft:
            with draft.open("wb") as file:
                file.writelines(_chunks(source / layout.ROWS, self.mark.size) if source else [])
            self._set_aside(resuming=source == self.path)

    def _set_aside(self, resuming: bool) -> None:
        names = [layout.MANIFEST, layout.CSV, layout.PAGE, layout.PLOTS, layout.ROWS]
        if not resuming and (self.path / layout.MANIFEST).exists():
            names.insert(0, layout.TENSORBOARD)
        present = [name for name in names if os.path.lexists(self.path / name)]
        if not present:
            return
        folders = (self.path / layout.EARLIER / str(number) for number in itertools.count(1))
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
        file = (self.path / layout.LOCK).open("ab")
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
