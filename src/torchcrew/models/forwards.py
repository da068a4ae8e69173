"""Replacing a module's forward in place, and the replacement that computes in 16 bits."""

import copy
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from torchcrew.errors import UsageError
from torchcrew.models.scaling import scale_losses_of
from torchcrew.runtime.nested import map_leaves

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": None}


class _Replacement(functools.partial[Any]):
    """A forward that stands in for another. A copy of the module keeps it.

    A pickle holds the other one, so that it opens without torchcrew.
    """

    __wrapped__: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        original, args = copy.deepcopy((self.__wrapped__, self.args), memo)
        if self.func is autocast_forward and args[1] == torch.float16:
            scale_losses_of(getattr(inspect.unwrap(original), "__self__", None), is_copy=True)
        return _replacement(original, self.func, args)


def _replacement(original: Callable[..., Any], function: Any, args: Any) -> Callable[..., Any]:
    # Hugging Face's generate() reads the signature of forward.
    return functools.update_wrapper(_Replacement(function, *args), original, updated=())


def replace_forward(module: nn.Module, function: Callable[..., Any], *args: Any) -> None:
    """Make `module` call `function(*args, ...)` in place of its forward."""
    module.forward = _replacement(module.forward, function, args)


def is_replaced(module: nn.Module, function: Callable[..., Any]) -> bool:
    """Whether `function` is among the replacements of the module's forward."""
    forward = vars(module).get("forward")
    while forward is not None and getattr(forward, "func", None) is not function:
        forward = getattr(forward, "__wrapped__", None)
    return forward is not None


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
    replace_forward(model, autocast_forward, model.forward, dtype, device_type)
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
