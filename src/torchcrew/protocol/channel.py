"""A blocking channel, for the processes that have no event loop: clients, templates and ranks."""

import _thread
import math
import select
import socket
import time
from collections import deque
from collections.abc import Iterable
from types import UnionType
from typing import TYPE_CHECKING, Generic, TypeVar

from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import Closed, HubLost, HubSilent
from torchcrew.protocol.frames import FrameParser, encode
from torchcrew.system.processes import is_running

if TYPE_CHECKING:
    from torchcrew.system.run_records import HubAddress

HUB_SILENCE = 15.0  # A hub pings its clients. After this many seconds of nothing, it is lost,
HELD_UP_SECONDS = 300.0  # unless its process is seen to run, as while a file system hangs.
_LOOK_SECONDS = 0.5
_MOST_AT_ONCE = 1 << 16

Incoming = TypeVar("Incoming", bound=m.Message)


def readable(descriptors: Iterable[int], timeout: float | None) -> set[int]:
    descriptors = list(descriptors)
    # select() fails on high descriptors, and macOS's poll() on terminals.
    if max(descriptors) < 1024:
        return set(select.select(descriptors, [], [], timeout)[0])
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return {fd for fd, _ in poll.poll(None if timeout is None else timeout * 1000)}


class Channel(Generic[Incoming]):
    """A connected socket that carries messages. Any thread may send. One thread receives."""

    _lost: type[Closed] = Closed

    def __init__(self, sock: socket.socket, incoming: UnionType) -> None:
        sock.setblocking(True)
        self.socket = sock
        self._sending = _thread.RLock()
        self._parser = FrameParser(incoming)
        self._inbox: deque[Incoming] = deque()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: m.Message) -> None:
        frame = memoryview(encode(message))
        try:
            with self._sending:
                for at in range(0, len(frame), _MOST_AT_ONCE):  # A timeout is for each part.
                    self.socket.sendall(frame[at : at + _MOST_AT_ONCE])
        except OSError as error:
            raise self._lost(f"the connection was lost: {error}") from None

    def receive(self, timeout: float | None = None) -> Incoming | None:
        """The next message, or None if there is none in time."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._inbox:
            left = None if deadline is None else max(0.0, deadline - time.monotonic())
            if not readable([self.fileno()], left):
                return None
            try:
                # More than a TLS record, so that none is left half read where select() is blind.
                data = self.socket.recv(1 << 18)
            except OSError as error:
                raise self._lost(f"the connection was lost: {error}") from None
            if not data:
                raise self._lost("the connection was closed")
            self._inbox.extend(self._parser.feed(data))
        return self._inbox.popleft()

    def close(self) -> None:
        self.socket.close()


class HubChannel(Channel[m.HubToClient]):
    """A client's channel to a hub. It raises HubLost when that has gone or is silent.

    `pid` is the hub's, if it is on this host.
    """

    _lost = HubLost

    def __init__(self, sock: socket.socket, pid: int = 0) -> None:
        super().__init__(sock, m.HubToClient)
        self.address: HubAddress | None = None  # For the record of a run.
        self.silence = 0.0
        self.silence_limit = HELD_UP_SECONDS if pid else HUB_SILENCE
        self._pid, self._looked = pid, time.monotonic()
        sock.settimeout(HUB_SILENCE)

    def wait_out(self, seconds: float) -> None:
        """From now on, a hub on another host may be silent for this long, as in an outage."""
        if not self._pid:
            self.silence_limit = seconds

    def receive(self, timeout: float | None = None) -> m.HubToClient | None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            message = super().receive(min(deadline - time.monotonic(), _LOOK_SECONDS))
            now = time.monotonic()
            # Counted in small steps, since a scheduler may suspend both ends and resume them.
            step, self._looked = min(now - self._looked, 2 * _LOOK_SECONDS), now
            self.silence = 0.0 if message else self.silence + step
            is_stopped = self._pid and self.silence > HUB_SILENCE and not is_running(self._pid)
            if self.silence > self.silence_limit or is_stopped:
                raise HubSilent(f"it has been silent for {math.floor(self.silence)} s")
            if message or now >= deadline:
                return message
