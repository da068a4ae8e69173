"""Which rank the others keep waiting for, and where it spends the extra time.

Ranks that meet in collectives take equally long for a step. So a rank that waits less than a
typical one works longer by just that much, and the difference is what it costs the run.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from torchcrew.diagnosis.observations import Frame
from torchcrew.text import subject

KEPT_PERIODS = 60
_SPANS = (18.0, 27.0, 54.0)  # In seconds. The longer ones show a small cost through more noise.
_FEWEST_PERIODS, _FEWEST_STEPS = 8, 12  # A delay that moves may stay for fewer by chance.
_LEAST_COST = 0.08  # Below a tenth, so that noise does not hide a rank that costs a tenth.
_CLEAR_COST = 0.1  # Noise can lift a small cost to this, so it is measured for longer.
_DOUBTFUL_COSTS, _GLANCE_SECONDS = (0.06, 0.14), 7.0
_PARTS = 4


class Tally(Struct):
    """The seconds that a rank has waited for others, and those that it has worked at each line."""

    waited: float = 0.0
    lines: list[tuple[Frame, float]] = []


class Period(Struct):
    """A rank's latest whole steps: about a second of them, or one if that takes longer."""

    seconds: float
    steps: int
    usual: Tally
    rare: Tally  # Of the steps that took far longer than most, as with an evaluation or a save.
    queued: float = 0.0  # The seconds for which it was ready to run, and had no CPU.
    cpus: int = 0  # The same for ranks that may use the same CPUs.
    end: float = 0.0  # By the hub's clock.
    unfed: float = 0.0  # The seconds for which it waited for the workers that load its training.


class Straggler(Struct, frozen=True):
    """A rank that lastingly costs the run `share` of its time."""

    rank: int
    share: float
    seconds: float  # For which that was measured.
    place: Frame | None = None  # None if no one line has much of the extra time.
    place_share: float = 0.0
    alike: tuple[int, ...] = ()  # Other ranks that would hold the run up without it.

    def describe(self, host: str) -> list[str]:
        lines = [
            f"Straggler: rank {self.rank} on {host} costs the run {self.share:.0%} of its time, "
            f"measured over {self.seconds:.0f} s"
        ]
        if place := self.place:
            part = "Most" if self.place_share > self.share / 2 else "The largest part"
            lines.append(f"{part} of its extra time goes to:")
            lines.append(f'  File "{place.file}", line {place.line}, in {place.function}')
            lines += [f"    {place.code}"] if place.code else []
        else:
            lines.append(
                "No one line has the extra time: its GPU or CPU is likely slower or busier"
            )
        if self.alike:
            others = subject(self.alike, "is", "are")
            lines.append(f"{others} slow too, so mending rank {self.rank} alone gains less")
        return lines


def find_straggler(periods: Mapping[int, Sequence[Period]]) -> Straggler | None:
    """The worst straggler, from each rank's periods, oldest first."""
    for span in _SPANS:
        windows = {rank: full for rank, own in periods.items() if (full := _window(own, span))}
        if len(windows) < 2:
            break
        # Long steps count if they are regular. But rank 0 rightly evaluates and saves now and then,
        # so its own count only if they are due to its loader's workers that fall behind.
        for with_rare in (True, False):
            found = _compare(windows, periods, with_rare=with_rare)
            if not found or (found.share < _CLEAR_COST and found.seconds < _SPANS[1]):
                continue
            if with_rare and found.rank == 0 and _unfed(windows[0]) < 0.75 * found.share:
                continue
            if not _was_held_up(periods[found.rank], len(windows[found.rank]), found.share):
                return found
    return None


def is_in_doubt(periods: Mapping[int, Sequence[Period]]) -> bool:
    """Whether some rank's latest cost is so near the limit that noise could decide."""
    recent = [latest(own, _GLANCE_SECONDS) for own in periods.values()]
    full = [own for own in recent if _seconds(own) >= _GLANCE_SECONDS]
    if len(full) < 2:
        return False
    own, *others = sorted(full, key=lambda each: _waiting(each, True))
    theirs, (least, most) = others[len(others) // 2], _DOUBTFUL_COSTS
    cost = _cost(own, theirs, True)
    return least <= cost <= most and not _is_starved(own, theirs, cost)


def latest(periods: Sequence[Period], span: float, fewest: int = 1) -> list[Period]:
    """The last periods that fill `span` seconds, or all of them."""
    found: list[Period] = []
    for period in reversed(periods):
        if span <= 0 and len(found) >= fewest:
            break
        found.append(period)
        span -= period.seconds
    return found[::-1]


def _window(periods: Sequence[Period], span: float) -> list[Period]:
    """The same, but nothing unless that is enough to judge by."""
    recent = latest(periods, span, _FEWEST_PERIODS)
    if sum(period.steps for period in recent) < _FEWEST_STEPS:
        recent = latest(periods, span, _FEWEST_STEPS)
    steps = sum(period.steps for period in recent)
    is_enough = len(recent) >= _FEWEST_PERIODS and steps >= _FEWEST_STEPS
    return recent if is_enough and _seconds(recent) >= span else []


def _compare(
    windows: Mapping[int, list[Period]], periods: Mapping[int, Sequence[Period]], *, with_rare: bool
) -> Straggler | None:
    """The rank that waits least, if it lastingly waits less than the median of the others."""
    waiting = {rank: _waiting(own, with_rare) for rank, own in windows.items()}
    suspect, *others = sorted(waiting, key=waiting.__getitem__)
    typical = others[len(others) // 2]
    own, theirs = windows[suspect], windows[typical]
    cost = waiting[typical] - waiting[suspect]
    if _LEAST_COST <= cost < _CLEAR_COST:
        # Of many windows, some show a small cost too high. If it is not new, all periods tell it.
        whole = list(periods[suspect]), list(periods[typical])
        before = whole[0][: -len(own)], whole[1][: -len(theirs)]
        if all(before) and _cost(*before, with_rare) > cost / 4:
            (own, theirs), cost = whole, _cost(*whole, with_rare)
    if cost < _LEAST_COST or _is_starved(own, theirs, cost):
        return None
    beside = [min(theirs, key=lambda other: abs(other.end - each.end)) for each in own]
    costs = [_cost([each], [other], with_rare) for each, other in zip(own, beside, strict=True)]
    if not _is_lasting(costs, len(windows)):
        return None
    extra = _line_shares(own, with_rare)
    for place, share in _line_shares(theirs, with_rare).items():
        extra[place] -= share
    notable = min(max(_LEAST_COST, cost / 3), 0.75 * cost)
    alike = tuple(sorted(rank for rank in others if waiting[typical] - waiting[rank] > notable))
    worst = max(extra, key=extra.__getitem__, default=None)
    if worst is None or extra[worst] < cost / 4:
        return Straggler(suspect, min(cost, 1.0), _seconds(own), alike=alike)
    return Straggler(suspect, min(cost, 1.0), _seconds(own), worst, extra[worst], alike)


def _was_held_up(periods: Sequence[Period], count: int, cost: float) -> bool:
    """Whether it has itself waited for late ranks before its last `count` periods.

    Then the delay moves, and may stay a while by chance. Only the longest span can show it to last.
    """
    before, since = list(periods)[:-count], list(periods)[-count:]
    if len(before) < _FEWEST_PERIODS:
        return False
    transfer = _waiting(since, False) / max(1 - cost, 0.1)  # Its share of steps without the delay.
    return _waiting(before, False) - transfer > max(cost / 4, _LEAST_COST / 2)


def _is_starved(own: Sequence[Period], theirs: Sequence[Period], cost: float) -> bool:
    """Whether it only gets less than another rank of the CPUs that they share.

    That is the kernel's choice among too many processes, and no fault of the rank or its host.
    """
    queued = [sum(period.queued for period in each) / _seconds(each) for each in (own, theirs)]
    unexplained = cost - (queued[0] - queued[1])
    return own[-1].cpus == theirs[-1].cpus and unexplained < max(_LEAST_COST / 2, cost / 8)


def _is_lasting(costs: Sequence[float], ranks: int) -> bool:
    """Whether the cost shows from the first period to the last, and is too steady to be chance.

    Among more ranks, some rank has a longer run of bad luck.
    """
    count, mean = len(costs), _mean(costs)
    parts = (costs[count * at // _PARTS : count * (at + 1) // _PARTS] for at in range(_PARTS))
    standard_error = math.sqrt(_mean([(cost - mean) ** 2 for cost in costs]) / (count - 1))
    is_certain = mean > (5 + math.log2(ranks) / 2) * standard_error
    return is_certain and all(_mean(part) >= mean / 2 for part in parts)


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _seconds(periods: Sequence[Period]) -> float:
    return sum(period.seconds for period in periods)


def _waiting(periods: Sequence[Period], with_rare: bool) -> float:
    waited = sum(period.usual.waited + with_rare * period.rare.waited for period in periods)
    return waited / _seconds(periods)


def _cost(own: Sequence[Period], theirs: Sequence[Period], with_rare: bool) -> float:
    return _waiting(theirs, with_rare) - _waiting(own, with_rare)


def _unfed(periods: Sequence[Period]) -> float:
    return sum(period.unfed for period in periods) / _seconds(periods)


def _line_shares(periods: Sequence[Period], with_rare: bool) -> defaultdict[Frame, float]:
    shares: defaultdict[Frame, float] = defaultdict(float)
    total = _seconds(periods)
    for period in periods:
        for place, seconds in period.usual.lines + period.rare.lines * with_rare:
            shares[place] += seconds / total
    return shares


def moving_part(waits: Collection[Mapping[int, float]]) -> float:
    """The part of all waiting that is due to delays, now of one rank and now of another.

    Each rank's seconds of waiting come by moment, and a moment has the same number on all ranks.
    What all ranks wait at one moment is the transfer itself, and what one rank always waits less
    is a lasting difference. This is the rest.
    """
    if len(waits) < 2 or not all(waits):
        return 0.0
    first, last = max(map(min, waits)), min(map(max, waits))
    totals = [sum(each for at, each in own.items() if first <= at <= last) for own in waits]
    common = set.intersection(*map(set, waits))
    transfer = sum(min(own[at] for own in waits) for at in common)
    return (min(totals) - transfer) / _mean(totals) if any(totals) else 0.0
