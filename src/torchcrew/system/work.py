"""How much work other processes have done, by Linux's counters. Elsewhere nothing is known."""

import os
import re
import socket
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from torchcrew.system.processes import WATCHER_THREAD

# From linux/sock_diag.h, inet_diag.h and tcp.h.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP, _INFO, _ALL_STATES = 4, 20, 0x301, 2, 0xFFF
_REQUEST = struct.Struct("=IHH8xBBBxI48x")
_PEER_PORT, _INODE, _ATTRIBUTES, _BYTES_MOVED = 22, 84, 88, 120  # Offsets.
_BYTES = re.compile(rb"^(?:[rw]char|read_bytes|write_bytes): (\d+)", re.MULTILINE)
_SLEEPS = re.compile(rb"^voluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)


class ThreadWork(NamedTuple):
    """What a thread has done since it began."""

    state: bytes  # The kernel's letter.
    seconds: float  # Of CPU time.
    sleeps: int
    # It grows with bytes read and written, pages fetched for a mapped file, and children that have
    # ended, but not with send() and recv(). None if it is kept from us, as for a child under sudo.
    done: int | None

    def has_worked_since(self, before: "ThreadWork", polling_seconds: float) -> bool:
        """Whether it may have done more than poll, which takes up to this much CPU time."""
        used = self.seconds - before.seconds
        if self.done != before.done or used > polling_seconds:
            return True
        match self.state:
            case b"R":  # It has not slept, so it computes, however little a busy host lets it.
                return before.state == b"R" and self.sleeps == before.sleeps
            case b"D":  # One long read or fsync, which is counted only when it ends.
                return used > 0 or self.done is None
            case b"Z":
                return False
        return self.done is None or self.state in (b"T", b"t")  # Suspended time does not count.


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(1 << 14)
    except OSError:
        return b""


def cpu_seconds(pid: int, thread: int) -> float:
    """Exact, so that it grows whenever the thread wakes. 0 if it is not known."""
    return int((_read(f"/proc/{pid}/task/{thread}/schedstat") or b"0").split()[0]) / 1e9


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def thread_work(pids: Iterable[int]) -> dict[int, ThreadWork]:
    """By thread id, without the threads that only watch a rank."""
    found = {}
    for pid in pids:
        for thread in map(int, _entries(f"/proc/{pid}/task")):
            folder = f"/proc/{pid}/task/{thread}"
            name, _, fields = _read(f"{folder}/stat").rpartition(b") ")
            if name and not name.endswith(f"({WATCHER_THREAD}".encode()):
                counts = _BYTES.findall(_read(f"{folder}/io"))
                childrens_faults, major_faults = fields.split()[8:10]
                found[thread] = ThreadWork(
                    fields[:1],
                    cpu_seconds(pid, thread),
                    sum(map(int, _SLEEPS.findall(_read(f"{folder}/status")))),
                    sum(map(int, (*counts, childrens_faults, major_faults))) if counts else None,
                )
    return found


def open_files(pids: Iterable[int]) -> set[str]:
    """Paths, and names such as "socket:[INODE]"."""
    found = set()
    for pid in pids:
        for descriptor in _entries(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return found


def tcp_bytes(files: Collection[str], *, except_port: int) -> dict[int, int] | None:
    """What each TCP socket among these open files has carried. None if the kernel does not say."""
    found = {}
    with suppress(OSError, struct.error):
        for answer in (*_tcp_sockets(socket.AF_INET), *_tcp_sockets(socket.AF_INET6)):
            (port,) = struct.unpack_from("!H", answer, _PEER_PORT)
            (inode,) = struct.unpack_from("=I", answer, _INODE)
            at = _ATTRIBUTES
            while port != except_port and f"socket:[{inode}]" in files and at < len(answer):
                size, kind = struct.unpack_from("=HH", answer, at)
                if kind == _INFO:
                    found[inode] = sum(struct.unpack_from("=QQ", answer, at + 4 + _BYTES_MOVED))
                at += (size + 3) & ~3
        return found
    return None


def _tcp_sockets(family: int) -> Iterator[bytes]:
    """The kernel's description of each, as `ss` gets it."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        wanted = family, socket.IPPROTO_TCP, 1 << (_INFO - 1), _ALL_STATES
        kernel.send(_REQUEST.pack(_REQUEST.size, _BY_FAMILY, _DUMP, *wanted))
        data = b""
        while data := data or kernel.recv(1 << 16):
            size, kind = struct.unpack_from("=IH", data)
            if kind != _BY_FAMILY:  # The end, which holds the number of an error or 0.
                if number := -struct.unpack_from("=i", data, 16)[0]:
                    raise OSError(number, os.strerror(number))
                return
            yield data[:size]
            data = data[(size + 3) & ~3 :]
