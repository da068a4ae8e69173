"""The losses that no weighing makes right. All ranks hold all accounts, so all raise."""

import math
import weakref
from typing import Any

from torchcrew.errors import UsageError
from torchcrew.models.consistency.findings import are_checks_on
from torchcrew.models.losses import doubts, totals
from torchcrew.models.losses.accounts import INSIDE_CURVE, LossAccount
from torchcrew.models.losses.exported import RETURNED
from torchcrew.models.losses.factors import TermAccount
from torchcrew.models.losses.forwards import MarkedForward

# For each model, the divisors that have differed between the ranks, by their place in the loss.
_counts: "weakref.WeakKeyDictionary[Any, set[object]]" = weakref.WeakKeyDictionary()


def refuse_unweighable(accounts: list[LossAccount], forward: MarkedForward) -> None:
    _refuse_ambiguous_sums(accounts)
    _refuse_statistics(accounts)
    _refuse_unfollowed(accounts)
    _refuse_unlike_formulas(accounts)
    _refuse_missed_passes(accounts)
    if len({len(each.rows) for each in accounts}) != 1:
        return
    for number, column in enumerate(zip(*(each.rows for each in accounts), strict=True)):
        rows = [row for row in column if row.is_real] or list(column)
        if any(row.hidden_counts or row.is_hidden_sum for row in rows) and are_checks_on():
            _refuse_hidden_divisors(rows)
        if (model := forward.model()) is not None and any(
            r.kind == "sum" or r.in_doubt for r in rows
        ):
            place = number, len(accounts[0].rows)
            doubts.judge(model, place, [row.in_doubt for row in rows], forward.ranks)
            if rows[0].divisors or rows[0].floor:
                _refuse_unseen_floors(rows, place, _counts.setdefault(model, set()))


def _refuse_unseen_floors(rows: list[TermAccount], place: object, counts: set[object]) -> None:
    for number, divisors in enumerate(zip(*(row.divisors for row in rows), strict=False)):
        if len(set(divisors)) > 1 and divisors != tuple(row.samples for row in rows):
            counts.add((place, number))
    is_raised = any(row.floor and row.floor.raw is None for row in rows)
    may_be_raised = any(
        (place, number) in counts or (row.is_over_a_count and len(row.ones) == len(row.divisors))
        for row in rows
        for number in row.ones
        if row.samples > 1 or (place, number) in counts
    )
    if (is_raised or may_be_raised) and are_checks_on():
        raise UsageError(
            "This loss divides a sum by a count that one rank may have raised to 1 from 0, and "
            "torchcrew has not seen the count itself, so it cannot add the ranks' counts up. Take "
            "the floor after the model's call, as in total / count.clamp(min=1), or first replace "
            'the count by torchcrew.all_reduce(count.double(), "mean")'
        )


def _refuse_hidden_divisors(rows: list[TermAccount]) -> None:
    """A term that hides its divisor is weighed by the samples, so each count must follow those."""

    def is_shared(count: float, own: TermAccount, other: TermAccount) -> bool:
        scaled = count * other.samples / (own.samples or 1)
        return any(n == count or math.isclose(n, scaled, rel_tol=1e-6) for n in other.hidden_counts)

    where = "This loss comes from a custom autograd function or a reentrant checkpoint"
    if any(row.is_hidden_sum for row in rows):
        raise UsageError(
            f"{where}, which hides that it is a sum, so the ranks' gradients would be averaged. "
            "Have that code return each element's loss and add them up afterwards, or pass "
            "use_reentrant=False to the checkpoint"
        )
    if not all(row.hidden_counts and row.divisors == rows[0].divisors for row in rows):
        return
    pairs = [(rows[0], other) for other in rows] + [(own, rows[0]) for own in rows]
    if not all(is_shared(n, own, other) for own, other in pairs for n in own.hidden_counts):
        raise UsageError(
            f"{where}, which takes a count that differs between the ranks, and hides what it "
            "divides by. Have that code return a sum and divide it afterwards, as in "
            "total / mask.sum(), or pass use_reentrant=False to the checkpoint"
        )


def _refuse_missed_passes(accounts: list[LossAccount]) -> None:
    came_all = len({each.store_exchanges for each in accounts}) == 1
    if came_all and len({each.missed for each in accounts}) > 1:
        raise UsageError(
            "A rank came so late to a backward pass under no_sync that the others had stopped "
            "waiting, and the ranks' losses have different divisors, so the gradients are not "
            "those of the global batch. Call torchcrew.barrier() after long work on one rank"
        )


def _refuse_ambiguous_sums(accounts: list[LossAccount]) -> None:
    if any(row.is_ambiguous for each in accounts for row in each.rows):
        raise UsageError(
            "This loss is a sum with a weight for each element, and nothing shows whether the "
            "weights make a mean of it, so it may be right to add the ranks' gradients up or to "
            "average them. For a sum, multiply it by torchcrew.get_world_size(). For a mean, "
            "divide last, as in (values * weights).sum() / weights.sum()"
        )


def _refuse_statistics(accounts: list[LossAccount]) -> None:
    names = [row.statistic for each in accounts for row in each.rows if row.statistic]
    if any(each.statistics for each in accounts):
        taken = [a.statistics for a in accounts if a.samples > 1 or (a.samples and a.statistics)]
        seen = [{value for _, witness in each for value in witness} for each in taken]
        alike = set.intersection(*seen) if seen else set()
        unlike = [{name for name, own in each if alike.isdisjoint(own)} for each in taken]
        is_logged = not all(RETURNED in each for each in unlike)  # As by rank 0 alone.
        names += sorted(n for each in unlike for n in each if not (is_logged and n == RETURNED))
    if names and are_checks_on():
        raise UsageError(
            f"This loss takes the {names[0]} across the batch, and each rank sees only its own "
            f"samples. {totals.REMEDY}. To keep it within each rank, set TORCHCREW_CHECKS=0"
        )


def _refuse_unfollowed(accounts: list[LossAccount]) -> None:
    causes = [each.unfollowed for each in accounts if each.unfollowed]
    if causes and are_checks_on():
        raise UsageError(f"The ranks' parts of this loss cannot be joined. It {causes[0]}")


def _refuse_unlike_formulas(accounts: list[LossAccount]) -> None:
    formulas = [[row.formula for row in each.rows if row.formula] for each in accounts]
    if any(each != formulas[0] for each in formulas):
        raise totals.not_joinable("its form or its constants differ between the ranks")
    if any(INSIDE_CURVE in each for each in formulas):
        raise totals.not_joinable("it is inside a function of a value that cannot be followed")
