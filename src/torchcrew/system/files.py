"""Write, list and follow files that other processes use at the same time."""

import errno
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO, TypeVar

if TYPE_CHECKING:
    from pathlib import Path

StrPath = str | os.PathLike[str]
AnyPath = TypeVar("AnyPath", str, "Path")

_BLOCK = 1 << 20


@contextmanager
def replacing(path: AnyPath) -> Iterator[AnyPath]:
    """A path to write, which then replaces `path` in one step: no reader sees half a file."""
    draft = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}.draft")
    try:
        yield type(path)(draft)
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)


def write_whole(path: StrPath, data: bytes, *, mode: int = 0o666, durable: bool = False) -> None:
    """The file has all of `data`, or else is as it was. If `durable`, also after a power cut."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with replacing(os.fspath(path)) as draft, open(os.open(draft, flags, mode), "wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def sync(path: StrPath) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some cannot, for a folder.
            raise
    finally:
        os.close(descriptor)


def size_and_crc32(path: StrPath) -> tuple[int, int]:
    size = crc32 = 0
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK):
            size, crc32 = size + len(block), zlib.crc32(block, crc32)
    return size, crc32


def copy_from(path: StrPath, offset: int, output: BinaryIO) -> int:
    """Copy what a log has gained since `offset`, or all of one that has shrunk. Returns its end."""
    with open(path, "rb") as log:  # Each time afresh, which makes NFS look again.
        log.seek(offset if offset <= os.fstat(log.fileno()).st_size else 0)
        while data := log.read(_BLOCK):
            output.write(data)
        output.flush()
        return log.tell()


def scan(folder: StrPath) -> Iterator[os.DirEntry[str]]:
    """Its entries. One that cannot be listed has none."""
    with suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def modules_in(folders: Iterable[str]) -> Iterator[str]:
    """The names that these entries of sys.path make importable."""
    for folder in folders:
        with suppress(OSError, TypeError, ValueError):
            for entry in scan(folder or "."):
                if entry.name.endswith((".py", ".so")):
                    yield entry.name.partition(".")[0]
                elif entry.is_dir() and os.path.exists(os.path.join(entry, "__init__.py")):
                    yield entry.name


def free_name(path: "Path") -> "Path":
    """The first of NAME.1, NAME.2 and so on that does not exist."""
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
