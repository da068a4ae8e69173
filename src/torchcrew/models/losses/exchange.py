"""How the ranks that train one model compare their losses, at the start of a backward pass."""

import pickle
import time
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchcrew.runtime import step_values
from torchcrew.runtime.groups import backends, cpu_group, world
from torchcrew.text import say
from torchcrew.torch_private.groups import store_of

Group = dist.ProcessGroup | None

# How long a rank waits for the others, until they have once come to such a backward pass.
_TIMEOUT = 60.0
_PARTIAL_TIMEOUT = 5.0  # In one that adds nothing to what is reduced.
_REDUCTIONS_EXPECTED = 100  # For so many after an exchange, a rank says that it comes to none.


def gather(value: Any, groups: Sequence[Group]) -> tuple[list[Any], int]:
    """Every rank's value over `groups`, taken one after another, and this rank's place."""
    values = [value]
    for group in groups:
        if group is None or "cpu" in backends(group):
            parts = step_values.gather(values, group or cpu_group(), "starts a backward pass")
        else:
            dist.all_gather_object(parts := [None] * group.size(), values, group)
        values = [each for part in parts for each in part]
    return values, place_in(groups)


def place_in(groups: Sequence[Group]) -> int:
    """This rank's, in the order of `gather`."""
    place = 0
    for group in reversed(groups):
        place = place * dist.get_world_size(group) + dist.get_rank(group)
    return place


def gather_on_device(values: Tensor, groups: Sequence[Group]) -> Tensor:
    """A row of `values` for each rank, in the order of `gather`."""
    rows = values[None]
    for group in groups:
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, rows, group)
        rows = torch.cat(parts)
    return rows


class StoreExchange:
    """Exchanges in the backward passes that DDP does not reduce, to which a rank need not come.

    They go through the group's store, where all who come agree on whether all came.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._store = store_of(group)
        self._rank, self._size = group.rank(), group.size()
        self.reductions = 0
        self.count = 0  # Since the latest reduction.
        self._expected_until = 0
        self.missed = 0  # A checksum of what it could not compare since then.
        self._shared = 0  # How many exchanges all ranks came to before that reduction.
        self._kinds_shared: set[object] = set()
        self._is_off = self._has_waited_in_vain = False
        self._spent: list[str] = []

    def gather(self, value: Any, kind: object) -> list[Any] | None:
        """Every rank's value, or None on all ranks. Ranks that shared a `kind` of pass will again.

        It is None for a pass that adds nothing to what is reduced.
        """
        self.count += 1
        if self._is_off or self._store is None:
            return None
        store, key = self._store, self._key(self.count)
        store.set(f"{key}/{self._rank}", pickle.dumps(value))
        if store.add(f"{key}/arrived", 1) == self._size:
            store.compare_set(key, "", "on")
        elif not self._has_waited_in_vain or self.count <= self._shared:
            self._wait(key, self._patience(kind))
        if store.compare_set(key, "", "off") != b"on":
            self._is_off = True
            return None
        values = store.multi_get([f"{key}/{rank}" for rank in range(self._size)])
        for spent in self._spent:  # Every rank is past them.
            store.delete_key(spent)
        self._spent = [f"{key}/{self._rank}", *([key, f"{key}/arrived"] * (self._rank == 0))]
        self._kinds_shared.add(kind)
        return [pickle.loads(each) for each in values]

    def miss(self, divisors: object) -> None:
        """This rank has gone on with its own divisors."""
        self.missed = zlib.crc32(repr(divisors).encode(), self.missed)

    def close(self) -> None:
        """This rank has reached a backward pass that reduces: nobody is to wait for it."""
        if self._store is not None and (self.count or self.reductions <= self._expected_until):
            self._store.set(key := self._key(self.count + 1), "off")
            self._spent.append(key)

    def reopen(self, counts: Sequence[int]) -> None:
        """That backward pass has shown how many exchanges each rank came to."""
        if any(counts):
            self._expected_until = self.reductions + _REDUCTIONS_EXPECTED
        self._has_waited_in_vain &= len(set(counts)) > 1
        self._is_off, self.count, self.missed, self._shared = False, 0, 0, min(counts)
        self.reductions += 1

    def _key(self, number: int) -> str:
        return f"torchcrew/losses/{self.reductions}/{number}"

    def _patience(self, kind: object) -> float:
        if kind is None:
            return _TIMEOUT if kind in self._kinds_shared else _PARTIAL_TIMEOUT
        # Ranks that wait for this one in a collective must not time out first.
        longest: float = self._store.timeout.total_seconds() / 2
        return longest if kind in self._kinds_shared else min(longest, _TIMEOUT)

    def _wait(self, key: str, seconds: float) -> None:
        start = time.monotonic()
        while not self._store.check([key]):
            if (waited := time.monotonic() - start) > seconds:
                self._has_waited_in_vain = True
                if seconds != _PARTIAL_TIMEOUT:
                    say(
                        f"rank {dist.get_rank()} waited {seconds:g} s for the others to run this "
                        "backward pass under no_sync, and takes it for one of its own"
                    )
                return
            time.sleep(min(waited / 8, 0.02))


_store_exchanges: "weakref.WeakKeyDictionary[object, StoreExchange]" = weakref.WeakKeyDictionary()


def store_exchange_of(group: Group) -> StoreExchange:
    group = group or world()
    if group not in _store_exchanges:
        _store_exchanges[group] = StoreExchange(group)
    return _store_exchanges[group]
