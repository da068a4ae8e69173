"""The counts that a loss takes inside a custom autograd function or a reentrant checkpoint.

Both run without a graph, so the tracer shows this module every call that has none.
"""

from collections import deque
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from torchcrew.models.losses.origins import Origin, is_loss
from torchcrew.models.losses.terms import node_of
from torchcrew.torch_private.autograd import base_of
from torchcrew.torch_private.features import Feature, available

_KEY = "torchcrew.hidden"
_COUNTS_KEPT = 256
_LARGEST_BASE = 4096  # Of a view that is kept, since it keeps all those elements.


class Inside(NamedTuple):
    """What a stretch of calls without a graph has shown."""

    counts: list[Any]  # Whatever may have become a divisor.
    sums: bool  # Whether the result is a sum over the samples.


class HiddenCalls:
    """Collects the calls, until one with a graph shows that their results have got a node."""

    def __init__(self) -> None:
        self._counts: deque[Any] = deque(maxlen=_COUNTS_KEPT)
        # If nothing is seen to divide, a kernel may divide by these.
        self._read: deque[int] = deque(maxlen=_COUNTS_KEPT)
        # Not weak references: to read one is unsafe while another thread frees its tensor.
        self._results: deque[tuple[Tensor, bool]] = deque(maxlen=_COUNTS_KEPT)

    def note(self, name: str, args: Any, kwargs: Any, result: Any, origin: Origin | None) -> None:
        if (count := _count_in(name, args, kwargs, result)) is not None:
            self._counts.append(count)
        if name == "item" and type(result) is int:
            self._read.append(result)
        if type(result) is Tensor and result.numel() == 1 and not result.requires_grad:
            base = base_of(result) if available(Feature.VIEW_BASE) else None
            if base is None or base.numel() <= _LARGEST_BASE:
                self._results.append((result, bool(origin and origin.summed)))

    def settle(self) -> None:
        if not (self._counts or self._read or self._results):
            return
        for result, sums in list(self._results):
            if node := node_of(result):
                node.metadata[_KEY] = Inside(list(self._counts or self._read), sums)
        for each in self._counts, self._read, self._results:
            each.clear()


def inside(node: Node) -> Inside | None:
    return node.metadata.get(_KEY)  # type: ignore[attr-defined, no-any-return]


def _count_in(name: str, args: Any, kwargs: Any, result: Any) -> Any:
    if name == "div" and len(args) == 2:
        if type(divisor := args[1]) is Tensor and not (divisor.dim() or divisor.is_complex()):
            return divisor.detach().clone()
        return divisor if type(divisor) in (int, float) else None
    is_mean = name == "mean" or (is_loss(name) and kwargs.get("reduction") == "mean")
    if not (is_mean and args and type(result) is Tensor and result.dim() == 0):
        return None
    if name in ("cross_entropy", "nll_loss") and not args[1].is_floating_point():
        kept = args[1] != kwargs.get("ignore_index", -100)
        weights = kwargs.get("weight")
        return kept.sum() if weights is None else (weights[args[1] * kept] * kept).sum()
    return args[0].numel()
