"""A function of totals over the batch, such as a Dice loss, taken again of all ranks' totals."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torchcrew.errors import UsageError
from torchcrew.models.losses import exchange
from torchcrew.models.losses.gradients import change_gradient
from torchcrew.models.losses.terms import walk
from torchcrew.runtime.devices import get_device
from torchcrew.runtime.nested import map_leaves
from torchcrew.torch_private.autograd import saved
from torchcrew.torch_private.compiled_loss import branches_of

REMEDY = "Take it of torch.cat(torchcrew.all_gather(values)), outside the model"
_ADDED = "sum", "count"


@dataclass(eq=False)
class Total:
    """This rank's sum, mean or norm over its samples."""

    kind: str  # "sum", "count", "mean", "norm", or "loss" for a built-in loss's mean.
    value: Tensor
    edge: GradientEdge | None
    number: float = 1  # A mean's count, or a norm's order.
    is_of_model: bool = False  # Whether a wrapped model's forward pass took it.

    @classmethod
    def of(cls, kind: str, result: Tensor, number: float = 1) -> "Total":
        edge = GradientEdge(result.grad_fn, result.output_nr) if result.grad_fn else None
        if not edge and result.requires_grad and torch.is_grad_enabled():  # A parameter.
            edge = get_gradient_edge(result)
        return cls(kind, result.detach().clone(), edge, number)

    def weight(self) -> Any:
        """A built-in loss may count only the targets that it does not ignore."""
        if not (self.edge and self.kind == "loss"):
            return self.number
        if len(branches := branches_of(self.edge.node, self.edge.output_nr)) == 1:
            return math.prod(branches[0].divisors)  # It is a mean in compiled code.
        nodes = walk([self.edge.node], set())
        counts = (saved(node, "total_weight") for node, _ in zip(nodes, range(4), strict=False))
        return next((count for count in counts if count is not None), self.number)

    def joined(self, values: Tensor, weights: Tensor) -> Tensor:
        """From a row and a weight for each rank. The weight is 0 where it holds only padding."""
        weights = weights.reshape(-1, *[1] * self.value.dim())
        values = torch.where(weights > 0, values, 0)
        if self.kind == "norm":
            return torch.linalg.vector_norm(values, self.number, 0)  # type: ignore[no-any-return]
        return values.sum(0) if self.kind in _ADDED else (values * weights).sum(0) / weights.sum()


@dataclass(eq=False)
class Formula:
    """A call whose arguments are totals, other formulas and constants."""

    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    is_of_model: bool = False

    def parts(self) -> Iterator[Any]:
        """Itself and the formulas, totals and constant tensors below it, each once."""
        found: dict[int, Any] = {id(self): self}
        for part in (pending := [self]):
            yield part
            if isinstance(part, Formula):
                below: list[Any] = []
                map_leaves(below.append, part.arguments, _is_part)
                pending += [
                    found.setdefault(id(each), each) for each in below if id(each) not in found
                ]

    def outline(self) -> str:
        """Equal on the ranks that compute the same function."""

        def described(part: Any) -> Any:
            if isinstance(part, Formula):
                arguments = map_leaves(lambda _: None, part.arguments, _is_placed)
                return part.function.__name__, arguments
            return (part.kind, part.value.shape) if isinstance(part, Total) else part.shape

        return repr([described(part) for part in self.parts()])


def _is_part(value: Any) -> bool:
    return isinstance(value, Formula | Total | Tensor)


def _is_placed(value: Any) -> bool:
    return _is_part(value) or isinstance(value, torch.device)


def not_joinable(reason: str) -> UsageError:
    return UsageError(
        f"This loss is a function of sums over the batch, as a Dice loss is, and {reason}, so the "
        f"ranks' sums cannot be joined. {REMEDY}"
    )


def join(
    formula: Formula,
    edge: GradientEdge,
    groups: Sequence[exchange.Group],
    is_real: bool,
    undo: ExitStack,
) -> None:
    """Collective. Have backward pass from `edge` straight to the totals, at their joined values."""
    parts = list(formula.parts())
    totals = [part for part in parts if isinstance(part, Total)]
    constants = [part for part in parts if isinstance(part, Tensor)]
    weights = [torch.as_tensor(is_real * (1 if t.kind in _ADDED else t.weight())) for t in totals]
    sent = [*(total.value for total in totals), *weights, *constants]
    own = torch.cat([each.to(get_device(), torch.float64).flatten() for each in sent])
    columns = exchange.gather_on_device(own, groups).split([each.numel() for each in sent], 1)
    if not all(each.allclose(each[:1], equal_nan=True) for each in columns[2 * len(totals) :]):
        raise not_joinable("it takes a tensor that differs between the ranks")
    place = exchange.place_in(groups)
    with torch.enable_grad():
        rows = [each.clone().requires_grad_() for each in columns[: len(totals)]]
        values = {
            total: total.joined(row.view(-1, *total.value.shape), weight).to(total.value)
            for total, row, weight in zip(totals, rows, columns[len(totals) :], strict=False)
        }
        slopes = torch.autograd.grad(_value_of(formula, values), rows, allow_unused=True)
    arrived: list[Tensor] = []
    take = functools.partial(_take, arrived)
    change_gradient(edge.node.register_prehook, edge.output_nr, take, undo)
    for total, slope in zip(totals, slopes, strict=True):
        if total.edge and slope is not None:  # The ranks' gradients will be averaged.
            share = (slope[place] * len(slope)).view_as(total.value).to(total.value)
            give = functools.partial(_give, arrived, share)
            change_gradient(total.edge.node.register_prehook, total.edge.output_nr, give, undo)


def _value_of(part: Any, known: dict[Any, Any]) -> Any:
    if isinstance(part, Tensor):
        return part.clone()
    if isinstance(part, Total):
        return known[part].clone() if part.edge else known[part].detach()
    if part not in known:
        args, kwargs = map_leaves(lambda p: _value_of(p, known), part.arguments, _is_part)
        name = part.function.__name__
        if name.startswith(("__i", "__set")) or (name[-1] == "_" != name[-2]):  # It is in place.
            args = (args[0].clone(), *args[1:])
        result = part.function(*args, **kwargs)
        known[part] = args[0] if result is None else result
    return known[part]


def _take(arrived: list[Tensor], gradient: Tensor) -> Tensor:
    arrived.append(gradient.reshape(()))
    return torch.zeros_like(gradient)


def _give(arrived: list[Tensor], share: Tensor, other: Tensor) -> Tensor:
    if not arrived:
        return other
    # The zero has become NaN where this rank's own totals give 0 / 0.
    return other.nan_to_num(0.0, math.inf, -math.inf) + share * arrived[0].to(share)
