"""Which of a term's numbers are counts, and which are the same on any number of ranks.

The tracer shows that in a loss's first passes, and it is kept by the term's place for the rest.
"""

import itertools
import math
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchcrew.models.losses import sources, sums
from torchcrew.models.losses.expressions import BATCH, SETTING, SUM
from torchcrew.models.losses.factors import TINY, Floor
from torchcrew.models.losses.sources import Source
from torchcrew.models.losses.terms import Term, constant_of, kind_of, picks_one_sample

_CONSTANT, _COUNT, _UNKNOWN = "constant", "count", "unknown"
_PLAIN = "plain"  # A count that is seen to have no floor.


class Reading(NamedTuple):
    """What a term's numbers have turned out to be."""

    term: Term  # Without the constants that could be taken for counts.
    has_count: bool = False  # Whether a count divides it.
    is_fixed: bool = False  # Whether all its counts are a full batch's, in a short one.
    # The place of a count that multiplies a mean, and whether the number of ranks does so too.
    summing: tuple[int, bool] | None = None
    # Or the other divisors and factors of such a mean, if they may be counts too.
    in_doubt: tuple[list[float], list[float]] | None = None
    floor: Floor | None = None
    ones: tuple[int, ...] = ()  # See TermAccount.
    needs_watching: bool = False  # Whether later passes cannot be read without the tracer.

    def epsilon(self) -> float | None:
        """What divides a sum in place of a count of 0. If all ranks have it, it is a constant."""
        divisors = self.term.divisors if self.term.kind == "sum" and not self.term.below else ()
        sizes = (float(each) for each in divisors if getattr(each, "is_cpu", True))
        return next((size for size in sizes if 0 < size <= TINY), None)


@dataclass
class _Known:
    """Of the terms at one place. Their numbers are the divisors, and then the multipliers."""

    samples: int
    kinds: tuple[str, ...]
    has_count: bool
    summing: int | None
    is_scaled: bool  # Whether an unknown number has gone into that one.
    sizes: dict[int, float]  # The counts that follow from a full batch's size.
    is_shared: bool = False  # Whether losses with other kinds of numbers come there too.
    unmasked: set[int] = field(default_factory=set)  # Counts of something else than the elements.


_known: "weakref.WeakKeyDictionary[Any, dict[object, _Known]]" = weakref.WeakKeyDictionary()


def read(term: Term, place: object, is_followed: bool) -> Reading:
    numbers = (*term.divisors, *term.multipliers)
    if not numbers or term.forward is None or (model := term.forward.model()) is None:
        return Reading(term)
    place = place, term.kind, len(term.divisors), len(numbers), *map(type, term.way[:3])
    known = _known.setdefault(model, {}).get(place)
    found = [sources.of(each) if is_followed else None for each in numbers]
    # In a short batch, a number may be as large as the batch by chance.
    if known is None or (any(found) and term.forward.samples >= known.samples):
        known = _known[model][place] = _learn(term, found, known)
    has_count = known.has_count
    is_fixed = term.forward.samples < known.samples and all(
        known.sizes.get(place) == float(numbers[place])
        for place, kind in enumerate(known.kinds)
        if kind in (_COUNT, _PLAIN) or not sums.is_written(numbers[place])
    )
    reading = Reading(
        term, has_count, is_fixed and bool(known.sizes), needs_watching=known.is_shared
    )
    if _CONSTANT in known.kinds:
        reading = reading._replace(term=_without_constants(term, known.kinds))
    if known.summing is not None:
        return _with_summing(reading, known, numbers[known.summing])
    return _with_floor(reading, term, found, known) if term.kind == "sum" else reading


def _learn(term: Term, found: list[Source | None], earlier: _Known | None) -> _Known:
    numbers, samples = (*term.divisors, *term.multipliers), term.forward.samples
    kinds = [
        _kind_of(source, numbers[place], place < len(term.divisors), term)
        for place, source in enumerate(found)
    ]
    is_sharded = term.forward.share.samples is not None and not term.below
    is_pick = picks_one_sample(term, samples)
    summing = _summing_in(term, kinds, found) if is_sharded and not is_pick else None
    if not (is_sharded and (summing is not None or term.kind == "sum" or is_pick)):
        kinds = [_UNKNOWN if kind == _CONSTANT else kind for kind in kinds]
    sizes = {
        place: float(numbers[place])
        for place, source in enumerate(found)
        if source and not source.is_count and kinds[place] in (_COUNT, _PLAIN)
    }
    is_scaled = summing in sizes and kinds[summing] == _COUNT
    has_count = any(
        kind in (_COUNT, _PLAIN) and (place < len(term.divisors) or sizes.get(place, 0) <= 1)
        for place, kind in enumerate(kinds)
    )
    known = _Known(samples, tuple(kinds), has_count, summing, is_scaled, sizes)
    if earlier:
        before, now = ([k == _CONSTANT for k in each.kinds] for each in (earlier, known))
        known.is_shared = earlier.is_shared or (before, earlier.summing) != (now, summing)
        known.unmasked = earlier.unmasked
    return known


def _kind_of(source: Source | None, number: Any, is_divisor: bool, term: Term) -> str:
    if source is None:
        return _UNKNOWN
    if source.is_count or source.meaning.power:
        return _COUNT if source.least else _PLAIN
    size, values, samples = abs(float(number)), source.meaning.values, term.forward.samples
    if BATCH in values:
        return _COUNT
    # A script that is written for one batch size would be edited for another.
    is_inverse = size < 1 and (values[1:] or sums.digits(size) > 2)
    count = round(size if is_divisor else 1 / size if size and is_inverse else 0, 6)
    is_batch = samples > 1 and samples in (*values, count)
    if count and (is_batch or (SUM in values and count % (samples or 1) == 0)):
        return _COUNT
    is_correction = size == term.forward.ranks and not is_divisor
    if SETTING in values and (is_correction or (count and _may_count_elements(term, count))):
        return _UNKNOWN
    return _CONSTANT if source.meaning.power == 0 and size else _UNKNOWN


def _may_count_elements(term: Term, count: float) -> bool:
    """Those of this batch, or of several micro-batches."""
    elements = math.prod(term.shape or (term.forward.samples,))
    return sums.counts_elements(term, count) or (elements > 1 and count % elements == 0)


def _summing_in(term: Term, kinds: list[str], found: list[Source | None]) -> int | None:
    """The count that multiplies a mean, unless the script may be weighing the ranks with it."""
    numbers, split = (*term.divisors, *term.multipliers), len(term.divisors)
    counts = [place for place, kind in enumerate(kinds) if kind in (_COUNT, _PLAIN)]
    own = [place for place in counts if place < split]  # A sum's make a mean of it.
    if len(own) != {"mean": 0, "sum": 1}.get(term.kind) or len(counts) != len(own) + 1:
        return None
    others = (number for number, kind in zip(numbers, kinds, strict=True) if kind == _UNKNOWN)
    if not all(sums.is_written(each) or sums.is_loss_scale(float(each)) for each in others):
        return None
    source, size = found[counts[-1]], float(numbers[counts[-1]])
    if source is None or any(getattr(found[place], "least", 0) for place in counts):
        return None
    if not source.is_count:
        is_batch = source.meaning.power == 1 or (
            BATCH in source.meaning.values and size not in (1, term.forward.ranks)
        )
        return counts[-1] if is_batch else None
    count = float(numbers[own[0]] if own else term.count)
    return counts[-1] if size in (0, term.forward.samples) or count % size == 0 else None


def _with_summing(reading: Reading, known: _Known, count: Any) -> Reading:
    assert known.summing is not None
    term, samples = reading.term, known.samples
    kinds = [kind for kind in known.kinds if kind != _CONSTANT]
    split = len(term.divisors)
    unknown = [
        (abs(float(number)), place < split)
        for place, number in enumerate((*term.divisors, *term.multipliers))
        if kinds[place] == _UNKNOWN
    ]
    # A few micro-batches may divide it, and a weight or a loss scale multiply it.
    divisors = [n for n, is_divisor in unknown if is_divisor and n >= max(samples, 2)]
    factors = [n for n, is_divisor in unknown if not is_divisor and n < 1 and sums.digits(n) > 2]
    if known.is_scaled:
        factors.append(float(f"{float(count) / (term.forward.samples or 1):.12g}"))
    is_undone = (term.forward.ranks, False) in unknown
    if divisors or factors:
        return reading if is_undone else reading._replace(in_doubt=(divisors, factors))
    place = known.summing - known.kinds[: known.summing].count(_CONSTANT) - split
    return reading._replace(summing=(place, is_undone))


def _without_constants(term: Term, kinds: tuple[str, ...]) -> Term:
    split, kept = len(term.divisors), [kind != _CONSTANT for kind in kinds]
    gone = {id(each) for each, stays in zip(term.divisors, kept, strict=False) if not stays}
    return term.changed(
        divisors=tuple(itertools.compress(term.divisors, kept)),
        multipliers=tuple(itertools.compress(term.multipliers, kept[split:])),
        way=[node for node in term.way if id(constant_of(node, kind_of(node))) not in gone],
    )


def _with_floor(reading: Reading, term: Term, found: list[Source | None], known: _Known) -> Reading:
    """The graph shows a count of 0 only if a mask leaves the sum empty too."""

    def is_masked(place: int, count: Any) -> bool:
        if place not in known.unmasked and (torch.is_tensor(term.elements) or term.is_selection):
            if not any(found) and not all(
                getattr(n, "is_cpu", True) for n in (count, term.elements)
            ):
                return True  # A closer look would wait for the device.
            elements, count = float(term.elements), float(count)
            if (elements % count if count else elements) == 0:
                return True
        known.unmasked.add(place)
        return False

    multipliers = reading.term.multipliers
    if any(sums.is_written(each) and each == term.forward.ranks for each in multipliers):
        return reading  # The script has joined the counts itself.
    numbers = (*term.divisors, *term.multipliers)
    is_mean = _PLAIN in known.kinds[: len(term.divisors)]  # Then the floor is under a setting.
    for place, source in enumerate(found):
        if source and source.least and not is_mean:
            count = None if source.count is None else float(source.count)
            is_shown = source.least == 1 and is_masked(
                place, float(numbers[place]) if count is None else count
            )
            return reading._replace(
                floor=None if is_shown and count is None else Floor(count, source.least),
                needs_watching=reading.needs_watching or not is_shown,
            )
    kept = (pair for pair in enumerate(term.divisors) if known.kinds[pair[0]] != _CONSTANT)
    ones = [
        new
        for new, (place, count) in enumerate(kept)
        if known.kinds[place] != _PLAIN and not is_masked(place, count) and count == 1
    ]
    return reading._replace(ones=tuple(ones) if ones and term.elements > 1 else ())
