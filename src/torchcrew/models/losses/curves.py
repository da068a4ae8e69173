"""Functions of a batch's means and sums that are not linear, such as a root or a ratio.

Their derivatives must be taken at the values of the global batch, which no rank has computed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from torchcrew.torch_private.autograd import saved

Number = float | Tensor

NORM = "LinalgVectorNorm"  # The root of a sum, in one node.

# For each kind of node: the function, and the names of its settings.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "Sqrt": (torch.sqrt,),
    "Rsqrt": (torch.rsqrt,),
    "Exp": (torch.exp,),
    "Reciprocal": (torch.reciprocal,),
    "Log": (torch.log,),
    "Log2": (torch.log2,),
    "Log10": (torch.log10,),
    "Log1P": (torch.log1p,),
    "Abs": (torch.abs,),
    "Mul": (torch.mul,),
    "Div": (torch.div,),
    "Pow": (torch.pow, "exponent"),
    "Clamp": (torch.clamp, "min", "max"),
    "ClampMin": (torch.clamp_min, "min"),
    "ClampMax": (torch.clamp_max, "max"),
    NORM: (lambda total, order: total ** (1 / order), "ord"),
}
# These nodes keep only their result.
_INVERSES: dict[str, Callable[..., Tensor]] = {
    "Sqrt": torch.square,
    "Rsqrt": lambda result: result**-2,
    "Exp": torch.log,
    "Reciprocal": torch.reciprocal,
    NORM: torch.pow,
}


@dataclass(eq=False)
class Operand:
    """An argument of a curve: a linear function of terms and of other curves."""

    value: Tensor
    is_sole: bool
    divisors_above: int = 0  # How many lie on the way from the loss.
    multipliers_above: int = 0
    terms: list[int] = field(default_factory=list)  # The numbers of all that lie below it.
    inner: list[tuple["Curve", Number]] = field(default_factory=list)  # Each with its coefficient.


@dataclass(eq=False)
class Curve:
    """A node that computes a function of single values, which is not linear."""

    node: Node
    kind: str
    settings: list[float]
    operands: list[Operand]

    def at(self, *values: Tensor) -> Tensor:
        result: Tensor = _FUNCTIONS[self.kind][0](*values, *self.settings)
        return result

    def slopes_at(self, *values: Tensor) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            leaves = [value.detach().double().requires_grad_() for value in values]
            return torch.autograd.grad(self.at(*leaves), leaves)

    def derive_at(self, values: Sequence[Tensor]) -> RemovableHandle:
        """Have backward take the derivatives at `values`, in place of this rank's own."""
        slopes = self.slopes_at(*values)
        if self.kind == NORM:
            ratio = (slopes[0] / self.slopes_at(self.operands[0].value)[0]).nan_to_num(0.0, 0.0)
            return self.node.register_hook(functools.partial(_rescaled, ratio))
        return self.node.register_hook(functools.partial(_derived, slopes))


def curve_of(node: Node, kind: str) -> Curve | None:
    """None for another operation, another form of it, or another torch."""
    if kind not in _FUNCTIONS:
        return None
    settings = [saved(node, name) for name in _FUNCTIONS[kind][1:]]
    if any(map(torch.is_tensor, settings)) or (settings and settings.count(None) == len(settings)):
        return None
    if kind == NORM and not 0 < settings[0] < math.inf:
        return None
    names = ["self", "other"] if kind in ("Mul", "Div") else ["self"]
    values = [saved(node, name) for name in (["result"] if kind in _INVERSES else names)]
    if any(type(value) is not Tensor for value in values):
        return None
    values = [value.detach() for value in values]
    if kind in _INVERSES:
        values = [_INVERSES[kind](values[0].double(), *settings)]
    return Curve(node, kind, settings, [Operand(value, len(values) == 1) for value in values])


def _rescaled(ratio: Tensor, inputs: Any, outputs: Any) -> Any:
    return tuple(old if old is None else old * ratio.to(old) for old in inputs)


def _derived(slopes: Sequence[Tensor], inputs: Any, outputs: Any) -> Any:
    return tuple(
        old if old is None else (outputs[0] * slope).to(old).reshape(old.shape)
        for old, slope in zip(inputs, slopes, strict=True)
    )
