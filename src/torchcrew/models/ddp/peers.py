"""Unix sockets between all ranks of a host: how they wake each other and notice a death.

A word sent through the kernel orders the sender's writes to memory before the receiver's reads
on every processor, and a rank that waits for one leaves its core to the others.
"""

import os
import secrets
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait

import torch.distributed as dist

from torchcrew.errors import PeerLost
from torchcrew.models.ddp import groups, tuning
from torchcrew.text import rank_list

WORD_BYTES = 8
ABSTRACT_ADDRESSES = sys.platform == "linux"  # They are no files, so nothing can be left behind.

_ADDRESS_BYTES = 108
_TOKEN_BYTES = 16
_RANK_BYTES = 4
_NAP_SECONDS = 0.2

_everyone: "weakref.WeakSet[Peers]" = weakref.WeakSet()


class Unavailable(Exception):
    """Shared memory cannot be used. Every rank of the group raises this together."""


class Peers:
    """This rank's connections to the other members of a group, by global rank."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.ranks: list[int] = dist.get_process_group_ranks(group)
        self.sockets: dict[int, socket.socket] = {}
        self.name = ""
        self._has_own_core = len(self.ranks) <= (os.cpu_count() or 1)
        self.close = weakref.finalize(self, _close_all, self.sockets)
        self.close.atexit = False  # An exit handler of the user's may still train.
        _everyone.add(self)

    def connect(self) -> None:
        """Collective. Each rank dials the ones before it, which only works on one host."""
        token = secrets.token_bytes(_TOKEN_BYTES)
        with _listening(backlog=2 * len(self.ranks)) as (listener, address):
            cards = groups.gather_bytes(self.group, token + address.ljust(_ADDRESS_BYTES))
            self.name = f"shared memory {cards[0][_TOKEN_BYTES:].rstrip()[-8:].decode()}"
            self.together("the ranks do not share a host", lambda: self._dial(listener, cards))
            if listener is not None:
                with suppress(OSError):  # The next step of the caller finds a socket missing.
                    self._accept(listener, token)

    def together(self, failure: str, step: Callable[[], None]) -> None:
        """Collective. Take `step`, and raise Unavailable everywhere if it fails anywhere."""
        succeeded = True
        try:
            step()
        except OSError as error:
            succeeded, failure = False, f"{failure} ({error})"
            self.close()  # A peer may be waiting for this rank within its own step.
        if b"\0" in groups.gather_bytes(self.group, bytes([succeeded])):
            self.close()
            raise Unavailable(failure)

    def meet(self, word: bytes, timeout: float | None, *, eager: bool) -> set[bytes]:
        """Wait until every peer has called this too, and return the words of all.

        `timeout` is in seconds, and None means the group's. An `eager` caller has nothing else
        to use its core for, and asks again for a moment before it sleeps.
        """
        for rank, connection in self.sockets.items():
            try:
                connection.send(word)
            except OSError:
                raise self._lost(rank) from None
        missing, heard = dict(self.sockets), {word}
        sleep_from = time.perf_counter() + (eager and self._has_own_core) * tuning.EAGER_SECONDS
        waited = 0.0  # Counted in naps, so that time spent suspended is not held against a peer.
        while self._listen(missing, heard):
            if time.perf_counter() < sleep_from:
                os.sched_yield()
                continue
            limit = timeout or groups.timeout_of(self.group)  # A debugger may lengthen it.
            if waited >= limit:
                raise PeerLost(
                    f"Reducing gradients through shared memory timed out after {limit:g} s: "
                    f"{rank_list(missing)} did not arrive"
                )
            nap = min(_NAP_SECONDS, limit - waited)
            if not wait(list(missing.values()), nap):
                waited += nap
        return heard

    def _listen(self, missing: dict[int, socket.socket], heard: set[bytes]) -> bool:
        """Move the words that have arrived into `heard`. Is anyone still missing?"""
        for rank, connection in list(missing.items()):
            try:
                word = connection.recv(WORD_BYTES, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
            except OSError:
                word = b""
            if not word:
                raise self._lost(rank)
            heard.add(word)
            del missing[rank]
        return bool(missing)

    def _lost(self, rank: int) -> PeerLost:
        return PeerLost(
            f"Rank {self.ranks[self.group.rank()]} lost its connection to rank {rank} "
            "while reducing gradients through shared memory"
        )

    def _dial(self, listener: socket.socket | None, cards: list[bytes]) -> None:
        if listener is None:
            raise OSError("cannot listen on a Unix socket")
        position = self.group.rank()
        for rank, card in zip(self.ranks[:position], cards, strict=False):
            connection = self.sockets[rank] = socket.socket(socket.AF_UNIX)
            connection.setblocking(False)  # A full backlog is a failure, not a wait.
            connection.connect(card[_TOKEN_BYTES:].rstrip())
            connection.setblocking(True)
            connection.sendall(card[:_TOKEN_BYTES] + position.to_bytes(_RANK_BYTES, "big"))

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
