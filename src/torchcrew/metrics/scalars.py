"""Logged values: their checks, and a form that neither waits for a device nor keeps a graph."""

import math
import numbers
import operator
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from torchcrew.errors import UsageError

_TENSOR = torch.Tensor
Scalar = float | torch.Tensor  # A tensor only while the value is still on an accelerator.


def capture_all(metrics: Mapping[str, Any]) -> dict[str, Scalar]:
    # The usual kind is inline: after a training step the caches are cold, and each call shows.
    values: dict[str, Scalar] = {}
    for name, value in metrics.items():
        if type(value) is _TENSOR and value.is_cpu:
            try:
                values[name] = value.item() + 0.0
                if type(values[name]) is float:
                    continue
            except RuntimeError:  # Not one element.
                pass
        values[name] = capture(value, name)
    return values


def capture(value: Any, name: str | None = None) -> Scalar:
    """The value of the metric `name`, or of the weight, safe from later changes in place."""
    if type(value) is float:
        return value
    if isinstance(value, torch.Tensor):
        return _capture_tensor(value, name)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        if value.size != 1:
            raise _refusal(name, f"an array of shape {value.shape}", "reduce it, as in x.mean()")
        return float(value.item())
    if not isinstance(value, numbers.Real):
        found = f"the {type(value).__name__} {reprlib.repr(value)}"
        raise _refusal(name, found, "pass a number, a NumPy scalar or a tensor of one element")
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def _capture_tensor(value: Any, name: str | None) -> Scalar:
    if value.numel() != 1:
        raise _refusal(name, f"a tensor of shape {tuple(value.shape)}", "reduce it, as in x.mean()")
    if value.dtype.is_complex:
        raise _refusal(name, "a complex tensor", "log x.real, x.imag or x.abs()")
    if type(value) is not torch.Tensor and hasattr(value, "placements"):
        if not all(placement.is_replicate() for placement in value.placements):
            raise _refusal(name, "a DTensor spread over the ranks", "log x.full_tensor()")
        value = value.to_local()
    if value.is_cpu:
        return float(value.item())
    if value.is_meta:
        raise _refusal(name, "a tensor on the meta device", "log a tensor that holds data")
    copy: torch.Tensor = value.detach().clone()
    return copy


def _refusal(name: str | None, found: str, remedy: str) -> UsageError:
    subject = "the weight" if name is None else f"the metric {name!r}"
    return UsageError(f"{subject} must be one real number, not {found}: {remedy}")


def fetch(values: Iterable[Scalar]) -> dict[int, float]:
    """The number in each tensor among `values`, by id, with one transfer for each kind."""
    kinds: dict[object, list[torch.Tensor]] = defaultdict(list)
    for value in values:
        if not isinstance(value, float):
            kinds[value.device, value.dtype, value.shape].append(value)
    return {
        id(tensor): float(number)
        for tensors in kinds.values()
        for tensor, number in zip(tensors, torch.stack(tensors).flatten().tolist(), strict=True)
    }


def is_weight(weight: float) -> bool:
    return 0 <= weight < math.inf


def bad_weight(weight: float) -> str:
    return f"the weight must be finite and not negative, not {weight}: pass the number of samples"


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise UsageError(f'a metric needs a name such as "train/loss", not {name!r}')
    try:
        name.encode()
    except UnicodeEncodeError:
        raise UsageError(f"the metric name {name!r} is not valid Unicode: rename it") from None


def check_step(step: Any) -> int:
    try:
        whole = operator.index(step)
    except TypeError:
        whole = -1
    if not 0 <= whole < 2**62:
        raise UsageError(f"the step must be a whole number from 0, not {reprlib.repr(step)}")
    return whole
