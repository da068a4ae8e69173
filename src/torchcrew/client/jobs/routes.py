"""Reach a served job's hub: by its socket, over TLS, or through ssh or srun."""

import os
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, closing, suppress
from enum import Enum, auto

from torchcrew.client.hub import dial_socket, hub_process, request
from torchcrew.client.jobs.job_file import JobRecord
from torchcrew.cluster.hosts import is_this_host
from torchcrew.errors import TorchcrewError
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import HubChannel, readable
from torchcrew.protocol.errors import HubLost, HubSilent, VersionMismatch
from torchcrew.protocol.relay import NO_HUB, READY
from torchcrew.protocol.spec import Keys
from torchcrew.system.folders import socket_path
from torchcrew.system.processes import our_python
from torchcrew.system.run_records import HubAddress

_DIAL_SECONDS = 3.0
_RELAY_SECONDS = 30.0


class DialFailure(Enum):
    """Why a job's hub cannot be used."""

    NO_HUB = auto()  # Its host was reached, and no hub listens there.
    NO_ROUTE = auto()  # Its host was not reached, or the job has none yet.
    SILENT = auto()  # It runs, but does not answer.
    OTHER_VERSION = auto()  # It runs, and speaks another protocol.


class DialError(TorchcrewError):
    """A job's hub cannot be used. The text says what was tried."""

    def __init__(self, failure: DialFailure, detail: str) -> None:
        super().__init__(detail)
        self.failure = failure


def connect(record: JobRecord) -> tuple[HubChannel, m.HubStatus]:
    """A channel to the job's hub, and the status with which the hub has shown that it works."""
    # A hub of another version may just hang up. So does one that is ending, but only once.
    for _ in range(2):
        with ExitStack() as unless_answered:
            channel = unless_answered.enter_context(closing(_Dialer(record).dial()))
            try:
                status = request(channel, m.GetStatus(), m.HubStatus)
            except HubSilent:
                detail = f"its hub on {record.host} listens, but does not answer"
                raise DialError(DialFailure.SILENT, detail) from None
            except (HubLost, VersionMismatch):
                continue
            unless_answered.pop_all()
            channel.address = HubAddress(
                record.name, record.host, record.sockets, record.scheduler, record.job_id
            )
            return channel, status
    raise DialError(
        DialFailure.OTHER_VERSION,
        "it was served by another version of torchcrew, and this one can only stop it",
    )


class _Dialer:
    """One try of each way to a hub. It notes in the record which way works, to try that first."""

    def __init__(self, record: JobRecord) -> None:
        self._record = record
        self._errors: dict[str, str] = {}  # Why each way failed.
        self._failure = DialFailure.NO_ROUTE

    def dial(self) -> HubChannel:
        record = self._record
        if record.job_id and not record.host:  # Whoever served it may have left during the wait.
            from torchcrew.schedulers import batch

            record.host = batch.SCHEDULERS[record.scheduler].poll(record.job_id).host or ""
        if not record.host:
            raise DialError(DialFailure.NO_ROUTE, "it has no host yet")
        if is_this_host(record.host):
            try:
                return self._on_this_host()
            except DialError as error:
                if not record.job_id:
                    raise
                # A batch job may have a temporary folder of its own.
                self._errors["socket"], self._failure = str(error), error.failure
        for route in sorted(("tls", "ssh", "srun"), key=lambda route: route != record.route):
            channel = self._over_tls(record.keys) if route == "tls" else self._relayed(route)
            if channel:
                record.route = route
                return channel
        tried = "; ".join(f"{way}: {why}" for way, why in self._errors.items())
        raise DialError(self._failure, f"its hub on {record.host} does not answer ({tried})")

    def _on_this_host(self) -> HubChannel:
        path = socket_path(self._record.name, self._record.sockets)
        if channel := dial_socket(path):
            return channel
        if hub_process(self._record.name):  # Some systems clear old files out of /tmp.
            raise DialError(DialFailure.SILENT, f"its hub runs, but the socket {path} is gone")
        raise DialError(DialFailure.NO_HUB, f"no hub listens at {path}")

    def _over_tls(self, keys: Keys | None) -> HubChannel | None:
        if keys is None or not self._record.job_id:
            return None
        import ssl

        from torchcrew.protocol.keys import candidate_ports, tls_context

        context = tls_context(keys, server=False)
        for port in candidate_ports(keys):
            try:
                sock = socket.create_connection((self._record.host, port), _DIAL_SECONDS)
            except OSError as error:
                self._errors["tls"] = f"port {port}: {error.strerror or error}"
                if isinstance(error, ConnectionRefusedError):
                    continue
                return None
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with sock, suppress(ssl.SSLError, OSError):  # Something else may have this port.
                return HubChannel(context.wrap_socket(sock))
        return None

    def _relayed(self, program: str) -> HubChannel | None:
        from torchcrew.schedulers import batch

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
            self._errors[program] = str(error.strerror)
            ours.close()
            return None
        channel = _Relayed(ours, process)
        if _await_relay(ours):
            return channel
        with suppress(subprocess.TimeoutExpired):
            if process.wait(1) == NO_HUB:
                self._failure = DialFailure.NO_HUB
        self._errors[program] = channel.error_line() or "no answer"
        channel.close()
        return None


class _Relayed(HubChannel):
    """A channel through the standard streams of an ssh or srun process."""

    def __init__(self, sock: socket.socket, process: "subprocess.Popen[bytes]") -> None:
        super().__init__(sock)
        assert process.stderr
        self._process, self._stderr = process, process.stderr

    def error_line(self) -> str:
        ready = readable([self._stderr.fileno()], 1.0)
        said = os.read(self._stderr.fileno(), 4096) if ready else b""
        return said.decode(errors="replace").strip().partition("\n")[0]

    def close(self) -> None:
        def reap() -> None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self._process.kill()
            self._process.wait()
            self._stderr.close()

        super().close()  # The relay ends when its input does.
        threading.Thread(target=reap, daemon=True).start()


def _await_relay(sock: socket.socket) -> bool:
    deadline, seen = time.monotonic() + _RELAY_SECONDS, b""
    with suppress(OSError):
        while seen != READY and readable([sock.fileno()], max(0, deadline - time.monotonic())):
            if not (byte := sock.recv(1)):  # One at a time, so that no frame is taken.
                break
            seen = (seen + byte)[-len(READY) :]
    return seen == READY
