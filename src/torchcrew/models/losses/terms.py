"""Read from a loss's graph which means and sums it adds up, and what each is divided by."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from torchcrew.models.losses.curves import NORM, Curve, Number, Operand, curve_of
from torchcrew.torch_private.autograd import saved
from torchcrew.torch_private.compiled_loss import branches_of

_MARK = "torchcrew"  # The key, in a node's metadata, of the forward pass whose output it made.
_JOINED = "torchcrew formula"  # That of the function of totals which the node computes.

SMALLEST_LOSS_SCALE = 128

LINEAR = {
    *("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "Alias", "NanToNum"),
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"),
    *("Clamp", "ClampMin", "ClampMax", "Relu", "Where"),  # In pieces.
}
# Each output of these is the input at the same place.
_IDENTITIES = {"_DDPSink", "_Tie", "BackwardHookFunction"}
_NONE, _MEAN, _SUM = 0, 1, 2  # The values of a built-in loss's `reduction`.
_SELECTIONS = {"Index", "IndexSelect", "MaskedSelect"}
_FILLS = {"torch::autograd::CopySlices", "AsStrided", "Cat", "View", "Unsqueeze", "Add", "Mul"}
_LAYERS = {"Mm", "Addmm", "Bmm", "Convolution"}
_STATISTICS = {"Var", "Std", "Max", "Min", "Amax", "Amin", "Median", "Logsumexp", "Topk"}
_SOFTMAXES = {"Softmax", "LogSoftmax"}
_CURVED = {"Mul", "Div", "Pow", "Log", "Sqrt", "Abs", "Relu", "Clamp", "ClampMin"}
# With one of these below it, a mean is read by that node's constants or settings too.
_WITH_SETTINGS = {"Mul", "Stack", "Select", "Slice", "Split", "Unbind"}
_WAY_LENGTH = 10


@dataclass(frozen=True)
class Term:
    """A mean or sum in the loss, or a part of it that cannot be looked into."""

    node: Node
    output: int
    parent: tuple[Node, int] | None = None  # The node that takes it, and at which place.
    forward: Any = None  # The mark of the forward pass from which it comes.
    divisors: tuple[Number, ...] = ()  # On the way from the loss.
    multipliers: tuple[Number, ...] = ()
    below: tuple[Operand, ...] = ()  # Of the curves that it is part of, the innermost last.
    coefficient: Number = 1.0  # With which it enters the innermost.
    kind: str = "other"  # Or "mean", "sum" or "joined".
    count: Number = 1  # A mean's own divisor.
    elements: Number = 0  # How many a sum adds up, without those that a mask hides.
    shape: tuple[int, ...] | None = ()  # Of what it reduces. None if it counts for itself.
    way: list[Node] = field(default_factory=list)  # The nodes from it towards the model.
    is_selection: bool = False  # Whether an index has chosen its elements.
    is_single: bool = True  # False for a tensor that backward is given a gradient for.
    stored: Tensor | None = None  # See compiled_loss.Branch.

    def changed(self, **fields: Any) -> "Term":
        """As `dataclasses.replace`, which is too slow for each node of each step's loss."""
        term = object.__new__(Term)
        vars(term).update(vars(self), **fields)
        return term


def kind_of(node: Node) -> str:
    """The name of the node's operation, as in "Mean" for MeanBackward0."""
    return node.name().rpartition("Backward")[0]


def node_of(tensor: Tensor) -> Any:
    """Its `grad_fn`. torch refuses to tell that of a view that was changed under `no_grad`."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def mark(node: Any, forward: Any) -> None:
    node.metadata[_MARK] = forward


def mark_of(node: Any) -> Any:
    return node.metadata.get(_MARK)


def mark_formula(node: Any, formula: Any) -> None:
    node.metadata[_JOINED] = formula


def formula_of(node: Any) -> Any:
    return node.metadata.get(_JOINED)


def walk(roots: Iterable[Node | None], seen: set[Node]) -> Iterator[Node]:
    """The nodes below `roots` that are not in `seen`, the nearest first."""
    queue = deque(roots)
    while queue:
        node = queue.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            queue.extend(child for child, _ in node.next_functions)


def read_loss(
    roots: Iterable[tuple[Tensor, Tensor | None]],
) -> tuple[list[Term], list[Curve]]:
    """The terms of backward's roots, each given with its gradient. Call it under no_grad."""
    terms: list[Term] = []
    curves: list[Curve] = []
    edges: set[object] = set()
    unmarked: set[Node] = set()
    for root, gradient in roots:
        assert root.grad_fn is not None
        start = Term(root.grad_fn, root.output_nr)
        if root.numel() != 1 or root.is_complex():
            terms.append(_traced(start.changed(is_single=False), unmarked))
            continue
        stack = [start if gradient is None else start.changed(multipliers=(gradient,))]
        while stack:
            term = stack.pop()
            if hasattr(term.node, "variable") or (term.parent and term.parent in edges):
                continue
            edges.add(term.parent)
            if forward := mark_of(term.node):
                term = term.changed(forward=forward)
            if formula_of(term.node):
                terms.append(_traced(term, unmarked).changed(kind="joined", way=[]))
                continue
            if (parts := _parts(term, curves)) is not None:
                stack.extend(reversed(parts))
                continue
            for leaf in _reductions(_traced(term, unmarked), curves):
                for operand in leaf.below:
                    operand.terms.append(len(terms))
                terms.append(leaf)
    return terms, curves


def outline_of(root: Tensor) -> tuple[tuple[Any, ...] | None, Any]:
    """All that `read_loss` can tell of a plain mean of one output, and that output's mark.

    It takes a small part of the time. Both are None for any other loss, and for a count that lies
    on a device.
    """
    node: Any = root.grad_fn
    kinds = [kind_of(node)]
    if _reduction_of(node, kinds[0]) != _MEAN or node.metadata:
        return None, None
    shape, count = _extent_of(node, kinds[0])
    if count is None or shape == () or not getattr(count, "is_cpu", True):
        return None, None
    while len(kinds) < _WAY_LENGTH:
        children = [child for child, _ in node.next_functions if child is not None]
        if len(children) != 1 or (kind := kind_of(node := children[0])) in _WITH_SETTINGS:
            break
        kinds.append(kind)
        if forward := mark_of(node):
            return (kinds, shape, float(count)), forward
    return None, None


def _children(term: Term, node: Node, **changes: Any) -> list[Term]:
    return [
        term.changed(node=child, output=output, parent=(node, place), **changes)
        for place, (child, output) in enumerate(node.next_functions)
        if child is not None
    ]


def _parts(term: Term, curves: list[Curve]) -> list[Term] | None:
    """The single values that this one is computed from. None where those end."""
    node, kind = term.node, kind_of(term.node)
    if (constant := constant_of(node, kind)) is not None:
        if kind == "Mul":
            parts = _children(term, node, multipliers=(*term.multipliers, constant))
        else:
            parts = _children(term, node, divisors=(*term.divisors, constant))
        return [_times(part, constant, 1 if kind == "Mul" else -1) for part in parts]
    if kind != NORM and (curve := _enter_curve(term, curves)):
        return [
            part.changed(below=(*term.below, curve.operands[part.parent[1]]))  # type: ignore[index]
            for part in _children(term, node, coefficient=1.0)
        ]
    if kind in LINEAR:
        return [_times(part, _sign_of(part)) for part in _children(term, node)]
    if kind in _IDENTITIES:
        return [part for part in _children(term, node) if part.parent == (node, term.output)]
    return _stacked(term, kind) if kind in ("Mean", "Sum") else None


def _enter_curve(term: Term, curves: list[Curve]) -> Curve | None:
    """The term's node as a curve, if it is one. Several others may take its result."""
    curve = next((each for each in curves if each.node is term.node), None)
    if curve is None and (curve := curve_of(term.node, kind_of(term.node))):
        curves.append(curve)
        for operand in curve.operands:
            operand.divisors_above = len(term.divisors)
            operand.multipliers_above = len(term.multipliers)
    if curve and term.below:
        term.below[-1].inner.append((curve, term.coefficient))
    return curve


def _times(term: Term, number: Number, power: int = 1) -> Term:
    if not term.below:
        return term
    number = number.double() if isinstance(number, Tensor) else number
    return term.changed(coefficient=term.coefficient * number**power)


def _sign_of(part: Term) -> float:
    """The factor with which a sum, a difference or a negation takes this part."""
    assert part.parent is not None
    node, place = part.parent
    kind = kind_of(node)
    if (kind, place) in (("Neg", 0), ("Add", 1), ("Sub", 1), ("Rsub", 0)):
        return (saved(node, "alpha") or 1) * (1 if kind == "Add" else -1)
    return 1


def constant_of(node: Node, kind: str) -> Any:
    """The factor or divisor of a product or quotient, if no gradient flows to it."""
    if kind not in ("Mul", "Div"):
        return None
    first, second = (*(child for child, _ in node.next_functions), None)[:2]
    if second is None:
        return saved(node, "other")
    return saved(node, "self") if first is None and kind == "Mul" else None


def _stacked(term: Term, kind: str) -> list[Term] | None:
    """The parts of a mean or sum of one value, or of a stack of single values."""
    shape = saved(term.node, "self_sym_sizes")
    if shape is None:
        return None
    size = math.prod(shape)
    node = _first_child(term.node)
    if size == 1 and (len(shape) == 0 or _is_single(node)):
        return _children(term, term.node)
    if node and kind_of(node) == "Mul" and constant_of(node, "Mul") is not None:
        node = _first_child(node)
    if node and kind_of(node) == "Stack" and len(node.next_functions) == size:
        divisors = (*term.divisors, size) if kind == "Mean" else term.divisors
        parts = _children(term, node, divisors=divisors)
        return [_times(part, 1 / size if kind == "Mean" else 1) for part in parts]
    return None if term.below else _filled_in(term, size)


def _filled_in(term: Term, size: int) -> list[Term] | None:
    """The single values that were written into a vector, or concatenated."""
    # A write in place may have divided them, so none of them is a bare sum.
    start = term.changed(divisors=(*term.divisors, torch.tensor(size, device="cpu")))
    parts, seen, stack = [], set(), _children(start, term.node)
    while stack:
        part = stack.pop()
        if part.parent[0] is not term.node and _is_single(part.node):  # type: ignore[index]
            parts.append(part)
        elif (kind_of(part.node) or part.node.name()) not in _FILLS or mark_of(part.node):
            return None
        elif part.node not in seen:
            seen.add(part.node)
            stack += _children(part, part.node)
    is_loop = not parts or picks_one_sample(_traced(parts[0], set()), size)
    return None if is_loop else parts


def _is_single(node: Any, depth: int = _WAY_LENGTH) -> bool:
    """Whether the node's result is made of nothing but whole means and sums."""
    if node is None:
        return False
    kind = kind_of(node)
    if kind in ("Mean", "Sum"):
        return saved(node, "dim") is None
    if kind not in ("Add", "Sub", "Rsub", "Neg", "Mul", "Div"):
        return _reduction_of(node, kind) in (_MEAN, _SUM)
    children = (child for child, _ in node.next_functions if child is not None)
    is_by_one = math.prod(getattr(constant_of(node, kind), "shape", ())) == 1
    return depth > 0 and is_by_one and all(_is_single(each, depth - 1) for each in children)


def _first_child(node: Node) -> Node | None:
    return next((child for child, _ in node.next_functions if child is not None), None)


def _traced(term: Term, unmarked: set[Node]) -> Term:
    """The term with its way, and its forward pass. No mark lies below an `unmarked` node."""
    way: list[Node] = []
    forward = term.forward
    node: Node | None = term.node
    while node and len(way) < _WAY_LENGTH and kind_of(node) not in _LAYERS:
        if way and (found := mark_of(node)):
            forward = forward or found
            break
        way.append(node)
        node = _first_child(node)
    if forward is None:
        passed = []
        for node in walk([term.node], unmarked):
            passed.append(node)
            if forward := mark_of(node):
                unmarked.difference_update(passed)
                break
    return term.changed(way=way, forward=forward)


def _reductions(term: Term, curves: list[Curve]) -> list[Term]:
    node, kind = term.node, kind_of(term.node)
    if kind == NORM and term.forward and (curve := _enter_curve(term, curves)):
        term, kind = term.changed(below=(*term.below, *curve.operands)), "Sum"
    if kind == "CompiledFunction":
        return [
            term.changed(
                divisors=term.divisors + branch.divisors,
                multipliers=term.multipliers + branch.multipliers,
                shape=None if any(map(torch.is_tensor, branch.divisors)) else (),
                stored=branch.stored,
            )
            for branch in branches_of(node, term.output)
        ] or [term]
    if (reduction := _reduction_of(node, kind)) not in (_MEAN, _SUM):
        return [term]
    shape, count = _extent_of(node, kind)
    if count is None:
        return [term]
    if any(kind_of(each) in _SELECTIONS for each in term.way):
        term, shape = term.changed(is_selection=True), None
    if reduction == _MEAN:
        if kind == "Mean" and (weights := _weights_of(term)) is not None:
            share = weights.count_nonzero().double() / max(weights.numel(), 1)
            count = count * torch.where(_is_scaled_mask(weights, weights.numel()), share, 1.0)
        return [term.changed(kind="mean", count=count, shape=shape)]
    weights = None if term.divisors else _weights_of(term)
    if weights is not None and _is_scaled_mask(weights, 1):
        return [term.changed(kind="mean", count=weights.count_nonzero(), shape=None)]
    return [_summed(term.changed(kind="sum", elements=count, shape=shape))]


def _reduction_of(node: Node, kind: str) -> int | None:
    return {"Mean": _MEAN, "Sum": _SUM, "Nansum": _SUM}.get(kind) or saved(node, "reduction")


def _extent_of(node: Node, kind: str) -> tuple[tuple[int, ...] | None, Any]:
    """The shape that the node reduces, and how many elements count. None for what it hides."""
    shape = saved(node, "self_sym_sizes")
    if shape is None and (count := saved(node, "total_weight")) is not None:
        return None, count
    if shape is None and (shape := getattr(saved(node, "self"), "shape", None)) is None:
        return None, None
    is_by_row = "Margin" in kind and kind != "SoftMarginLoss"
    return tuple(shape), math.prod(shape[:-1] if is_by_row else shape)


def _weights_of(term: Term) -> Any:
    """The tensor by which a mean's or sum's elements were multiplied last, if any."""
    node = term.way[1] if len(term.way) > 1 else None
    weights: Any = constant_of(node, "Mul") if node and kind_of(node) == "Mul" else None
    is_plain = type(weights) is Tensor and weights.is_floating_point()
    return weights if is_plain and weights.numel() > 1 else None


def _is_scaled_mask(weights: Tensor, total: int) -> Tensor:
    """Whether the weights are a mask that was divided so as to add up to `total`."""
    top = weights.max()
    is_even = ((weights == 0) | (weights == top)).all()
    return is_even & ((top.double() * weights.count_nonzero() / total - 1).abs() < 1e-5)


def _summed(term: Term) -> Term:
    """A sum's elements may be divided, and masked, just before they are added up."""
    for node in term.way[1:]:
        constant = constant_of(node, kind := kind_of(node))
        is_many = torch.is_tensor(constant) and constant.dim() > 0
        if term.divisors and (kept := _kept_by(node, kind)) is not None:
            return term.changed(elements=kept.count_nonzero())
        if constant is None or (kind == "Div" and is_many):
            break
        if kind == "Div":
            term = term.changed(divisors=(*term.divisors, constant))
        elif is_many and term.divisors:
            return term.changed(elements=constant.count_nonzero())
    losses = [node for node in term.way if kind_of(node).startswith("NllLoss")]
    if losses and term.divisors and saved(losses[0], "reduction") == _NONE:
        ignored = signed(saved(losses[0], "ignore_index"))
        return term.changed(elements=(saved(losses[0], "target") != ignored).sum())
    return term


def _kept_by(node: Node, kind: str) -> Any:
    """The mask of the elements that keep their gradient in `masked_fill` or `where`."""
    if kind == "MaskedFill":
        return ~saved(node, "mask")
    if kind != "Where":
        return None
    first, second = (child is not None for child, _ in node.next_functions)
    return None if first == second else saved(node, "condition") == first


def picks_one_sample(term: Term, samples: int) -> bool:
    """Whether the term is of a single row, as in a loop over the batch's samples."""
    for node in term.way:
        kind = kind_of(node)
        if kind in ("Select", "Slice", "Split", "Unbind") and saved(node, "dim") == 0:
            is_row = kind != "Slice" or saved(node, "end") == (saved(node, "start") or 0) + 1
            is_row &= kind != "Split" or saved(node, "split_size") == 1
            if is_row and (saved(node, "self_sym_sizes") or [samples])[0] == samples:
                return True
    return False


def has_batch_dimension(term: Term, samples: int) -> bool:
    """Whether a row that was picked may hold all samples, as a time step's does."""
    reduced = saved(term.node, "target") if term.shape is None else None
    return (getattr(reduced, "shape", None) or term.shape or ())[:1] == (samples,)


def statistic_in(term: Term) -> str | None:
    """An operation across this rank's samples that cannot be weighed."""
    samples = term.forward.share.samples if term.forward else None
    if not samples or samples < 2 or picks_one_sample(term, samples):
        return None
    is_curved = False
    for node in term.way:
        kind = kind_of(node)
        if kind in (*_STATISTICS, *_SOFTMAXES) or (is_curved and kind in ("Mean", "Sum")):
            kept = "result" if kind in _SOFTMAXES else "self"
            sizes = saved(node, "self_sym_sizes") or getattr(saved(node, kept), "shape", ())
            if sizes and sizes[0] == samples and kind_of(_first_child(node) or node) != "Stack":
                along = saved(node, "dim")
                along = [along] if isinstance(along, int) else along or [0]
                is_across = any(signed(each) % len(sizes) == 0 for each in along)
                if is_across and may_be_of_data(node) and not _is_gathered(node):
                    return kind.lower()
        constant = constant_of(node, kind)
        is_by_column = kind == "Div" and getattr(constant, "ndim", 0) > 0
        is_curved |= is_by_column or (kind in _CURVED and constant is None)
    return "product" if _pairs_samples(term, samples) else None


def _pairs_samples(term: Term, samples: int) -> bool:
    """Whether it comes from a matrix of each sample with each, as with in-batch negatives."""
    node = _first_child(term.way[-1]) if term.way else None
    if node is None or kind_of(term.way[-1]) == "Diagonal":  # It pairs each sample with itself.
        return False
    while node and kind_of(node) in (*LINEAR, "Mul", "Div", "T"):
        node = _first_child(node)
    if node is None or kind_of(node) != "Mm":
        return False
    left, right = saved(node, "self_sym_sizes"), saved(node, "mat2_sym_sizes")
    if not (left and right and left[0] == right[1]) or left[0] % samples:
        return False
    other = node.next_functions[1][0]
    is_of_data = any(kind_of(each) in _LAYERS for each in walk([other], set()))
    return is_of_data and not _is_gathered(node)


def may_be_of_data(node: Node) -> bool:
    """False for a few operations on weights alone, as in a penalty."""
    kinds = [kind_of(each) for each in islice(walk([node], set()), 2 * _WAY_LENGTH + 1)]
    takes_data = (*_LAYERS, "Embedding", "Index", "Function", "Rnn")
    return len(kinds) > 2 * _WAY_LENGTH or any(kind.endswith(takes_data) for kind in kinds)


def is_of_weights(term: Term) -> bool:
    """Whether a sum is over parameters, as a Bayesian model's divergence from its prior is."""
    if not term.shape or may_be_of_data(term.node):
        return False
    leaves = (node.variable for node in walk([term.node], set()) if hasattr(node, "variable"))
    return all(leaf.numel() >= math.prod(term.shape) for leaf in leaves)


def is_of_gathered(node: Node | None) -> bool:
    """Whether its first operand holds all ranks' samples, so that each rank has the whole term."""
    for _ in range(3 * _WAY_LENGTH):
        if node is None or mark_of(node):
            break
        if _gathers(node):
            return True
        node = _first_child(node)
    return False


def _is_gathered(node: Node) -> bool:
    return any(map(_gathers, walk([node], set())))


def _gathers(node: Node) -> bool:
    """As ours or the script's own autograd function does. torch's Gather only picks elements."""
    return "gather" in kind_of(node).lower() != "gather"


def signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number  # torch hands them out without a sign.


def is_of_shards(term: Term) -> bool:
    """Whether it is a penalty on sharded weights, whose gradient no reduction averages."""
    return term.forward is None and any(
        kind_of(node) == "_ToTorchTensor" or hasattr(getattr(node, "variable", 0), "device_mesh")
        for node in term.way
    )


def may_be_mean(term: Term) -> bool:
    """Whether anything shows that the term is divided."""
    if term.kind == "mean" or term.divisors:
        return True
    return term.is_single and any(kind_of(n) in ("Mean", "CompiledFunction") for n in term.way[:2])
