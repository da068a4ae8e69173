"""Merging what the ranks logged between two flushes into rows, by name and in float64."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchcrew.metrics.formats import VERSION, Row, Stat, Timer
from torchcrew.metrics.text import Means

Array = NDArray[Any]

Entry = tuple[int, str, float, float]  # Step, name, value, weight.


class KeyGroups:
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


@dataclass
class RankMetrics:
    """One rank's part of a flush: one mean for each step and name."""

    host: str
    names: list[str]
    steps: Array
    codes: Array  # Positions in `names`.
    values: Array
    weights: Array
    times: dict[int, float]
    timers: dict[str, tuple[float, int]]  # Seconds and calls.


def condense(entries: Sequence[Entry]) -> tuple[list[str], Array, Array, Array, Array]:
    """The columns of RankMetrics, from names to weights. Weight zero counts for nothing."""
    kept = [entry for entry in entries if entry[3]]
    names: dict[str, int] = {}
    steps = np.array([entry[0] for entry in kept], dtype=np.int64)
    codes = np.array([names.setdefault(entry[1], len(names)) for entry in kept], dtype=np.int32)
    values = np.array([entry[2] for entry in kept], dtype=np.float64)
    weights = np.array([entry[3] for entry in kept], dtype=np.float64)
    cells = KeyGroups(steps, codes)
    means = cells.mean(values, weights)
    return list(names), cells.first(steps), cells.first(codes), means, cells.sum(weights)


class _Columns:
    """Every rank's share, end to end, under one numbering of the names."""

    def __init__(self, shares: Sequence[RankMetrics]) -> None:
        self.names = list(dict.fromkeys(name for share in shares for name in share.names))
        code = {name: index for index, name in enumerate(self.names)}
        self.codes = np.concatenate(
            [np.array([code[name] for name in s.names], dtype=np.int64)[s.codes] for s in shares]
        )
        self.steps = np.concatenate([share.steps for share in shares])
        self.values = np.concatenate([share.values for share in shares])
        self.weights = np.concatenate([share.weights for share in shares])
        self.ranks = np.repeat(np.arange(len(shares)), [len(share.steps) for share in shares])

    def nonfinite_ranks(self, groups: KeyGroups) -> dict[int, tuple[int, ...]]:
        found = defaultdict(set)
        for position in np.flatnonzero(~np.isfinite(self.values)):
            found[int(groups.member_of[position])].add(int(self.ranks[position]))
        return {group: tuple(sorted(ranks)) for group, ranks in found.items()}


def merge(shares: Sequence[RankMetrics]) -> tuple[list[Row], Means]:
    """A row for each step, in order, and each metric's mean over all of them."""
    table = _Columns(shares)
    if not table.names:
        return [], Means()
    # Hosts' clocks differ, so the lowest rank that logged a step dates it.
    times = {step: round(time, 6) for share in shares[::-1] for step, time in share.times.items()}
    rows = [Row(VERSION, step, times[step], stats) for step, stats in _by_step(table).items()]
    rows[-1].timers = _timers(shares)
    metrics = KeyGroups(table.codes)
    means = dict(zip(table.names, metrics.mean(table.values, table.weights).tolist(), strict=True))
    flagged = {table.names[code]: ranks for code, ranks in table.nonfinite_ranks(metrics).items()}
    return rows, Means(means, rows[-1].step, set(rows[-1].timers), flagged)


def _by_step(table: _Columns) -> dict[int, dict[str, Stat]]:
    cells = KeyGroups(table.steps, table.codes)
    flagged = table.nonfinite_ranks(cells)
    columns = (
        cells.first(table.steps),
        cells.first(table.codes),
        cells.mean(table.values, table.weights),
        cells.min(table.values),
        cells.max(table.values),
        cells.std(table.values),
        cells.sum(table.weights),
        cells.sizes,
    )
    steps: dict[int, dict[str, Stat]] = defaultdict(dict)
    for cell, (step, code, *fields) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
        steps[step][table.names[code]] = stat = Stat(*fields)
        stat.nonfinite_ranks = flagged.get(cell, ())
    return steps


def _timers(shares: Sequence[RankMetrics]) -> dict[str, Timer]:
    timers = {}
    for name in dict.fromkeys(name for share in shares for name in share.timers):
        totals = [share.timers.get(name, (0.0, 0)) for share in shares]
        timers[name] = Timer([seconds for seconds, _ in totals], [calls for _, calls in totals])
    return timers
