"""Keep other users away from a loopback server that checks nobody, such as torch's store.

The server gets a second socket on the same port, to which the kernel steers only connections from
one reserved source port. All others arrive at the first socket. The gate asks the kernel who owns
each of those, and relays its own user's from the reserved port. It needs Linux, but no privilege.

This file also runs as a program, so it imports only the standard library.
"""

import ctypes
import functools
import itertools
import os
import resource
import signal
import socket
import struct
import sys
import threading
import time
from contextlib import suppress

_SO_ATTACH_REUSEPORT_CBPF = 51
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _TCP_LISTEN = 4, 20, 10
_IP_HEADER = -0x100000  # SKF_NET_OFF, where a BPF program finds it.
_ALL = 0xFFFFFFFF
_ANY = ("0.0.0.0", 0)
_SOURCES = 0x7F000002  # The first of the loopback addresses that relayed connections come from.


class Gate:
    """Admits this user's connections to `listener`, and root's, and closes the rest unread."""

    def __init__(self, listener: socket.socket, reserved: socket.socket) -> None:
        self._listener, self._reserved = listener, reserved
        self._address, self._source_port = listener.getsockname(), reserved.getsockname()[1]

    def start_thread(self) -> None:
        """For a process that never holds the GIL for long."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
        threading.Thread(target=self._admit, daemon=True).start()

    def start_process(self) -> None:
        """For a rank, which may hold the GIL while it waits for the store. It ends as we do."""
        import subprocess

        reader, _kept_open = os.pipe()
        shared = (self._listener.fileno(), self._reserved.fileno())
        with open(reader) as ending:
            subprocess.run(
                [sys.executable, "-I", "-S", __file__, *map(str, shared)],
                stdin=ending,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=shared,
                cwd="/",
                start_new_session=True,
                check=True,
            )

    def _admit(self) -> None:
        for number in itertools.count():
            try:
                caller, peer = self._listener.accept()
            except OSError:  # Out of descriptors, or about to exit.
                time.sleep(0.05)
                continue
            # Our own come back here once the server has closed its socket.
            if peer[1] != self._source_port and _owner(peer, self._address) in (0, os.geteuid()):
                source = socket.inet_ntoa(struct.pack("!I", _SOURCES + number % 0xFFFF00))
                threading.Thread(target=self._relay, args=(caller, source), daemon=False).start()
            else:
                caller.close()

    def _relay(self, caller: socket.socket, source: str) -> None:
        with suppress(OSError), caller, socket.socket() as server:
            server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            server.bind((source, self._source_port))
            server.connect(self._address)
            for end in (caller, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = threading.Thread(target=_copy, args=(caller, server))
            requests.start()
            _copy(server, caller)
            with suppress(OSError):
                caller.shutdown(socket.SHUT_RD)
            requests.join()


def guard(listener: socket.socket) -> tuple[socket.socket, Gate | None]:
    """The socket for the server, and its gate, which must be started and kept as long.

    `listener` is on 127.0.0.1. The gate holds it open, since the server's socket would otherwise
    get every connection. Where the kernel cannot do its part, the server gets `listener` itself.
    """
    address = listener.getsockname()
    if not is_possible():
        return listener, None
    # While this is bound, only our own user can bind its port, on any address.
    reserved = socket.socket()
    reserved.bind(("", 0))
    for each in (reserved, listener):
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    # The rule needs a second socket, and a stranger may reach that before the rule holds.
    with socket.create_server(address, reuse_port=True) as discarded:
        _steer(discarded, reserved.getsockname()[1])
    return socket.create_server(address, reuse_port=True), Gate(listener, reserved)


@functools.cache
def is_possible() -> bool:
    """Whether this kernel can do its part."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        if sys.platform != "linux" or _owner(probe.getsockname(), _ANY, listening=True) is None:
            return False
    try:
        with socket.create_server(("127.0.0.1", 0), reuse_port=True) as probe:
            _steer(probe, 0)
    except OSError:
        return False
    return True


def _steer(sock: socket.socket, source_port: int) -> None:
    """Have the second listener on this socket's port take `source_port`, and the first the rest."""
    program = (  # Classic BPF.
        (0xB1, 0, 0, _IP_HEADER),  # x = the length of the IP header
        (0x48, 0, 0, _IP_HEADER),  # a = the 16 bits after it, which are the source port
        (0x15, 0, 1, source_port),  # if a == source_port:
        (0x06, 0, 0, 1),  # return 1
        (0x06, 0, 0, 0),  # else return 0
    )
    code = b"".join(struct.pack("HBBI", *step, operand & _ALL) for *step, operand in program)
    buffer = ctypes.create_string_buffer(code)
    value = struct.pack("HP", len(program), ctypes.addressof(buffer))
    sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, value)


def _owner(own: tuple[str, int], peer: tuple[str, int], *, listening: bool = False) -> int | None:
    """The uid of the socket with these two ends. None if no process holds it."""
    found = _ask_sock_diag(own, peer) or _read_table(own, peer)
    # A socket that has been closed has no inode, and would pass for root's.
    return found[1] if found and found[2] and (found[0] == _TCP_LISTEN) == listening else None


def _read_table(own: tuple[str, int], peer: tuple[str, int]) -> tuple[int, int, int] | None:
    """As `_ask_sock_diag`, more slowly, for a kernel without that module."""
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (own, peer)
    ]
    with suppress(OSError), open("/proc/net/tcp") as table:
        for row in map(str.split, table):
            if row[1:3] == ends:
                return int(row[3], 16), int(row[7]), int(row[9])
    return None


def _ask_sock_diag(own: tuple[str, int], peer: tuple[str, int]) -> tuple[int, int, int] | None:
    """The socket's state, uid and inode."""
    hosts = socket.inet_aton(own[0]), socket.inet_aton(peer[0])
    request = (
        struct.pack("=BBxxI", socket.AF_INET, socket.IPPROTO_TCP, _ALL)
        + struct.pack("!HH16s16s", own[1], peer[1], *hosts)
        + struct.pack("=III", 0, _ALL, _ALL)
    )
    header = struct.pack("=IHHII", 16 + len(request), _SOCK_DIAG_BY_FAMILY, 1, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + request)
            kind, state, uid, inode = struct.unpack_from("=4xH11xB62xII", kernel.recv(4096))
    except (OSError, struct.error):
        return None
    return (state, uid, inode) if kind == _SOCK_DIAG_BY_FAMILY else None


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 18):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _main() -> None:
    """Arguments: the descriptors of a gate's sockets. It ends when its standard input does."""
    listener, reserved = (socket.socket(fileno=int(word)) for word in sys.argv[1:])
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)  # A stop's save needs the store.
    if os.fork():  # No child of the script's, which may wait for all that it has.
        os._exit(0)
    Gate(listener, reserved).start_thread()
    sys.stdin.buffer.read()
    listener.shutdown(socket.SHUT_RDWR)
    signal.alarm(1)  # Python waits for the threads that are passing on the last replies.


if __name__ == "__main__":
    _main()
