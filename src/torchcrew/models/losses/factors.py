"""The factor by which a rank must scale a term, for the ranks' mean to be the global batch's.

One process divides all of a term's elements by one number. So each rank's divisor is replaced by
the ranks' mean divisor, which changes nothing where the script has already done so. Numbers that
lie on a device stay there, and no choice here waits for one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchcrew.errors import UsageError
from torchcrew.models.losses.doubts import Constants


class OnDevice(NamedTuple):
    """A number that travels from device to device, by its place among its rank's."""

    place: int


Sent = float | OnDevice
TINY = 1e-4  # So little in place of a count only keeps it from being 0.


class Floor(NamedTuple):
    """A count that is raised to `least` before it divides."""

    raw: float | None  # None if it has been raised, or may have been, and was not seen before.
    least: float


class TermAccount(NamedTuple):
    """What a rank tells the others of one term. Most fields are those of `Term`."""

    kind: str
    samples: int  # 0 on a rank that holds only repeats.
    is_real: bool
    is_of_data: bool
    is_total: bool = False  # A sum that the script does not mean to be averaged.
    constant: float | None = None  # Its factor, if only that says so.
    is_per_sample: bool = False  # It is of one sample, or its divisor is among its weights.
    is_selection: bool = False
    is_over_a_count: bool = False  # See sums.is_over_a_count.
    shape: tuple[int, ...] | None = ()
    own_divisor: Sent = 1.0
    elements: Sent = 0.0
    divisors: tuple[Sent, ...] = ()
    multipliers: tuple[Sent, ...] = ()
    statistic: str | None = None  # See terms.statistic_in.
    is_ambiguous: bool = False  # See sums.may_be_weighted_mean.
    operations: int = 0  # A checksum of its last ones, by which a new loss is noticed.
    in_doubt: Constants | None = None
    hidden_counts: tuple[float, ...] = ()  # See hidden.Inside.
    is_hidden_sum: bool = False
    is_fixed: bool = False  # See counts.Reading.
    floor: Floor | None = None
    ones: tuple[int, ...] = ()  # The places of divisors of 1 that may have been raised from 0.
    summing: tuple[int, bool] | None = None  # See counts.Reading.
    formula: str = ""  # The outline of a term whose totals are joined.

    def form(self) -> tuple[str, int, int]:
        return self.kind, len(self.divisors), len(self.multipliers)

    def is_stand_in(self) -> bool:
        """Whether it is like `output.sum() * 0`, on a rank that has nothing to take a mean of."""
        return self.kind == "sum" and 0.0 in self.multipliers


class RankNumbers:
    """The ranks' numbers as vectors. `values` holds those from devices, a row for each rank."""

    def __init__(self, values: Tensor | None) -> None:
        self._from_devices = values

    def column(self, numbers: Sequence[Sent]) -> Tensor:
        known = [0.0 if isinstance(number, OnDevice) else number for number in numbers]
        column = torch.tensor(known, dtype=torch.float64, device="cpu")
        if self._from_devices is None:
            return column
        if isinstance(numbers[0], OnDevice) and len(set(numbers)) == 1:
            return self._from_devices[:, numbers[0].place]
        column = column.to(self._from_devices.device, non_blocking=True)
        for rank, number in enumerate(numbers):
            if isinstance(number, OnDevice):
                column[rank] = self._from_devices[rank, number.place]
        return column


def line_up(losses: Sequence[list[TermAccount]]) -> list[list[TermAccount]] | None:
    """Each term's accounts from all ranks. None if the ranks' terms cannot be paired.

    A rank may lack the last ones, as after `if chosen.any(): loss += errors[chosen].mean()`.
    """
    longest, shortest = max(losses, key=len), min(map(len, losses))
    if shortest < len(longest):
        forms = [row.form() for row in longest]
        if not shortest or any(row.is_per_sample for loss in losses for row in loss):
            return None
        if all(row.is_selection and row.kind == "mean" for row in longest[shortest - 1 :]):
            raise UsageError(
                f"The ranks' losses add up different numbers of means, {list(map(len, losses))}, "
                "each over chosen elements, so nothing says which belong together. Keep every "
                "term on every rank, as (values * chosen).sum() / chosen.sum().clamp(min=1)"
            )
        is_prefix = all([row.form() for row in loss] == forms[: len(loss)] for loss in losses)
        is_loop = forms[shortest] == forms[shortest - 1] and not longest[shortest].is_selection
        if is_loop or not is_prefix:
            return None

    def absent(row: TermAccount, loss: list[TermAccount]) -> TermAccount:
        is_masked = row.shape is None or (
            row.kind == "sum" and row.elements != math.prod(row.shape)
        )
        if is_masked and (row.kind == "mean" or row.divisors):
            return TermAccount("sum", 0, False, True, multipliers=(0.0,))
        return TermAccount("absent", loss[0].samples, loss[0].is_real, True)

    return [
        [loss[number] if number < len(loss) else absent(row, loss) for loss in losses]
        for number, row in enumerate(longest)
    ]


def factors_of(rows: Sequence[TermAccount], table: RankNumbers) -> Tensor:
    """Each rank's factor for a term, of which `rows` holds each rank's account."""
    usual = next((row for row in rows if not row.is_stand_in()), rows[0])
    rows = [
        usual._replace(is_real=False, samples=0, own_divisor=0.0, elements=0.0)
        if row.is_stand_in() and row.form() != usual.form()
        else row
        for row in rows
    ]
    real = table.column([row.is_real for row in rows])
    counted = [row for row in rows if row.is_real] or rows
    if counted[0].summing and all(row.summing == counted[0].summing for row in counted):
        place, is_undone = counted[0].summing
        return _times_a_count(rows, table, place) / (len(rows) if is_undone else 1)
    if len(counted) < len(rows) and all(row.is_fixed for row in counted):
        return real  # One process divides by a full batch too.
    floors = [row.floor for row in counted if row.floor]
    if len(floors) == len(counted) and any((each.raw or 0) < each.least for each in floors):
        total = max(sum(each.raw or 0 for each in floors), floors[0].least)
        divisors = [max(row.floor.raw or 0, row.floor.least) if row.floor else 0 for row in rows]
        return real * table.column(divisors) * len(rows) / total
    if all(row.is_total and row.constant == counted[0].constant for row in counted):
        return real * len(rows)
    is_undivided = usual.kind == "sum" and usual.is_of_data and not usual.divisors
    if is_undivided and all(len(rows) in row.multipliers for row in rows):
        return real  # The script has undone the averaging itself.
    if _hides_its_divisor(rows):
        return by_samples([row.samples for row in rows], table)
    return _by_divisors(rows, table, real)


def factors_of_unpaired(losses: Sequence[list[TermAccount]], table: RankNumbers) -> Tensor | None:
    """Each rank's factor if its terms of the data are all totals, however many there are."""
    of_data = [[row for row in loss if row.is_of_data] for loss in losses]
    if not all(rows and all(row.is_total for row in rows) for rows in of_data):
        return None
    return table.column([rows[0].is_real for rows in of_data]) * len(losses)


def by_samples(samples: Sequence[int], table: RankNumbers) -> Tensor:
    return _shares(table.column(samples))


def _times_a_count(rows: Sequence[TermAccount], table: RankNumbers, place: int) -> Tensor:
    """For a mean that one process multiplies by the sum of the ranks' multipliers at `place`."""
    counts = table.column([(*row.multipliers, 0.0)[place if row.summing else -1] for row in rows])
    means = [
        row._replace(
            multipliers=row.multipliers[:place] + row.multipliers[place + 1 :],
            summing=None,
            is_total=False,
            is_fixed=False,
        )
        if row.summing
        else row
        for row in rows
    ]
    is_fixed = all(row.is_fixed for row in rows if row.is_real)
    total = (counts * table.column([row.is_real or is_fixed for row in rows])).sum()
    return torch.where(counts != 0, factors_of(means, table) * total / counts, 0.0)


def _hides_its_divisor(rows: Sequence[TermAccount]) -> bool:
    """Whether the term is best taken for a mean over samples."""
    first = rows[0]
    if len({row.form() for row in rows}) > 1 or all(row.is_per_sample for row in rows):
        return True
    scales = {(row.shape, row.divisors, row.multipliers) for row in rows}
    counted = first.shape is None or any(isinstance(each, OnDevice) for each in first.divisors)
    return len(scales) == 1 and not counted and len({r.samples for r in rows if r.is_real}) > 1


def _by_divisors(rows: Sequence[TermAccount], table: RankNumbers, real: Tensor) -> Tensor:
    first, is_padded = rows[0], not all(row.is_real for row in rows)
    count = table.column([row.own_divisor for row in rows])
    elements = table.column([row.elements for row in rows])
    outer = torch.ones_like(count)
    # Counts that the script has added up over the ranks itself, and whether it has done so.
    summed: list[tuple[Tensor, Tensor]] = []
    by_own_count = torch.zeros_like(count[0], dtype=torch.bool)
    for numbers in zip(*(row.divisors for row in rows), strict=True):
        divisor = table.column(numbers).abs()
        if first.kind == "sum":
            # A rank without elements often divides by 1, where it should count as 0.
            is_own = _alike(divisor, elements.clamp(min=1))
            differs = (divisor != divisor[0]).any()
            by_own_count = by_own_count | is_own | differs
            is_no_size = table.column([row.is_over_a_count or row.samples > 1 for row in rows])
            may_be_clamped = is_no_size.bool() & (divisor == 1)
            is_empty = may_be_clamped & (elements == 0)
            if len(first.divisors) > 1:
                is_empty = is_empty & differs
            divisor = torch.where(is_own | is_empty, elements, divisor)
            if is_padded:
                is_times_ranks = len(rows) in first.multipliers
                total = elements.sum() if is_times_ranks else elements.mean()
                summed.append((elements, _alike(divisor, total)))
        outer = outer * divisor
    summed = [(counts, by_hand & ~by_own_count) for counts, by_hand in summed]
    weights = count * outer
    varying = [
        table.column(numbers)
        for numbers in zip(*(row.multipliers for row in rows), strict=True)
        if len(set(numbers)) > 1 or isinstance(numbers[0], OnDevice)
    ]
    if varying:
        samples = table.column([row.samples or 1 for row in rows])
        stack = torch.stack(varying)
        scale = torch.where((stack == stack[:, :1]).all(1, keepdim=True), 1, stack).prod(0).abs()
        weights = _without_hand_weights(scale, count, outer, samples)
        if is_padded:
            summed.append((count, _alike(scale, count / count.mean())))
    factors = _shares(weights * real) * real
    if is_padded and first.kind == "sum" and len(rows) in first.multipliers:
        # The script has undone the averaging of a sum over a constant.
        is_constant = ~by_own_count & (elements % outer != 0).all() & (not first.is_over_a_count)
        factors = torch.where(is_constant, real, factors)
    if first.kind == "sum" and len(first.divisors) == 1 and isinstance(first.divisors[0], OnDevice):
        is_of_none = (outer == outer[0]).all() & (outer[0] <= TINY)  # No rank has counted any.
        factors = torch.where(is_of_none, real * len(rows), factors)
    for counts, by_hand in summed:  # The script has counted the repeats too.
        true = (real * counts).sum()
        factors = torch.where(by_hand & (true > 0), real * counts.sum() / true, factors)
    return factors


def _without_hand_weights(scale: Tensor, count: Tensor, outer: Tensor, samples: Tensor) -> Tensor:
    """The term's divisors, where its multiplier `scale` may differ by rank.

    A multiplier that follows the counts, or is one over a count, is the script's own weighing.
    Any other, such as mixup's, is left to do what it does.
    """
    whole = count * outer
    ratio = count / scale
    is_inverse = (
        (scale <= 1) & ((ratio - ratio.round()).abs() <= (1e-6 * ratio).clamp(max=0.005))
    ).all()
    is_weight = is_inverse | _in_proportion(scale, samples) | _in_proportion(1 / scale, samples)
    weights = torch.where(is_weight & (scale > 0).all(), whole / scale, whole)
    weights = torch.where(_in_proportion(scale, count), outer, weights)
    return torch.where(_in_proportion(scale, whole), 1.0, weights)


def _alike(first: Tensor, second: Tensor) -> Tensor:
    return ((first - second).abs() <= 1e-6 * second.abs()).all()  # They may have been float32.


def _in_proportion(first: Tensor, second: Tensor) -> Tensor:
    return _alike(first * second.sum(), second * first.sum()) & (first.sum() > 0)


def _shares(weights: Tensor) -> Tensor:
    """The weights over their mean. All are exactly 1 if they are equal, or make no sense."""
    mean = weights.mean()
    is_usable = (mean > 0) & (mean < math.inf) & (weights != weights[0]).any()
    return torch.where(is_usable, weights / mean, 1.0)
