"""Sums whose constants may be counts, until the first updates have shown whether they are.

Meanwhile they are averaged, which is right for a count. A count differs between the ranks, or
changes from batch to batch, or follows from the batch's size.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchcrew.errors import UsageError

UPDATES = 8  # Small counts are often equal by chance, but not so many times.


class Constants(NamedTuple):
    """Those of a sum, as one rank has them."""

    divisors: tuple[float, ...]
    factors: tuple[float, ...]
    update: int  # How many steps optimizers have taken.


# For each model's sums, by their place in the loss: the constants so far. None for a count.
_seen: "weakref.WeakKeyDictionary[Any, dict[object, list[Constants] | None]]"
_seen = weakref.WeakKeyDictionary()


def is_open(model: Any, place: object, is_new: bool) -> bool:
    """Whether the sum is in doubt. `is_new` is for one that has not been seen before."""
    known = _seen.get(model, {})
    return known[place] is not None if place in known else is_new


def judge(model: Any, place: object, on_ranks: Sequence[Constants | None], ranks: int) -> None:
    """Raises on all ranks, once the constants have shown that they are no counts."""
    known, first = _seen.setdefault(model, {}), on_ranks[0]
    if first is None or any(each is None or each[:2] != first[:2] for each in on_ranks):
        if place in known or any(on_ranks):
            known[place] = None
        return
    if (seen := known.setdefault(place, [])) is None or (seen and seen[-1].update == first.update):
        return
    seen.append(first)
    if len(seen) < UPDATES:
        return
    factors = {each.factors for each in seen}
    is_inverse = all(any(_is_whole(ranks / factor) for factor in each) for each in factors)
    if len({each.divisors for each in seen}) > 1 or (len(factors) > 1 and is_inverse):
        known[place] = None  # The script has added the ranks' counts up.
        return
    factor = math.prod(first.factors) / math.prod(first.divisors)
    raise UsageError(
        f"This loss has a sum over the batch, times {factor:g}. That was taken for one over a "
        f"count, but all ranks have had the same number in {UPDATES} updates, so their gradients "
        "were averaged where one process adds them up. Multiply the sum by "
        "torchcrew.get_world_size(), take a mean, or write the number out in the loss. If it is "
        "a count, divide by it as a tensor. If it is the weight of a mean, make it a float"
    )


def _is_whole(number: float) -> bool:
    return math.isclose(number, round(number), rel_tol=1e-6)
