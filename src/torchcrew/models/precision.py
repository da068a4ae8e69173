"""Computing a forward pass in 16 bits."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from torchcrew.errors import UsageError
from torchcrew.models.forwards import Replacement
from torchcrew.models.losses.scaling import scale_losses_of
from torchcrew.runtime.nested import map_leaves

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": None}


class _Autocast(Replacement):
    """A forward under autocast. In float16, the losses of a copy are scaled too."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        copied = super().__deepcopy__(memo)
        if self.args[1] == torch.float16:
            scale_losses_of(getattr(inspect.unwrap(copied), "__self__", None), is_copy=True)
        return copied


def lower_precision(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """The 16-bit type that `dtype` names, or None when it asks for no change."""
    name = "float32" if dtype is None else str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise UsageError(
            f"wrap_model cannot compute in dtype={dtype!r}: pass torch.bfloat16, torch.float16 "
            "or torch.float32. For another type, convert the model with model.to(dtype)"
        )
    return _DTYPES[name]


def compute_in(model: nn.Module, dtype: torch.dtype, device_type: str) -> None:
    """Put `model.forward` under autocast, in place of any earlier call's. Weights stay as is."""
    if getattr(model.forward, "func", None) is autocast_forward:
        model.forward = model.forward.args[0]  # type: ignore[attr-defined]
    forward = model.forward
    model.forward = _Autocast.of(forward, autocast_forward, forward, dtype, device_type)
    if dtype == torch.float16:
        scale_losses_of(model)


def autocast_forward(
    forward: Callable[..., Any], dtype: torch.dtype, device_type: str, /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device_type, dtype):
        output = forward(*args, **kwargs)
    # The loss is computed outside autocast, where 16 bits would be too few.
    return map_leaves(functools.partial(_widened, dtype), output, _is_tensor_or_cache)


def _widened(dtype: torch.dtype, value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value


def _is_tensor_or_cache(value: Any) -> bool:
    """A cache, as of attention's keys, goes back into the model, and stays as it is."""
    is_cache = hasattr(value, "update") and not isinstance(value, Mapping)
    return is_cache or isinstance(value, torch.Tensor)
