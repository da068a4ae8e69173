"""Tell a sum that is meant as one from a mean that a script has made by hand out of a sum."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from torchcrew.models.losses.curves import Operand
from torchcrew.models.losses.terms import (
    LINEAR,
    SMALLEST_LOSS_SCALE,
    Term,
    constant_of,
    has_batch_dimension,
    is_of_gathered,
    is_of_weights,
    kind_of,
    signed,
)
from torchcrew.torch_private.autograd import saved

_PROPORTIONAL = {
    *LINEAR,
    *("Sum", "Nansum", "Mean", "Mul", "Div", "MaskedFill", "Expand"),
    *("Index", "IndexSelect", "MaskedSelect", "Gather", "Select", "Slice", "Cat", "Stack"),
    *("T", "Transpose", "Permute"),
}


def is_undivided(term: Term) -> bool:
    """Whether the term is a sum over the data that nothing on its way makes a mean."""
    return not term.divisors and _is_sum(term)


def is_over_a_count(term: Term) -> bool:
    """Whether the term is a sum that an integer tensor divides, as `mask.sum()` does."""
    computed = (each for each in term.divisors if not is_written(each))
    return term.kind == "sum" and not all(torch.as_tensor(n).is_floating_point() for n in computed)


def is_divided_by_hand(term: Term, ranks: int) -> bool:
    """Whether the script divides the term by a tensor, or undoes the averaging of the ranks."""
    written = (float(each) for each in term.multipliers if is_written(each))
    return not all(map(is_written, term.divisors)) or ranks in written


def is_unweighted(term: Term) -> bool:
    """Whether nothing multiplies a sum's elements that may make a mean of it."""
    return _inner_factors(term) == []


def may_be_weighted_mean(term: Term) -> bool:
    """Whether a sum has a weight for each element, which the script may have divided by a count."""
    if not is_undivided(term) or (term.forward.share.samples or 0) < 2:
        return False
    if _inner_factors(term) is not None or not all(_is_no_count(term, n) for n in term.multipliers):
        return False
    for node in _linear_way(term):
        weights = constant_of(node, kind_of(node))
        if type(weights) is Tensor and not _are_soft_labels(weights, term):
            sizes = weights.abs()
            if ((sizes != 0) & (sizes != sizes.max())).any():
                return True
    return False


def is_plain_loop(picked: list[Term]) -> bool:
    """Whether the terms, one for each sample, are added up with nothing to divide them."""
    return all(
        not (term.divisors or term.below or has_batch_dimension(term, len(picked)))
        and all(is_loss_scale(abs(float(each))) for each in term.multipliers)
        for term in picked
    )


def is_total_inside(term: Term, operand: Operand) -> bool:
    """Whether a count divides the sum only outside the operand's curve, as in `norm() / len(x)`."""
    if not term.divisors or operand.divisors_above < len(term.divisors):
        return False
    if term.below[0].multipliers_above < len(term.multipliers) or not _is_sum(term):
        return False
    divisor = torch.as_tensor(term.divisors[-1])
    is_count = not is_written(divisor) or int(divisor) >= term.forward.samples
    return is_count and not divisor.is_floating_point() and is_unweighted(term)


def constant_factor(term: Term, ranks: int) -> float | None:
    """The factor of a sum over a sharded batch: 1 for a bare one. None if it may be a count's."""
    if not _is_sum(term) or (samples := term.forward.share.samples) is None:
        return None
    if term.shape is not None and math.prod(term.shape) % (samples or 1):
        return None
    if not all(map(is_written, term.divisors)) or (inner := _inner_factors(term)) is None:
        return None
    factors = [(each, abs(float(each))) for each in (*term.multipliers, *inner)]
    if not term.divisors and math.prod(size for _, size in factors) == 1:
        return 1.0
    if any(size == ranks for _, size in factors):
        return None  # The script has undone the averaging itself.
    weights = [each for each, size in factors if size != 1 and not is_loss_scale(size)]
    if not (weights or term.divisors):
        return 1.0
    if not all(map(is_written, weights)) or _leaves_some_out(term):
        return None
    divisor = math.prod(abs(float(each)) for each in term.divisors)
    return math.prod(abs(float(each)) for each in weights) / divisor if divisor else None


def constants_in_doubt(term: Term, ranks: int) -> tuple[list[float], list[float]] | None:
    """The divisors and factors of a sum over a sharded batch. None if one looks like a count."""
    samples = term.forward.share.samples
    if not (samples and _is_sum(term) and all(map(is_written, term.divisors))):
        return None
    kinds = ((node, kind_of(node)) for node in _linear_way(term))
    inner = [constant_of(node, kind) for node, kind in kinds if kind in ("Mul", "Div")]
    if term.below or (_inner_factors(term) is None and not all(map(_is_number, inner))):
        return None
    divisors = [size for each in term.divisors if (size := abs(float(each))) != 1]
    sizes = (abs(float(each)) for each in (*term.multipliers, *filter(_is_number, inner)))
    factors = [size for size in sizes if size != 1 and not is_loss_scale(size)]
    if 0 in (*divisors, *factors) or ranks in factors or not (divisors or factors):
        return None
    counts = (*divisors, math.prod(divisors), *(1 / each for each in factors))
    if any(counts_elements(term, round(count, 4)) for count in counts):
        return None
    known = samples, math.prod(term.shape or ())
    if any(n and digits(each * n) < digits(each) > 2 for each in factors for n in known):
        return None  # As in `total * (0.7 / len(x))`.
    return divisors, factors


def counts_elements(term: Term, count: float) -> bool:
    """Whether some of the summed dimensions hold that many, the samples' among them."""
    samples, sizes = term.forward.samples, {1}
    for size in term.shape or getattr(saved(term.node, "target"), "shape", ()):
        sizes |= {size * each for each in sizes}
    return count == samples or (count in sizes and count % samples == 0)


def _is_number(constant: Any) -> bool:
    return constant is not None and math.prod(getattr(constant, "shape", ())) == 1


def digits(number: float) -> int:
    """How many it takes to write it, up to 8."""
    return next((n for n in range(1, 8) if math.isclose(number, float(f"{number:.{n}g}"))), 8)


def is_weight(term: Term, factor: float) -> bool:
    """Whether a sum's constant factor is one that people write, and not one over a count."""
    samples = term.forward.share.samples or 1
    count = round(1 / factor, 6) if factor else 0.0
    if term.divisors:
        whole = not any(getattr(each, "is_floating_point", bool)() for each in term.divisors)
        return whole and math.prod(abs(float(each)) for each in term.divisors) < samples
    if count in (0, samples, term.elements) or digits(factor) > 2:
        return False
    return count % samples != 0 or factor == 0.5 or math.log10(count).is_integer()


def _is_no_count(term: Term, multiplier: Any) -> bool:
    size = abs(float(multiplier))
    return is_loss_scale(size) or (is_written(multiplier) and size < 1 and is_weight(term, size))


def _is_sum(term: Term) -> bool:
    if term.kind != "sum" or term.forward is None:
        return False
    # In a ratio it does not matter, as long as all sums are treated alike.
    if not all(operand.is_sole and len(operand.terms) == 1 for operand in term.below):
        return False
    if any(kind_of(node) == "Div" and not _is_by_many(node) for node in _linear_way(term)):
        return False
    if is_of_gathered(term.node) or is_of_weights(term):
        return False
    means = (node for node in term.way if kind_of(node) == "Mean")
    return all(_keeps_samples(node, term.forward.samples or 1) for node in means)


def _is_by_many(quotient: Node) -> bool:
    """Whether its elements are divided by constants of their own, such as a sentence's length."""
    divisor = constant_of(quotient, "Div")
    return divisor is not None and not _is_number(divisor)


def _keeps_samples(mean: Node, samples: int) -> bool:
    dimensions, sizes = saved(mean, "dim"), saved(mean, "self_sym_sizes")
    if not (dimensions and sizes) or sizes[0] != samples:
        return False
    return all(signed(dimension) % len(sizes) for dimension in dimensions)


def _linear_way(term: Term) -> Iterator[Node]:
    """The way as far as a factor on it is a factor of the whole term."""
    return itertools.takewhile(_is_proportional, term.way)


def _is_proportional(node: Node) -> bool:
    if (kind := kind_of(node)) in ("Add", "Sub"):  # Of a constant, as in a log-density.
        return all(child is not None for child, _ in node.next_functions)
    return kind in _PROPORTIONAL


def _inner_factors(term: Term) -> list[Tensor] | None:
    """The single numbers that multiply a sum's elements. None if weights may add up to 1."""
    factors: list[Tensor] = []
    if any(kind_of(node) == "Div" for node in _linear_way(term)):
        return None
    for node in (node for node in _linear_way(term) if kind_of(node) == "Mul"):
        constant = constant_of(node, "Mul")
        if constant is None:
            both = saved(node, "self"), saved(node, "other")
            if any(type(each) is not Tensor or _is_one(each.sum()) for each in both):
                return None
        elif type(constant) is not Tensor:
            return None
        elif not (((constant == 0) | (constant == 1)).all() or _are_soft_labels(constant, term)):
            if constant.numel() > 1:
                return None
            factors.append(constant)
    return factors


def _are_soft_labels(weights: Tensor, term: Term) -> bool:
    is_by_sample = weights.dim() > 1 and len(weights) == (term.forward.samples or 1)
    is_one_each = is_by_sample and (_is_one(weights.sum(1)) or _is_one(weights.sum(-1)))
    return is_one_each and not _is_one(weights.sum())


def _is_one(values: Tensor) -> bool:
    return bool(((values - 1).abs() < 1e-4).all())


def is_loss_scale(size: float) -> bool:
    return size >= SMALLEST_LOSS_SCALE and math.frexp(size)[0] == 0.5


def is_written(number: Any) -> bool:
    """Whether it was a Python number. Autograd keeps it as a tensor that widens no other type."""
    if not torch.is_tensor(number):
        return True
    dtype = torch.float16 if number.is_floating_point() else torch.int8
    narrow = torch.zeros((), dtype=dtype, device="cpu")
    return number.element_size() == 8 and torch.result_type(number, narrow) == dtype


def _leaves_some_out(term: Term) -> bool:
    """Whether a mask may hide elements, so that their count could be any number."""
    for node in term.way:
        kind = kind_of(node)
        if kind.startswith("NllLoss"):
            target = saved(node, "target")
            if (target == signed(saved(node, "ignore_index"))).any():
                return True
        mask = constant_of(node, kind) if kind == "Mul" else None
        if kind in ("MaskedFill", "Where", "Nansum") or (torch.is_tensor(mask) and mask.dim()):
            return True
    return term.is_selection
