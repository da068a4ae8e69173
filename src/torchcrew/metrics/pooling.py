"""Weighted means over groups of values, in float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Groups:
    """The positions at which the keys are equal, in order of the keys, first key first."""

    def __init__(self, *keys: Array) -> None:
        self._order = np.lexsort(keys[::-1])
        fresh = np.zeros(len(self._order), dtype=bool)
        fresh[:1] = True
        for key in keys:
            ordered = key[self._order]
            fresh[1:] |= ordered[1:] != ordered[:-1]
        self._starts = np.flatnonzero(fresh)
        self.sizes = np.diff(self._starts, append=len(fresh))
        self.member_of = np.empty(len(fresh), dtype=np.int64)  # The group at each position.
        self.member_of[self._order] = np.cumsum(fresh) - 1

    def first(self, values: Array) -> Array:
        return values[self._order[self._starts]]

    def sum(self, values: Array) -> Array:
        return self._reduce(np.add, values)

    def min(self, values: Array) -> Array:
        return self._reduce(np.minimum, values)

    def max(self, values: Array) -> Array:
        return self._reduce(np.maximum, values)

    @np.errstate(all="ignore")
    def mean(self, values: Array, weights: Array) -> Array:
        # Scaling the weights first avoids overflow, and clipping keeps equal values exact.
        shares = weights / self.sum(weights)[self.member_of]
        mean: Array = np.clip(self.sum(values * shares), self.min(values), self.max(values))
        return mean

    @np.errstate(all="ignore")
    def std(self, values: Array) -> Array:
        """The population standard deviation, with every member counting alike."""
        ones = np.ones(len(values))
        deviations = values - self.mean(values, ones)[self.member_of]
        std: Array = np.sqrt(self.mean(deviations**2, ones))
        return std

    @np.errstate(all="ignore")
    def _reduce(self, operation: np.ufunc, values: Array) -> Array:
        return operation.reduceat(values[self._order], self._starts)
