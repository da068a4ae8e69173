"""What a tensor between a batch and its loss is made of: samples, or totals over them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchcrew.models.losses import batch_dims
from torchcrew.models.losses.batch_dims import ALONG, GONE, UNKNOWN, argument, broadcasts
from torchcrew.models.losses.totals import Formula, Total
from torchcrew.runtime.nested import map_leaves

_TOTALS = {"sum": "sum", "nansum": "sum", "count_nonzero": "sum", "mean": "mean"}
_TOTALS |= dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), "norm")
_COUNTS = {"histc", "bincount", "scatter_add", "index_add"}
_COPIES = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int"),
    *("clone", "detach", "data", "cpu", "cuda", "contiguous", "squeeze", "unsqueeze", "view"),
    *("reshape", "flatten", "getitem", "setitem", "stack", "cat", "neg", "sum", "mean"),
}
_CURVES = {"sqrt", "rsqrt", "pow", "square", "exp", "log", "log2", "log10", "log1p"}
# Of single values, the graph shows these well enough.
_SHOWN = {"mul", "div", "abs", "reciprocal", "where", "nan_to_num", "clip", *_CURVES}
_SHOWN |= {"clamp", "clamp_min", "clamp_max"}
_WEIGHINGS = {"add", "sub", "mul", "div", "dot", "matmul"}
_SHIFTLESS = {"softmax", "log_softmax", "cross_entropy"}
_EPSILON = 1e-4  # So little beside a count only keeps it from being 0.
_DEEPEST = 64


class Statistic(NamedTuple):
    """An operation across samples. It was none if one of its operands is equal on all ranks."""

    name: str
    witness: Tensor  # A number for each operand.
    is_of_model: bool = False  # There, the samples may have been lost track of.
    is_firm: bool = False  # Whether it has a gradient, and the samples' dimension was known.
    is_shift: bool = False  # Whether it is a maximum that has only been subtracted.
    is_sure: bool = False  # Whether the samples' dimension was known.


@dataclass(frozen=True, eq=False)
class Origin:
    """A tensor holds samples along `dim`, or has a `formula`, or neither is known."""

    dim: int = GONE
    formula: Total | Formula | None = None
    statistics: tuple[Statistic, ...] = ()  # Those that went into it.
    needs_joining: bool = False  # Whether weighing the ranks' terms would not make it right.
    offset: float = 0.0  # The largest constant that was added to its totals.
    is_curved: bool = False
    summed: int = 0  # How many elements it adds up, if it is linear in sums.
    depth: int = 0
    is_sure: bool = True  # Whether the samples' dimension was known where its totals were taken.
    is_of_matrix: bool = False  # Whether it pairs each sample with each.
    is_stacked: bool = False  # Whether it holds several losses, which may have different counts.


SPREAD = "sum, mean or norm"  # The name of a total that goes back into each sample's values.
EXCHANGED = Origin()  # Of the tensors in a collective that the script calls itself.


@dataclass
class Call:
    """A call of a torch function, with the origins of its tensors."""

    function: Callable[..., Any]
    name: str
    args: Any
    kwargs: dict[str, Any]
    inputs: list[tuple[Tensor, Origin | None]]
    samples: int
    arguments: Any = None  # For a formula.

    def __post_init__(self) -> None:
        self.of_samples = [(t, o.dim) for t, o in self.inputs if o and o.dim != GONE]
        self.of_totals = [(t, o) for t, o in self.inputs if o and o.formula]
        self.learnt = [t for t, o in self.inputs if t.requires_grad and not (o and o.formula)]
        if self.of_totals and not self.of_samples:  # Now, since the call may change them.
            self.arguments = map_leaves(self._part_for, (self.args, self.kwargs))

    def _part_for(self, tensor: Tensor) -> Any:
        origin = next(origin for each, origin in self.inputs if each is tensor)
        if origin and origin.formula:
            return origin.formula
        if tensor.requires_grad:  # A learnt weight. It is the same on all ranks, as is its mean.
            return Total.of("mean", tensor) if self._is_weight(tensor) else None
        return tensor.clone()

    def _is_weight(self, learnt: Tensor) -> bool:
        """Whether it weighs the totals or adds to them, as one for each task of a loss does."""
        size = max(tensor.numel() for tensor, _ in self.of_totals)
        if learnt.numel() == 1 and self.name in ("mul", "div"):
            return True
        is_of_parameters = all(o is None for t, o in self.inputs if t is learnt)
        return self.name in _WEIGHINGS and is_of_parameters and learnt.numel() <= size > 1

    def origin_of(self, result: Tensor) -> Origin:
        origin = Origin()
        if self.of_samples:
            origin = self._from_samples(result)
        elif self.of_totals:
            origin = self._from_totals(result)
        first = self.inputs[0][1]
        if self.name in ("diag", "diagonal") and first and first.is_of_matrix:
            return Origin(0, statistics=first.statistics[:-1])
        return replace(origin, statistics=(*self._earlier(), *origin.statistics)[-8:])

    def _earlier(self) -> list[Statistic]:
        """The inputs' statistics, without a maximum that only kept an exponential in range."""
        found = [each for _, o in self.inputs if o for each in o.statistics]
        keys = [id(each.witness) for each in found if each.is_shift or self.name == "add"]
        if self.name in _SHIFTLESS:
            found = [each for each in found if not each.is_shift]
        elif self.name in ("add", "sub", "div"):  # It cancels if both operands have it.
            cancelled = {
                id(s.witness) for s in found if s.is_shift and keys.count(id(s.witness)) > 1
            }
            found = [each for each in found if id(each.witness) not in cancelled]
        tensor, last = self.inputs[-1]
        if self.name == "sub" and self.of_samples and last and tensor.numel() == 1:
            shifts = {id(each.witness) for each in last.statistics if "max" in each.name}
            found = [s._replace(is_shift=True) if id(s.witness) in shifts else s for s in found]
        return list({id(each.witness): each for each in found}.values())

    def _from_samples(self, result: Tensor) -> Origin:
        name, (tensor, dim) = self.name, max(self.of_samples, key=_trust)
        is_mixed = any(o and o.dim == GONE and t.dim() for t, o in self._with_gradients())
        if is_mixed and not (broadcasts(name) and dim >= 0 and tensor.shape == result.shape):
            return Origin()
        if name.startswith(("cat", "concat")) and any(o is EXCHANGED for _, o in self.inputs):
            return Origin()  # This rank's part, for its gradient, among those that were gathered.
        is_of_two = name in ("max", "min") and len(self.inputs) > 1
        is_first = tensor is self.inputs[0][0]
        if name in ("cosine_similarity", "pairwise_distance") and self._has_two_batches():
            return _pairs([each for each, _ in self.of_samples])
        is_batch = (
            is_first and tensor.requires_grad and dim >= 0 and tensor.size(dim) == self.samples
        )
        if is_batch and batch_dims.mixes(name, self.args, self.kwargs, tensor.dim(), dim):
            return Origin(UNKNOWN, statistics=(Statistic(name, witness_of(tensor)),))
        if name in ALONG and is_first and not is_of_two:
            dims = batch_dims.dims_of(name, self.args, self.kwargs)
            if dim in dims or len(dims) == tensor.dim():
                return self._across(tensor, dim, math.prod(map(tensor.size, dims)), result)
        elif not result.dim() and is_loss(name):
            kind = "sum" if self.kwargs.get("reduction") == "sum" else "loss"
            count = len(tensor) if self.kwargs.get("reduction") == "batchmean" else tensor.numel()
            return Origin(
                formula=Total.of(kind, result, count),
                statistics=self._spread_totals(),
                summed=count * (kind == "sum"),
                is_sure=dim >= 0,
            )
        elif (
            name in _COUNTS and dim == 0 and not result.requires_grad
        ):  # Such as an expert's tokens.
            return Origin(formula=Total.of("sum", result), summed=tensor.numel(), is_sure=False)
        elif letters := batch_dims.letters_of(name, self.args):
            return self._product(*letters, result)
        places = [
            (batch_dims.moved(name, self.args, self.kwargs, each, place, result), each)
            for each, place in self.of_samples
        ]
        known = {dim: each for dim, each in places if dim >= 0}
        if broadcasts(name) and len(known) > 1 and self._are_batches(known, result):
            return _pairs([each for _, each in places])
        moved = batch_dims.moved(name, self.args, self.kwargs, tensor, dim, result)
        if batch_dims.is_reshape(name) and moved >= 0 and self.samples > 1:
            first, second = (*result.shape[moved:], 1)[:2]
            if first != self.samples == second and first * second == tensor.size(dim):
                moved = UNKNOWN  # Several views of each sample are taken apart.
        elif batch_dims.is_reshape(name) and moved > 0 and result.size(moved - 1) == 1:
            moved -= tensor.size(dim) > 1  # A single sample gets its own dimension back.
        return Origin(moved, statistics=self._spread_totals())

    def _are_batches(self, operands: dict[int, Tensor], result: Tensor) -> bool:
        """Whether these dimensions of the result hold samples. Much else has a length of 1."""
        sizes = [result.size(dim) for dim in operands]
        is_learnt = all(each.requires_grad for each in operands.values())
        return min(sizes) > 1 or (is_learnt and max(sizes) == self.samples == 1)

    def normalises_by(self) -> Origin | None:
        """The origin of what is subtracted from every sample, or divides it."""
        origin = self.inputs[-1][1]
        is_by_one = self.name in ("sub", "div") and origin and origin.dim == GONE
        return origin if is_by_one and self.of_samples else None

    def _has_two_batches(self) -> bool:
        """Whether the operands' samples lie along two dimensions, once they are broadcast."""
        known = [(tensor, dim) for tensor, dim in self.of_samples if dim >= 0]
        if self.samples > 1 or not all(tensor.requires_grad for tensor, _ in known):
            known = [(tensor, dim) for tensor, dim in known if tensor.size(dim) > 1]
        return len({dim - tensor.dim() for tensor, dim in known}) > 1

    def _with_gradients(self) -> list[tuple[Tensor, Origin | None]]:
        return [(t, o) for t, o in self.inputs if t.grad_fn and not (o and o.formula)]

    def _across(self, tensor: Tensor, dim: int, count: int, result: Tensor) -> Origin:
        kind = _TOTALS.get(self.name)
        order = argument(self.args, self.kwargs, 1, "p", "ord") if kind == "norm" else count
        order = 2 if order in (None, "fro") else order
        if kind and (kind != "norm" or (isinstance(order, int | float) and 0 < order < math.inf)):
            total = Total.of(kind, result, order)
            return Origin(
                formula=total,
                is_curved=kind == "norm",
                summed=count * (kind == "sum"),
                is_sure=dim >= 0,
            )
        if self.name in ("any", "all") or dim < 0 or not result.is_floating_point():
            return Origin()
        if self.samples == 1 < tensor.size(dim) and count < tensor.numel():
            return Origin()  # A script for single samples may put anything there.
        # A maximum often only keeps an exponential in range.
        is_firm = result.requires_grad and "max" not in self.name.replace("softmax", "")
        found = Statistic(self.name, witness_of(tensor), is_firm=is_firm, is_sure=True)
        return Origin(statistics=(found,))

    def _product(self, operands: Any, inputs: list[str], output: str, result: Tensor) -> Origin:
        dims = {id(tensor): dim for tensor, dim in self.of_samples if dim >= 0}
        pairs = zip(operands, inputs, strict=True)
        letters = {each[dims[id(tensor)]] for tensor, each in pairs if id(tensor) in dims}
        if len(letters) > 1 and letters <= set(output):
            return _pairs(operands)
        if len(letters) != 1 or any(o and o.dim < 0 for _, o in self._with_gradients()):
            return Origin(UNKNOWN)
        if (letter := letters.pop()) in output:
            return Origin(output.index(letter))
        is_sum = len(self.of_samples) == len(operands)
        summed = operands[0].numel()
        return Origin(formula=Total.of("sum", result), summed=summed) if is_sum else Origin()

    def _spread_totals(self) -> tuple[Statistic, ...]:
        """Totals that go back into each sample's values. The graph shows a single count."""
        found = []
        for tensor, origin in self.of_totals if broadcasts(self.name) or is_loss(self.name) else ():
            assert origin.formula is not None
            parts = (
                origin.formula.parts() if isinstance(origin.formula, Formula) else [origin.formula]
            )
            is_one_total = sum(isinstance(p, Total) and p.kind != "count" for p in parts) == 1
            is_count = is_one_total and not (tensor.dim() or tensor.grad_fn or origin.is_curved)
            is_by_class = self.name == "cross_entropy" and tensor is self.kwargs.get("weight")
            may_be_of_each = tensor.dim() > 0 and not (origin.is_sure or is_by_class)
            if not (may_be_of_each or (is_count and self.name in ("mul", "div"))):
                is_firm = origin.is_sure and tensor.requires_grad
                each = Statistic(SPREAD, witness_of(tensor), is_firm=is_firm)
                found.append(each._replace(is_sure=origin.is_sure))
        return tuple(found)

    def _from_totals(self, result: Tensor) -> Origin:
        name, origins = self.name, [origin for _, origin in self.of_totals]
        depth = 1 + max(origin.depth for origin in origins)
        if not all(map(self._is_weight, self.learnt)) or depth > _DEEPEST:
            lost = (
                t for t, o in self.of_totals if t.grad_fn and (t.numel() > 1 or result.numel() > 1)
            )
            return Origin(statistics=tuple(Statistic("sum or mean", witness_of(t)) for t in lost))
        if name == "div" and self._divides_by_count():
            (part, count), kwargs = self.arguments
            counted = Total.of(
                "count", torch.tensor(float(count), dtype=torch.float64, device="cpu")
            )
            mean = Formula(self.function, ((part, counted), kwargs))
            return replace(origins[0], formula=mean, statistics=(), summed=0, depth=depth)
        is_sum = self.is_linear() and all(origin.summed for origin in origins)
        offset = max(origin.offset for origin in origins)
        if name in ("add", "sub") and len(origins) == 1:
            numbers = [abs(each) for each in self.args if isinstance(each, int | float)]
            offset = max(offset, *numbers, 0.0 if numbers else 1.0)
        return Origin(
            formula=Formula(self.function, self.arguments),
            needs_joining=any(each.needs_joining for each in origins) or self._hides(result),
            offset=offset,
            is_curved=name in _CURVES or any(origin.is_curved for origin in origins),
            summed=sum(origin.summed for origin in origins) if is_sum else 0,
            depth=depth,
            is_sure=all(origin.is_sure for origin in origins),
            is_stacked=result.numel() > 1
            and any(t.numel() == 1 or o.is_stacked for t, o in self.of_totals),
        )

    def _divides_by_count(self) -> bool:
        """Whether a sum is divided by a Python number that counts its samples or their elements."""
        origin, count = self.of_totals[0][1], self.args[-1]
        if not origin.summed or type(count) not in (int, float) or self._divisor():
            return False
        is_half = count == 2 and origin.depth > 0  # Of two sums.
        return count > 0 and count % self.samples == origin.summed % count == 0 and not is_half

    def averages_sums(self) -> bool:
        """Whether it is like `errors.sum(0).mean()`, which the graph shows as a mean."""
        if self.name != "mean" or not self.of_totals:
            return False
        tensor, origin = self.of_totals[0]
        is_plain = origin.is_sure and origin.depth == 0 and origin.summed == self.samples
        return is_plain and tensor.dim() > 0 and self.samples not in tensor.shape

    def is_linear(self) -> bool:
        if self.name in ("mul", "div"):
            return len(self.inputs) == len(self.of_totals) == 1 and not self._divisor()
        return self.name in _COPIES or self.name in ("add", "sub")

    def _divisor(self) -> tuple[Tensor, Origin] | None:
        divisor = self.args[0 if "rdiv" in self.function.__name__ else -1]
        return next((t for t in self.of_totals if t[0] is divisor and self.name == "div"), None)

    def _hides(self, result: Tensor) -> bool:
        """Whether the graph will not show what the call makes of the totals."""
        is_stacked = self.name in _WEIGHINGS and any(o.is_stacked for _, o in self.of_totals)
        if is_stacked and any(t.requires_grad or t.numel() > 1 for t, o in self.inputs if not o):
            return True
        is_by_constant = self.name in ("mul", "div") and len(self.of_totals) == 1
        if self.is_linear() or (is_by_constant and not self._divisor()):
            return False
        if any(tensor.numel() > 1 for tensor, _ in self.of_totals):
            return True
        if self.name not in _SHOWN:
            return result.requires_grad
        offset = max(origin.offset for _, origin in self.of_totals)
        if (found := self._divisor()) and found[0].requires_grad:
            return offset > 0
        constants = [origin for tensor, origin in self.of_totals if not tensor.requires_grad]
        if found:
            return found[1].offset > _EPSILON or found[1].is_curved or offset > found[1].offset
        return (
            self.name == "mul"
            and bool(constants)
            and result.requires_grad
            and (offset > _EPSILON or any(each.is_curved or _is_mean(each) for each in constants))
        )


def is_loss(name: str) -> bool:
    return name.endswith(("_loss", "kl_div", "entropy", "with_logits"))


def _is_mean(origin: Origin) -> bool:
    return isinstance(origin.formula, Total) and origin.formula.kind == "mean"


def _trust(pair: tuple[Tensor, int]) -> tuple[bool, bool]:
    return pair[1] >= 0, pair[0].requires_grad


def _pairs(operands: list[Tensor]) -> Origin:
    witness = torch.cat([witness_of(each).to(operands[0].device) for each in operands])
    return Origin(UNKNOWN, statistics=(Statistic("product", witness),), is_of_matrix=True)


def witness_of(tensor: Tensor) -> Tensor:
    """Plain sums of labels are too often equal by chance. A mask may hold infinities."""
    return tensor.detach().float().sin().nansum().reshape(1)
