"""Turn what the ranks logged between two flushes into rows, matching metrics by name."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchcrew.metrics.pooling import Array, Groups
from torchcrew.metrics.rows import VERSION, Row, Stat, Timer
from torchcrew.metrics.text import Means

Entry = tuple[int, str, float, float]  # Step, name, value, weight.


@dataclass
class Share:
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
    """The names, steps, codes, values and weights of a Share. Weight zero counts for nothing."""
    kept = [entry for entry in entries if entry[3]]
    names: dict[str, int] = {}
    steps = np.array([entry[0] for entry in kept], dtype=np.int64)
    codes = np.array([names.setdefault(entry[1], len(names)) for entry in kept], dtype=np.int32)
    values = np.array([entry[2] for entry in kept], dtype=np.float64)
    weights = np.array([entry[3] for entry in kept], dtype=np.float64)
    cells = Groups(steps, codes)
    means = cells.mean(values, weights)
    return list(names), cells.first(steps), cells.first(codes), means, cells.sum(weights)


class _Table:
    """Every rank's share, end to end, under one numbering of the names."""

    def __init__(self, shares: Sequence[Share]) -> None:
        self.names = list(dict.fromkeys(name for share in shares for name in share.names))
        code = {name: index for index, name in enumerate(self.names)}
        self.codes = np.concatenate(
            [np.array([code[name] for name in s.names], dtype=np.int64)[s.codes] for s in shares]
        )
        self.steps = np.concatenate([share.steps for share in shares])
        self.values = np.concatenate([share.values for share in shares])
        self.weights = np.concatenate([share.weights for share in shares])
        self.ranks = np.repeat(np.arange(len(shares)), [len(share.steps) for share in shares])

    def nonfinite_ranks(self, groups: Groups) -> dict[int, tuple[int, ...]]:
        found = defaultdict(set)
        for position in np.flatnonzero(~np.isfinite(self.values)):
            found[int(groups.member_of[position])].add(int(self.ranks[position]))
        return {group: tuple(sorted(ranks)) for group, ranks in found.items()}


def merge(shares: Sequence[Share]) -> tuple[list[Row], Means]:
    """A row for each step, in order, and each metric's mean over all of them."""
    table = _Table(shares)
    if not table.names:
        return [], Means()
    # Hosts' clocks differ, so the lowest rank that logged a step dates it.
    times = {step: round(time, 6) for share in shares[::-1] for step, time in share.times.items()}
    rows = [Row(VERSION, step, times[step], stats) for step, stats in _by_step(table).items()]
    rows[-1].timers = _timers(shares)
    metrics = Groups(table.codes)
    means = dict(zip(table.names, metrics.mean(table.values, table.weights).tolist(), strict=True))
    flagged = {table.names[code]: ranks for code, ranks in table.nonfinite_ranks(metrics).items()}
    return rows, Means(means, rows[-1].step, set(rows[-1].timers), flagged)


def _by_step(table: _Table) -> dict[int, dict[str, Stat]]:
    cells = Groups(table.steps, table.codes)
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


def _timers(shares: Sequence[Share]) -> dict[str, Timer]:
    timers = {}
    for name in dict.fromkeys(name for share in shares for name in share.timers):
        totals = [share.timers.get(name, (0.0, 0)) for share in shares]
        timers[name] = Timer([seconds for seconds, _ in totals], [calls for _, calls in totals])
    return timers
