"""Sums whose constants may be counts, until the first updates have shown whether they are.

Meanwhile they are averaged, which is right for a count. A count differs between the ranks, or
changes from batch to batch, or follows from the batch's size.
"""

import atexit
import functools
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchcrew.errors import UsageError
from torchcrew.runtime import activity
from torchcrew.runtime.identity import get_rank
from torchcrew.system import exit_status
from torchcrew.text import say

UPDATES = 8  # Small counts are often equal by chance, but not so many times.


class Constants(NamedTuple):
    """Those of a sum, as one rank has them."""

    divisors: tuple[float, ...]
    factors: tuple[float, ...]
    update: int  # How many steps optimizers have taken.


# For each model's sums, by their place in the loss: the constants so far. None for a count.
_seen: "weakref.WeakKeyDictionary[Any, dict[object, list[Constants] | None]]"
_seen = weakref.WeakKeyDictionary()
# Those lists that await a verdict, by id and with the number of ranks. They outlast their models.
_pending: dict[int, tuple[list[Constants], int]] = {}


def is_open(model: Any, place: object, is_new: bool) -> bool:
    """Whether the sum is in doubt. `is_new` is for one that has not been seen before."""
    known = _seen.get(model, {})
    return known[place] is not None if place in known else is_new


def judge(model: Any, place: object, on_ranks: Sequence[Constants | None], ranks: int) -> None:
    """Raises on all ranks, once the constants have shown that they are no counts."""
    known, first = _seen.setdefault(model, {}), on_ranks[0]
    if first is None or any(each is None or each[:2] != first[:2] for each in on_ranks):
        if place in known or any(on_ranks):
            _pending.pop(id(known.get(place)), None)
            known[place] = None
        return
    if (seen := known.setdefault(place, [])) is None or (seen and seen[-1].update == first.update):
        return
    seen.append(first)
    if len(seen) < UPDATES:
        if len(seen) > 1 or not _is_reduced(first, ranks):  # One update cannot show it to change.
            _pending[id(seen)] = seen, ranks
            _judge_at_exit(os.getpid())
        return
    _pending.pop(id(seen), None)
    if refusal := _refusal(seen, ranks):
        raise UsageError(refusal)
    known[place] = None


@functools.cache
def _judge_at_exit(owner: int) -> None:
    """A run that ends before the verdict is due fails instead."""
    exit_status.watch()

    @atexit.register
    def judge_pending() -> None:
        if os.getpid() != owner or get_rank() or activity.exit_status or activity.stop_signal:
            return
        refusal = next(filter(None, (_refusal(*each) for each in _pending.values())), None)
        if refusal and exit_status.fail_at_exit():
            say(refusal)


def _refusal(seen: list[Constants], ranks: int) -> str | None:
    factors = {each.factors for each in seen}
    is_inverse = all(any(_is_whole(ranks / factor) for factor in each) for each in factors)
    if len({each.divisors for each in seen}) > 1 or (len(factors) > 1 and is_inverse):
        return None  # The script has added the ranks' counts up.
    factor = math.prod(seen[-1].factors) / math.prod(seen[-1].divisors)
    updates = f"{len(seen)} update{'s' * (len(seen) > 1)}"
    return (
        f"This loss has a sum over the batch, times {factor:g}. That was taken for one over a "
        f"count, but all ranks have had the same number in {updates}, so their gradients "
        "were averaged where one process adds them up. Multiply the sum by "
        "torchcrew.get_world_size(), take a mean, or write the number out in the loss. If it is "
        "a count, divide by it as a tensor. If it is the weight of a mean, make it a float"
    )


def _is_reduced(constants: Constants, ranks: int) -> bool:
    """Whether they come to one over a rank's part of a number from `all_reduce`."""
    factor, divisor = math.prod(constants.factors), math.prod(constants.divisors)
    products = (factor * each / ways for each in [*activity.reduced_numbers] for ways in (1, ranks))
    return any(math.isclose(each, divisor, rel_tol=1e-6) for each in products)


def _is_whole(number: float) -> bool:
    return math.isclose(number, round(number), rel_tol=1e-6)
