"""Start a hub on this host, ask a hub something, and find the process of one."""

import os
import shutil
import signal
import socket
import struct
import subprocess
import time
from contextlib import closing, suppress
from typing import IO, TYPE_CHECKING, TypeVar

import msgspec

from torchcrew.client.hub_start import StartedHub
from torchcrew.errors import TorchcrewError
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import HubChannel
from torchcrew.protocol.errors import HubLost, HubSilent
from torchcrew.protocol.spec import HubConfig
from torchcrew.system.folders import checked_root

if TYPE_CHECKING:
    import psutil

    from torchcrew.system.run_records import HubAddress

_ANSWER_SECONDS = 20.0
Reply = TypeVar("Reply", bound=m.Message)


def _address_here(name: str) -> "HubAddress":
    """With the job around it, in which srun can reach a host that ssh cannot."""
    from torchcrew.schedulers.allocation import batch_job
    from torchcrew.system.run_records import HubAddress

    return HubAddress(name, socket.gethostname(), checked_root(), *batch_job(os.environ))


class OwnHub:
    """A hub that this process started. Unless it is served, it lives as long as `channel`."""

    def __init__(
        self,
        config: HubConfig,
        started: StartedHub | None = None,
        *,
        inherit_stdin: bool = False,
        log: IO[bytes] | None = None,
    ) -> None:
        self._folder = os.path.join(checked_root(), config.name)
        started = started or StartedHub(inherit_stdin=inherit_stdin, log=log)
        self.process = started.process
        with suppress(BrokenPipeError), open(started.config_pipe, "wb") as file:
            file.write(msgspec.json.encode(config))
        self.channel = HubChannel(started.socket, self.process.pid)
        self.channel.address = _address_here(config.name)

    def is_busy(self) -> bool:
        """True also if it does not answer."""
        try:
            return bool(request(self.channel, m.GetStatus(), m.HubStatus, timeout=2).command)
        except TorchcrewError:
            return True

    def detach(self) -> bool:
        """Leave a served hub to itself, once it listens. False if it has failed to."""
        self.process.wait()
        with closing(self.channel), suppress(HubLost):
            return bool(request(self.channel, m.GetStatus(), m.HubStatus, timeout=60))
        return False

    def close(self) -> None:
        """Returns when the hub has cleaned up."""
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)  # A fork of ours may hold it too.
        self.channel.close()
        self.process.send_signal(signal.SIGCONT)  # One that is stopped can then clean up.
        try:
            self.process.wait(2 if self.channel.silence > 2 else 15)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def request(
    channel: HubChannel, question: m.Message, kind: type[Reply], timeout: float = _ANSWER_SECONDS
) -> Reply:
    channel.send(question)
    deadline = time.monotonic() + timeout
    while message := channel.receive(deadline - time.monotonic()):
        if isinstance(message, m.Refusal):
            raise message.error
        if isinstance(message, kind):
            return message
    raise HubSilent(f"it has not answered for {timeout:.0f} s")


def dial_socket(path: str) -> HubChannel | None:
    """None if no hub listens there."""
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(_ANSWER_SECONDS)  # The queue of a hub that accepts nobody fills up.
    try:
        sock.connect(path)
    except OSError:
        sock.close()
        return None
    if not hasattr(socket, "SO_PEERCRED"):
        return HubChannel(sock)
    pid, _, _ = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return HubChannel(sock, pid)


def hub_process(name: str) -> "psutil.Process | None":
    """This user's process that holds the socket of the hub `name`, even if its file is gone.

    A stored pid could have passed to another program. The socket is the hub's in every version.
    """
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().real == os.getuid():
                paths = (str(each.laddr) for each in process.net_connections("unix"))
                if any(path.endswith(f"/{name}/hub") for path in paths):
                    return process
    return None
