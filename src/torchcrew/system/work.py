"""How much work other processes have done, by Linux's counters. Elsewhere nothing is known."""

import os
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


class ThreadWork(NamedTuple):
    """What a thread has done since it began."""

    seconds: float  # Of CPU time.
    transferred: int  # Bytes read and written. send() and recv() are not counted.
    is_stopped: bool


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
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
            if not name.endswith(f"({WATCHER_THREAD}".encode()):
                transferred = sum(map(int, _read(f"{folder}/io").split()[1:4:2]))
                is_stopped = fields[:1] in (b"T", b"t")
                found[thread] = ThreadWork(cpu_seconds(pid, thread), transferred, is_stopped)
    return found


def open_files(pids: Iterable[int]) -> set[str]:
    """Paths, and names such as "socket:[INODE]"."""
    found = set()
    for pid in pids:
        for descriptor in _entries(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return found


def tcp_bytes(files: Collection[str], *, except_port: int) -> int:
    """What the TCP sockets among these open files have sent and received."""
    total = 0
    with suppress(OSError, struct.error):
        for answer in (*_tcp_sockets(socket.AF_INET), *_tcp_sockets(socket.AF_INET6)):
            (port,) = struct.unpack_from("!H", answer, _PEER_PORT)
            (inode,) = struct.unpack_from("=I", answer, _INODE)
            at = _ATTRIBUTES
            while port != except_port and f"socket:[{inode}]" in files and at < len(answer):
                size, kind = struct.unpack_from("=HH", answer, at)
                if kind == _INFO:
                    total += sum(struct.unpack_from("=QQ", answer, at + 4 + _BYTES_MOVED))
                at += (size + 3) & ~3
    return total


def _tcp_sockets(family: int) -> Iterator[bytes]:
    """The kernel's description of each, as `ss` gets it."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        wanted = family, socket.IPPROTO_TCP, 1 << (_INFO - 1), _ALL_STATES
        kernel.send(_REQUEST.pack(_REQUEST.size, _BY_FAMILY, _DUMP, *wanted))
        data = b""
        while data := data or kernel.recv(1 << 16):
            size, kind = struct.unpack_from("=IH", data)
            if kind != _BY_FAMILY:  # The end, or an error.
                return
            yield data[:size]
            data = data[(size + 3) & ~3 :]
