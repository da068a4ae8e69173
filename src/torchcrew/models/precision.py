"""Run a model's forward pass in a lower precision, while its weights keep theirs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchcrew.errors import UsageError
from torchcrew.runtime.nested import map_leaves

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": None}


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
    """Put `model.forward` under autocast. The model can still be copied and pickled."""
    forward = functools.partial(_autocast, model.forward, dtype, device_type)
    # Hugging Face's generate() reads the signature of forward.
    model.forward = functools.update_wrapper(forward, model.forward, updated=())


def _autocast(
    forward: Callable[..., Any], dtype: torch.dtype, device_type: str, /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device_type, dtype):
        output = forward(*args, **kwargs)
    # The loss is computed outside autocast, where 16 bits would be too few.
    return map_leaves(lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, output)
