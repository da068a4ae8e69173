"""The highest of one small number from each rank, cheap enough to ask at every step.

Gloo spends most of a millisecond on the smallest all-reduce. Here a byte goes up a tree of plain
connections and comes down again.
"""

import os
import socket
import struct
from contextlib import suppress

import psutil
import torch
import torch.distributed as dist

from torchcrew.errors import PeerLost
from torchcrew.runtime import activity, groups
from torchcrew.runtime.collectives import all_gather
from torchcrew.system.network import resolve

_FAN_OUT = 16
_CONNECT_SECONDS = 10.0
_HELLO = struct.Struct("<16sI")  # The parent's token, and the caller's rank.


class Vote:
    """Build it on every rank. Where the ranks cannot dial each other, it goes through Gloo."""

    def __init__(self, name: str) -> None:
        self.group = groups.world()
        self._name = name
        self._rank, size = self.group.rank(), self.group.size()
        self._parent = (self._rank - 1) // _FAN_OUT
        self._children = range(self._rank * _FAN_OUT + 1, size)[:_FAN_OUT]
        self._links: dict[int, socket.socket] = {}
        self._exchange = activity.Exchange(name, range(size), name)
        self._direct = self._connect()

    def highest(self, number: int) -> int:
        """The highest `number` (0 to 255) of all ranks, once all have called."""
        if not self._direct:
            flag = torch.tensor([number], device="cpu")
            dist.all_reduce(flag, dist.ReduceOp.MAX, group=groups.cpu_group())
            return int(flag)
        self._exchange.started += 1
        peer = self._parent
        try:
            for peer in self._children:
                number = max(number, self._receive(peer))
            if self._rank:
                peer = self._parent
                self._links[peer].send(bytes([number]))
                number = self._receive(peer)
            for peer in self._children:
                self._links[peer].send(bytes([number]))
        except OSError as error:
            self.close()  # Passes the news on to the rest of the tree.
            raise PeerLost(f"{self._name}() lost its connection to rank {peer}: {error}") from None
        self._exchange.finished += 1
        return number

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def _receive(self, peer: int) -> int:
        if data := self._links[peer].recv(1):
            return data[0]
        raise ConnectionResetError("connection closed by peer")

    def _connect(self) -> bool:
        token = os.urandom(16)
        listener = _listen() if self._children else None
        offers = all_gather((listener.getsockname()[:2], token) if listener else None)
        reached = all(all_gather(self._rank == 0 or self._dial(offers[self._parent])))
        if listener:
            with listener:
                while reached and any(child not in self._links for child in self._children):
                    self._accept(listener, token)
        for link in self._links.values():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.settimeout(activity.lift_timeout(groups.timeout).total_seconds())
        if not reached:
            self.close()
        return reached

    def _dial(self, offer: tuple[tuple[str, int], bytes] | None) -> bool:
        if offer is None:
            return False
        try:
            link = self._links[self._parent] = socket.create_connection(offer[0], _CONNECT_SECONDS)
            link.sendall(_HELLO.pack(offer[1], self._rank))
        except OSError:
            return False
        return True

    def _accept(self, listener: socket.socket, token: bytes) -> None:
        """Every child has dialled by now, so this does not wait."""
        listener.settimeout(_CONNECT_SECONDS)
        try:
            link = listener.accept()[0]
        except OSError as error:
            raise PeerLost(f"{self._name}() could not connect the ranks: {error}") from None
        link.settimeout(_CONNECT_SECONDS)
        with suppress(OSError, struct.error):
            shown, rank = _HELLO.unpack(link.recv(_HELLO.size))
            if shown == token:
                self._links[rank] = link
                return
        link.close()


def _listen() -> socket.socket | None:
    """A listener at the address that Gloo uses, which the other ranks are known to reach."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    entries = psutil.net_if_addrs().get(interface, ())
    own = (entry.address for entry in entries if entry.family == socket.AF_INET)
    address = next(own, None) or resolve(socket.gethostname()) or "127.0.0.1"
    try:
        return socket.create_server((address, 0), backlog=2 * _FAN_OUT)
    except OSError:
        return None
