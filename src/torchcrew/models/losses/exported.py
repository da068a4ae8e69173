"""The batch's values that leave torch, for NumPy, Python or C++, and what comes back of them.

What was done to them there is unknown. But one number, or one row, that comes back and goes into
every sample's values is a statistic across them, unless it is equal on all ranks.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchcrew.models.losses.origins import Call, Statistic, witness_of
from torchcrew.runtime.nested import leaves
from torchcrew.torch_private.graphs import is_fake

RETURNED = "result of NumPy, Python or C++ code"
_EXPORTS = {"numpy", "array", "tolist"}
_IMPORTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_ARITHMETIC = {"add", "sub", "mul", "div"}


class Exports:
    """Those since the latest backward pass."""

    def __init__(self) -> None:
        self._has_left = False
        self._returned: Any = WeakIdKeyDictionary()

    def note(
        self, func: Any, name: str, args: Any, result: Any, is_of_batch: Callable[[Tensor], bool]
    ) -> None:
        is_operator = type(func).__name__.startswith("OpOverload")
        is_custom = is_operator and not str(func).startswith(("aten.", "prims."))
        if (is_custom or name in _EXPORTS) and any(map(is_of_batch, leaves(args))):
            self._has_left = is_returned = True
        elif not self._has_left:
            return
        elif name in _IMPORTS and not (args and torch.is_tensor(args[-1])):
            is_returned = True
        else:
            others = [each for each in leaves(args) if not self._is_returned(each)]
            is_returned = len(others) < len(leaves(args)) and (
                name in ("to", "type_as") or not any(map(is_of_batch, others))
            )
        for tensor in leaves(result) if is_returned else ():
            self._returned[tensor] = True

    def _is_returned(self, tensor: Tensor) -> bool:
        """No mode is shown `from_numpy`, whose result cannot be resized."""
        if tensor in self._returned:
            return True
        is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided
        try:
            return is_plain and not (tensor.untyped_storage().resizable() or tensor.is_shared())
        except NotImplementedError:  # Inside torch.func's transforms there is no storage.
            return False

    def statistics_in(self, call: Call, result: Tensor, dim: int) -> list[Statistic]:
        """For a call whose `result` has the samples along `dim`."""
        if not (self._has_left and call.of_samples):
            return []
        is_arithmetic = call.name in _ARITHMETIC and dim >= 0
        found = list(self._operands(call, result, dim)) if is_arithmetic else []
        weights = call.kwargs.get("weight" if call.name in ("cross_entropy", "nll_loss") else "")
        if weights is not None and self._is_returned(weights):
            found.append(weights)
        return [Statistic(RETURNED, witness_of(each), is_firm=True) for each in found]

    def _operands(self, call: Call, result: Tensor, dim: int) -> Iterator[Tensor]:
        for operand in call.args[:2]:
            is_number = isinstance(operand, float | np.floating)
            if not (is_number or (torch.is_tensor(operand) and self._is_returned(operand))):
                continue
            values = torch.as_tensor(operand).detach().cpu()
            if values.is_complex() or is_fake(values):
                continue
            values = values.double()
            if (values == values.round(decimals=3)).all():
                continue  # A count, a mask, or a number that is written in the script.
            own = dim - result.dim() + values.dim()
            if own < 0 or values.size(own) == 1 < result.size(dim) or _is_centred(values, own):
                yield values


def _is_centred(values: Tensor, dim: int) -> bool:
    """Whether the batch's mean was subtracted, and not each sample's own."""
    rows = values.movedim(dim, 0).reshape(values.size(dim), -1)
    error = 1e-6 * rows.abs().mean()
    is_by_column = (rows.mean(0).abs() < error).all()
    return bool(is_by_column or rows.mean().abs() < error < rows.mean(1).abs().max() / 100)
