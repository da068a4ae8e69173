"""Unix sockets between the ranks of a group that share a host.

A few bytes cross them many times faster than a process group. A rank that waits leaves its core to
the others, and notices a death at once.
"""

import os
import secrets
import socket
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import torch.distributed as dist

from torchcrew.errors import PeerLost
from torchcrew.runtime.awake import stay_awake
from torchcrew.runtime.groups import backends
from torchcrew.runtime.objects import gather_objects
from torchcrew.text import rank_list
from torchcrew.torch_private.features import Feature, available
from torchcrew.torch_private.groups import timeout_of

ABSTRACT_ADDRESSES = sys.platform == "linux"  # They are no files, so nothing can be left behind.

_TOKEN_BYTES = 16
_RANK_BYTES = 4
_NAP_SECONDS = 0.2
# How long a rank keeps asking the kernel for a peer's signal, yielding its core each time,
# before it sleeps. Waking a sleeping core takes about as long as adding up a chunk.
_EAGER_SECONDS = 300e-6

_everyone: "weakref.WeakSet[Peers]" = weakref.WeakSet()


class Unavailable(Exception):
    """The ranks cannot be connected in this way. Every rank of the group raises this together."""


class Peers:
    """This rank's connections to the other members of a group, by global rank.

    Making one is collective, and raises Unavailable on every rank or on none. `activity` says
    what the ranks use it for, in errors.
    """

    def __init__(self, group: dist.ProcessGroup, activity: str) -> None:
        if backends(group).get("cpu") != "gloo":
            raise Unavailable("the process group does not use Gloo for CPU tensors")
        self.ranks: list[int] = dist.get_process_group_ranks(group)
        self.sockets: dict[int, socket.socket] = {}
        self._group: Any = weakref.ref(group)  # An ended group must be able to go.
        self._position, self._activity = group.rank(), activity
        self.close = weakref.finalize(self, _close_all, self.sockets)
        self.close.atexit = False  # An exit handler of the user's may still train.
        _everyone.add(self)
        self._connect(group)

    def _connect(self, group: dist.ProcessGroup) -> None:
        """Each rank dials the ones before it, which only works on one host."""
        token = secrets.token_bytes(_TOKEN_BYTES)
        with _listening(backlog=2 * len(self.ranks)) as (listener, address):
            own = (token, address), available(Feature.GROUP_TIMEOUT)
            listeners, tell_timeouts = zip(*gather_objects(own, group), strict=True)
            if not all(tell_timeouts):
                raise Unavailable("this torch does not tell a process group's timeout")
            self.name: str = listeners[0][1][-8:].decode()
            self.run_on_all_ranks(
                "the ranks do not share a host", lambda: self._dial(listener, listeners)
            )
            assert listener is not None
            self.run_on_all_ranks(
                "a rank's connection could not be accepted", lambda: self._accept(listener, token)
            )

    def run_on_all_ranks(self, failure: str, step: Callable[[], None]) -> None:
        """Collective. Take `step`, and raise Unavailable everywhere if it fails anywhere."""
        succeeded = True
        try:
            step()
        except OSError as error:
            succeeded, failure = False, f"{failure} ({error})"
            self.close()  # A peer may be waiting for this rank within its own step.
        if not all(gather_objects(succeeded, self._group())):
            self.close()
            raise Unavailable(failure)

    def swap(self, word: bytes, timeout: float | None, *, eager: bool) -> list[bytes]:
        """Every rank's `word`, in the group's order. All are equally long, and short.

        `timeout` is in seconds, and None means the group's. An `eager` caller has nothing else
        to use its core for, and asks again for a moment before it sleeps.
        """
        for rank, connection in self.sockets.items():
            try:
                connection.sendall(word)
            except OSError:
                raise self._lost(rank) from None
        missing, heard = dict(self.sockets), dict.fromkeys(self.ranks, word)
        has_heard_all = partial(self._listen, missing, heard)
        stay_awake(has_heard_all, eager * _EAGER_SECONDS, len(self.ranks))
        waited = 0.0  # Counted in naps, so that time spent suspended is not held against a peer.
        while missing:
            limit = timeout or timeout_of(self._group())  # A debugger may lengthen it.
            if waited >= limit:
                raise PeerLost(
                    f"{self._activity.capitalize()} timed out after {limit:g} s: "
                    f"{rank_list(missing)} did not arrive",
                    timed_out=True,
                )
            nap = min(_NAP_SECONDS, limit - waited)
            if not wait(list(missing.values()), nap):
                waited += nap
            has_heard_all()
        return list(heard.values())

    def _listen(self, missing: dict[int, socket.socket], heard: dict[int, bytes]) -> bool:
        """Move the words that have arrived into `heard`. Have all?"""
        for rank, connection in list(missing.items()):
            size = len(heard[rank])
            try:
                word = connection.recv(size, socket.MSG_DONTWAIT)
                if 0 < len(word) < size:
                    word += connection.recv(size - len(word), socket.MSG_WAITALL)
            except BlockingIOError:
                continue
            except OSError:
                word = b""
            if len(word) < size:
                raise self._lost(rank)
            heard[rank] = word
            del missing[rank]
        return not missing

    def _lost(self, rank: int) -> PeerLost:
        return PeerLost(
            f"Rank {self.ranks[self._position]} lost its connection to rank {rank} "
            f"while {self._activity}"
        )

    def _dial(
        self, listener: socket.socket | None, listeners: Sequence[tuple[bytes, bytes]]
    ) -> None:
        if listener is None:
            raise OSError("cannot listen on a Unix socket")
        position = self._position
        for rank, (token, address) in zip(self.ranks[:position], listeners, strict=False):
            connection = self.sockets[rank] = socket.socket(socket.AF_UNIX)
            connection.setblocking(False)  # A full backlog is a failure, not a wait.
            connection.connect(address)
            connection.setblocking(True)
            connection.sendall(token + position.to_bytes(_RANK_BYTES, "big"))

    def _accept(self, listener: socket.socket, token: bytes) -> None:
        """Every peer has dialled and spoken by now, so nothing here waits."""
        listener.setblocking(False)
        while len(self.sockets) < len(self.ranks) - 1:
            connection, _ = listener.accept()
            connection.setblocking(True)
            hello = b""
            with suppress(OSError):
                hello = connection.recv(_TOKEN_BYTES + _RANK_BYTES, socket.MSG_DONTWAIT)
            # Any user of the host can dial an abstract address. Only the group knows the token.
            if secrets.compare_digest(hello[:_TOKEN_BYTES], token):
                self.sockets[self.ranks[int.from_bytes(hello[_TOKEN_BYTES:], "big")]] = connection
            else:
                connection.close()


@contextmanager
def _listening(backlog: int) -> Iterator[tuple[socket.socket | None, bytes]]:
    """A listener and its address, or None: a rank that fails must still tell the others."""
    name = f"torchcrew-{secrets.token_hex(8)}"
    path = f"\0{name}" if ABSTRACT_ADDRESSES else os.path.join(tempfile.gettempdir(), name)
    try:
        listener = socket.create_server(path, family=socket.AF_UNIX, backlog=backlog)
    except OSError:
        listener = None
    if listener is None:
        yield None, b""
        return
    try:
        yield listener, os.fsencode(path)
    finally:
        listener.close()
        if not ABSTRACT_ADDRESSES:
            os.unlink(path)


def _close_all(sockets: dict[int, socket.socket]) -> None:
    for connection in sockets.values():
        connection.close()


def _close_inherited() -> None:
    # A DataLoader worker that kept its copies open would hide its rank's death from the peers.
    for peers in _everyone:
        peers.close()


os.register_at_fork(after_in_child=_close_inherited)
