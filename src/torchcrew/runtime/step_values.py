"""The few values that the ranks tell each other in every step.

Ranks of one host send them through sockets of their own, and others through the process group.
Both functions are collective, over a group that takes CPU tensors. `doing` says what the caller is
at, as in "calls should_stop()".
"""

import pickle
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from torchcrew.errors import PeerLost, UsageError
from torchcrew.runtime.activity import Exchange
from torchcrew.runtime.objects import gather_objects
from torchcrew.runtime.peers import Peers, Unavailable

_MESSAGE_BYTES = 1024  # A longer value goes through the group.


def gather(value: Any, group: dist.ProcessGroup, doing: str) -> list[Any]:
    """Every rank's plain data, in the group's order. Those equal to `value` may be that object."""
    channel = _channel_of(group)
    values = channel.gather(value, doing) if channel else None
    return values or gather_objects(value, group)


def highest(values: Sequence[int], group: dist.ProcessGroup, doing: str) -> list[int]:
    """The maximum of each value over the ranks."""
    if _channel_of(group):
        return [int(max(column)) for column in zip(*gather(values, group, doing), strict=True)]
    tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()


class _Channel:
    """A group's sockets for these values."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._peers = Peers(group, "exchanging a step's values")
        self._exchange = Exchange(f"sockets {self._peers.name}", self._peers.ranks)
        self._broken: str | None = None

    def gather(self, value: Any, doing: str) -> list[Any] | None:
        """None on all ranks if any value is too long."""
        message = pickle.dumps((doing, value))
        if is_long := len(message) > _MESSAGE_BYTES:
            message = pickle.dumps((doing,))
        message = message.ljust(_MESSAGE_BYTES)
        heard = self._swap(message)
        if heard.count(message) == len(heard):
            return None if is_long else [value] * len(heard)
        parts = [pickle.loads(each) for each in heard]
        for rank, (other, *_) in zip(self._peers.ranks, parts, strict=True):
            if other != doing:
                raise UsageError(
                    f"The ranks are out of step: this one {doing}, while rank {rank} {other}. "
                    "Make the same calls on every rank, in the same order"
                )
        return [part[1] for part in parts] if all(part[1:] for part in parts) else None

    def _swap(self, message: bytes) -> list[bytes]:
        if self._broken:
            raise PeerLost(f"An earlier exchange between the ranks failed: {self._broken}")
        self._exchange.started += 1
        try:
            heard = self._peers.swap(message, None, eager=True)
        except BaseException as error:
            # Messages are now unanswered, and a later exchange would take them for its own.
            self._broken = str(error) or type(error).__name__
            raise
        self._exchange.finished += 1
        return heard


_channels: "weakref.WeakKeyDictionary[object, _Channel | None]" = weakref.WeakKeyDictionary()


def _channel_of(group: dist.ProcessGroup) -> _Channel | None:
    if group not in _channels:
        try:
            _channels[group] = _Channel(group)
        except Unavailable:
            _channels[group] = None
    return _channels[group]
