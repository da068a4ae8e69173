"""Reach a served job's hub: by its socket, over TLS, or through ssh or srun."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from torchcrew.client.hub import dial_socket
from torchcrew.client.jobs.job_file import Record
from torchcrew.cluster.hosts import is_this_host
from torchcrew.protocol.channel import HubChannel, readable
from torchcrew.system.folders import socket_path

if TYPE_CHECKING:
    import subprocess

    from torchcrew.protocol.spec import Keys

_DIAL_SECONDS = 3.0
_RELAY_SECONDS = 30.0


class Dialer:
    """Remembers in the record which way worked, and tries that first."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.complaints: dict[str, str] = {}  # Why each way failed.

    def connect(self) -> HubChannel | None:
        record = self._record
        if record.job_id and not record.host:  # Whoever served it may have left during the wait.
            from torchcrew.schedulers import batch

            record.host = batch.SCHEDULERS[record.scheduler].poll(record.job_id).host or ""
        if not record.host:
            return None
        if is_this_host(record.host):
            return dial_socket(socket_path(record.name, record.sockets))
        for route in sorted(("tls", "ssh", "srun"), key=lambda route: route != record.route):
            channel = self._over_tls(record.keys) if route == "tls" else self._relayed(route)
            if channel:
                record.route = route
                return channel
        return None

    def _over_tls(self, keys: "Keys | None") -> HubChannel | None:
        if keys is None or not self._record.job_id:
            return None
        import ssl

        from torchcrew.protocol.keys import candidate_ports, tls_context

        context = tls_context(keys, server=False)
        for port in candidate_ports(keys):
            try:
                sock = socket.create_connection((self._record.host, port), _DIAL_SECONDS)
            except OSError as error:
                self.complaints["tls"] = f"port {port}: {error.strerror or error}"
                if isinstance(error, ConnectionRefusedError):
                    continue
                return None
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with sock, suppress(ssl.SSLError, OSError):  # Something else may have this port.
                return HubChannel(context.wrap_socket(sock))
        return None

    def _relayed(self, program: str) -> HubChannel | None:
        import subprocess

        from torchcrew.schedulers import batch
        from torchcrew.system.processes import our_python

        record = self._record
        relay = our_python("protocol.relay", record.name, record.sockets)
        ways = batch.remote_commands(record.scheduler, record.job_id, record.host, relay)
        if program == "srun" and not ways[1:]:
            return None
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                process = subprocess.Popen(
                    ways[program == "srun"],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    start_new_session=True,
                )
        except OSError as error:
            self.complaints[program] = str(error.strerror)
            ours.close()
            return None
        channel = _Relayed(ours, process)
        if not _await_relay(ours):
            self.complaints[program] = channel.last_words() or "no answer"
            channel.close()
            return None
        return channel


class _Relayed(HubChannel):
    def __init__(self, sock: socket.socket, process: "subprocess.Popen[bytes]") -> None:
        super().__init__(sock)
        assert process.stderr
        self._process, self._stderr = process, process.stderr

    def last_words(self) -> str:
        ready = readable([self._stderr.fileno()], 1.0)
        said = os.read(self._stderr.fileno(), 4096) if ready else b""
        return said.decode(errors="replace").strip().partition("\n")[0]

    def close(self) -> None:
        import subprocess
        import threading

        def see_out() -> None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self._process.kill()
            self._process.wait()
            self._stderr.close()

        super().close()  # The relay ends when its input does.
        threading.Thread(target=see_out, daemon=True).start()


def _await_relay(sock: socket.socket) -> bool:
    from torchcrew.protocol.relay import READY

    deadline, seen = time.monotonic() + _RELAY_SECONDS, b""
    for byte in _bytes(sock, deadline):
        seen = (seen + byte)[-len(READY) :]
        if seen == READY:
            return True
    return False


def _bytes(sock: socket.socket, deadline: float) -> Iterator[bytes]:
    """One at a time, so that no frame is taken from the channel."""
    with suppress(OSError):
        while readable([sock.fileno()], max(0, deadline - time.monotonic())):
            if not (byte := sock.recv(1)):
                return
            yield byte
