"""What a rank tells the others of its loss, at the start of a backward pass."""

import itertools
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from torchcrew.models.losses import counts, doubts, hidden, sums, terms
from torchcrew.models.losses.curves import Curve, Number
from torchcrew.models.losses.factors import (
    OnDevice,
    Sent,
    TermAccount,
)
from torchcrew.models.losses.forwards import MarkedForward
from torchcrew.models.losses.terms import Term
from torchcrew.models.losses.tracing import tracer
from torchcrew.runtime import updates

INSIDE_CURVE = "inside a curve"

# For each model's sums, by their place in the loss: the factor so far, if it is a fixed weight.
_weights: "weakref.WeakKeyDictionary[Any, dict[object, float | None]]" = weakref.WeakKeyDictionary()


class LossAccount(NamedTuple):
    rows: list[TermAccount]
    operands: list[tuple[Sent, ...]]  # For each curve: values, each with its inner coefficients.
    samples: int  # For ranks whose losses have different terms.
    on_device: int
    store_exchanges: int
    missed: int  # A checksum of its divisors in those exchanges to which not all ranks came.
    needs_watching: bool = False  # Whether the tracer must see its counts in each pass.
    statistics: tuple[tuple[str, list[float]], ...] = ()  # See origins.Statistic.
    unfollowed: str | None = None  # Why a term cannot be joined, whose calls were not followed.


def account_of(
    found: list[Term], curves: list[Curve], forward: MarkedForward, values: list[Tensor]
) -> LossAccount:
    """`values` receives the numbers that lie on a device."""

    def send(number: Any) -> Sent:
        if hasattr(number, "to_local"):
            number = number.to_local()
        if isinstance(number, Tensor) and _is_at_hand(number):
            number = number.item()
        if not isinstance(number, Tensor):
            return float(abs(number) if isinstance(number, complex) else number)
        values.append(number)
        return OnDevice(len(values) - 1)

    is_followed = bool(tracer.passes or tracer.watched)
    picks = [terms.picks_one_sample(term, forward.samples or 1) for term in found]
    places = ["loop" if is_pick else number for number, is_pick in enumerate(picks)]
    readings = [counts.read(*each, is_followed) for each in zip(found, places, strict=True)]
    found = [reading.term for reading in readings]
    constants = [_total_factor(each, (number, len(found))) for number, each in enumerate(readings)]
    has_total = 1 in constants
    loops = sum(picks) % (forward.samples or 1) == 0
    is_summed = loops and _is_summed_loop(list(itertools.compress(found, picks)), forward)
    rows = []
    for number, (term, constant, is_pick) in enumerate(zip(found, constants, picks, strict=True)):
        if term.kind == "joined":
            outline = INSIDE_CURVE if term.below else terms.formula_of(term.node).outline()
            rows.append(TermAccount("joined", 1, is_real=True, is_of_data=True, formula=outline))
            continue
        if terms.is_of_shards(term):
            rows.append(TermAccount("other", 1, is_real=True, is_of_data=False))
            continue
        own, is_sum = term.forward or forward, sums.is_undivided(term)
        # Weights that add up to 1 make a mean of a sum.
        is_weighted = is_sum and not (term.multipliers or has_total or sums.is_unweighted(term))
        # With a script's own batches, what may be a sum is averaged, as DDP does.
        is_counted = own.share.samples is not None or terms.may_be_mean(term)
        is_total = constant is not None or (is_sum and has_total) or (is_pick and is_summed)
        is_shared, reading = own.ranks > 1, readings[number]
        rows.append(
            TermAccount(
                term.kind,
                samples=own.samples if is_counted else 1,
                is_real=own.share.weight > 0,
                is_of_data=term.forward is not None and not term.below,
                is_total=is_total,
                constant=None if has_total or is_summed else constant,
                is_per_sample=is_weighted or (is_pick and (loops or term.is_selection)),
                is_selection=term.is_selection,
                is_over_a_count=(is_over_a_count := sums.is_over_a_count(term)),
                shape=None if is_over_a_count else term.shape,
                own_divisor=send(term.count),
                elements=send(term.elements) if term.divisors else 0.0,
                divisors=tuple(map(send, term.divisors)),
                multipliers=tuple(map(send, term.multipliers)),
                statistic=_statistic_in(term) if is_shared and tracer.passes else None,
                operations=zlib.crc32("".join(node.name() for node in term.way[:3]).encode()),
                is_ambiguous=is_shared and not is_total and sums.may_be_weighted_mean(term),
            )
        )
        if is_shared and term.forward and (term.divisors or term.multipliers):
            rows[-1] = _with_counts(rows[-1], reading)
        if (
            is_shared
            and term.forward
            and (reading.in_doubt or not (term.kind == "mean" or is_total))
        ):
            rows[-1] = _with_doubts(rows[-1], reading, (number, len(found)))
    of_one_sample = {
        number for number, row in enumerate(rows) if row.is_per_sample and picks[number]
    }

    def numbers_of(curve: Curve) -> Iterator[Number]:
        below = {number for operand in curve.operands for number in operand.terms}
        if 0 < len(below & of_one_sample) * (forward.samples or 1) <= len(of_one_sample):
            return  # It is of one sample, in a loop over them, and right as it is.
        for operand in curve.operands:
            yield operand.value
            yield from (coefficient for _, coefficient in operand.inner)

    operands = [tuple(map(send, numbers_of(curve))) for curve in curves]
    store = forward.by_store
    exchanges, missed = (store.count, store.missed) if store else (0, 0)
    samples = next((row.samples for row in rows if row.is_of_data), forward.samples)
    needs_watching = forward.ranks > 1 and (
        any(each.needs_watching for each in readings) or any(row.hidden_counts for row in rows)
    )
    return LossAccount(rows, operands, samples, len(values), exchanges, missed, needs_watching)


def _with_counts(row: TermAccount, reading: counts.Reading) -> TermAccount:
    if summing := reading.summing:
        return row._replace(summing=summing, is_total=not summing[1], is_fixed=reading.is_fixed)
    if epsilon := reading.epsilon():
        return row._replace(is_total=True, constant=epsilon)
    if row.kind != "sum":
        return row
    return row._replace(floor=reading.floor, ones=reading.ones, is_fixed=reading.is_fixed)


def _with_doubts(row: TermAccount, reading: counts.Reading, place: object) -> TermAccount:
    """The row with what tells whether a divisor is as it seems."""
    term = reading.term
    ranks, model = term.forward.ranks, term.forward.model()
    if (inside := hidden.inside(term.node)) and not sums.is_divided_by_hand(term, ranks):
        is_bare = not (inside.counts or term.divisors or term.multipliers or term.below)
        return row._replace(
            hidden_counts=tuple(sorted({float(each) for each in inside.counts})),
            is_hidden_sum=inside.sums and is_bare and term.forward.share.samples is not None,
        )
    if model is None or not (reading.in_doubt or (term.kind == "sum" and not reading.has_count)):
        return row
    is_new = bool(tracer.passes) if reading.in_doubt else tracer.has_judged(term.node)
    is_open = doubts.is_open(model, place, is_new)
    found = (reading.in_doubt or sums.constants_in_doubt(term, ranks)) if is_open else None
    if found is None or any(map(tracer.has_read, found[0])):
        return row
    divisors, factors = map(tuple, found)
    return row._replace(in_doubt=doubts.Constants(divisors, factors, updates.total))


def _statistic_in(term: Term) -> str | None:
    """By the graph, for a term that the tracer could not follow, such as one inside a model."""
    is_bare = not (term.divisors or term.multipliers or term.below)
    if is_bare and term.forward and term.forward.share.samples and tracer.averages_sums(term.node):
        return "sum"
    is_judged = tracer.has_gathered or tracer.has_judged(term.node)
    return None if is_judged else terms.statistic_in(term)


def _is_summed_loop(picked: list[Term], forward: MarkedForward) -> bool:
    """Whether these terms, each of one sample of a sharded batch, are meant as a sum."""
    if not picked or (samples := forward.share.samples) is None:
        return False
    known = _weights.setdefault(forward.model(), {})
    if samples > 1 or (samples and "loop" not in known and all(map(_is_added_up, picked))):
        known["loop"] = 1.0 if len(picked) == samples and sums.is_plain_loop(picked) else None
    return known.get("loop") is not None


def _is_added_up(term: Term) -> bool:
    """Whether it is in a stack, or added to a 0. With one sample, nothing else shows a loop."""
    if term.parent is None:
        return False
    kind, children = terms.kind_of(term.parent[0]), term.parent[0].next_functions
    return kind == "Stack" or (kind == "Add" and any(child is None for child, _ in children))


def _is_at_hand(number: Tensor) -> bool:
    return number.is_cpu


def _total_factor(reading: counts.Reading, place: object) -> float | None:
    """The factor of a sum that can only be meant as one. One over a count changes in time."""
    term = reading.term
    if term.kind != "sum" or term.forward is None or (model := term.forward.model()) is None:
        return None
    known = _weights.setdefault(model, {})
    if reading.has_count or (term.divisors and known.get(place, 1) is None):
        return None  # A closer look may wait for the device.
    factor = sums.constant_factor(term, term.forward.ranks)
    if factor == 1 and not term.divisors:
        is_one_over_one = known.get(place, 1) is None and 1 in map(float, term.multipliers)
        return None if is_one_over_one else factor
    is_fixed = known[place] == factor if place in known else factor and sums.is_weight(term, factor)
    known[place] = factor if is_fixed else None
    return known[place]
