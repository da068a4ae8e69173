"""What the graph alone tells of a loss whose calls were not followed."""

import weakref
from collections.abc import Iterator

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from torchcrew.models.losses import terms
from torchcrew.models.losses.accounts import LossAccount
from torchcrew.models.losses.backward import Roots
from torchcrew.models.losses.terms import Term, kind_of
from torchcrew.models.losses.tracing import tracer
from torchcrew.torch_private.autograd import saved

_FUNCTION = "a function of sums over the batch"
_LATE = (
    "has a new term that takes {}, and calls are followed only in the first steps. Have the term "
    "in the loss from the first step, with a weight of 0 until it is due"
)
_HIDDEN = (
    "takes {} in code that is not followed, such as TorchScript or C++. Return the sums, and take "
    "it of them in Python"
)

_seen: set[object] = set()  # The forms of this rank's terms so far.
_with_batches: "weakref.WeakSet[object]" = weakref.WeakSet()  # Models that had several samples.


def nodes_above(root: Tensor, found: list[Term]) -> Iterator[Node]:
    """Those between a loss and its terms."""
    return terms.walk([root.grad_fn], {term.node for term in found})


def with_statistics(account: LossAccount, roots: Roots, found: list[Term]) -> LossAccount:
    """The account with what the tracer has found, and with a new term that it has missed."""
    forms = [
        (row.kind, row.operations, len(term.below), term.parent and term.parent[0].name())
        for row, term in zip(account.rows, found, strict=True)
    ]
    if tracer.passes and _can_tell_samples(found):
        statistics = (each for root, _ in roots for each in tracer.statistics_in(root))
        account = account._replace(statistics=tuple(statistics))
    if _seen.issuperset(forms):
        return account
    new = [term for term, form in zip(found, forms, strict=True) if form not in _seen]
    _seen.update(forms)
    above = [n for root, _ in roots for n in nodes_above(root, found) if not tracer.has_seen(n)]
    need = next(filter(None, (_need_of(term, above) for term in new)), None)
    return account._replace(unfollowed=need and (_HIDDEN if tracer.passes else _LATE).format(need))


def _can_tell_samples(found: list[Term]) -> bool:
    """A single one is easily taken for another dimension. A longer batch has shown more."""
    forward = next((term.forward for term in found if term.forward), None)
    if forward is None or (model := forward.model()) is None:
        return True
    if forward.samples > 1:
        _with_batches.add(model)
    return forward.samples > 1 or model not in _with_batches


def _need_of(term: Term, above: list[Node]) -> str | None:
    if not term.forward or term.forward.ranks == 1:
        return None
    if terms.picks_one_sample(term, term.forward.samples) or terms.is_of_gathered(term.node):
        return None
    if not tracer.passes and (name := terms.statistic_in(term)):
        return f"the {name} across the batch"
    if term.kind == "other":
        is_of_total = any(kind_of(n) in ("Mean", "Sum") and not saved(n, "dim") for n in term.way)
        is_covered = tracer.has_seen(term.node) or isinstance(term.node, BackwardCFunction)
        return _FUNCTION if is_of_total and term.is_single and not is_covered else None
    if any(kind_of(node) == "Relu" for node in above):
        return _FUNCTION
    # The graph does not show a constant that is added to a sum, so each rank's would count.
    is_ratio = term.kind == "sum" and not all(operand.is_sole for operand in term.below)
    sums = (node for node in above if kind_of(node) == "Add")
    has_constant = any(child is None for node in sums for child, _ in node.next_functions)
    return _FUNCTION if is_ratio and has_constant else None
