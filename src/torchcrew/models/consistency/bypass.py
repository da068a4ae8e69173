"""Comparing replicas that step with no reduction. One rank may do so alone, so the store serves."""

import os
import time
import weakref
from typing import Any

from torchcrew.torch_private.groups import store_of

_ARRIVAL_SECONDS = 2.0  # So that all ranks raise. A later one still sees the others' digests.
_made: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class StoreComparison:
    """One comparison of digests. All ranks of the group must make theirs in the same order."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._number = _made[group] = _made.get(group, 0) + 1

    def differ(self, digest: bytes) -> bool:
        """Whether any two of the ranks that have come brought different digests."""
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun keeps its store.
        store, key = store_of(self._group), f"torchcrew/bypass/{attempt}/{self._number}"
        if store is None:
            return False
        if store.compare_set(key, "", digest.hex()).decode() != digest.hex():
            store.set(f"{key}/differ", "")
        store.add(f"{key}/arrived", 1)
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        while store.add(f"{key}/arrived", 0) < self._group.size() and time.monotonic() < deadline:
            time.sleep(0.01)
        return bool(store.check([f"{key}/differ"]))
