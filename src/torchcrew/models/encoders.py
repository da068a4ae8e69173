"""Giving a wrapped `nn.TransformerEncoder` the plain one's values at padded positions.

In evaluation torch's fast path puts zeros there, which a mean over all positions shows. It is not
taken with sharded weights, nor while torchcrew follows a forward pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchcrew.models.wrapped import is_sharded
from torchcrew.torch_private.compiled import has_compiled_part
from torchcrew.torch_private.encoders import padding_of_missed_fast_path


def keep_padding_zero(wrapped: nn.Module) -> None:
    """Under DDP the hooks go on the wrapper, so that the plain model can still be scripted."""
    for module in wrapped.modules():
        if isinstance(module, nn.TransformerEncoder) and vars(module).get("use_nested_tensor"):
            hooks = _Hooks(module)
            host = module if any(map(is_sharded, wrapped.modules())) else wrapped
            host.register_forward_pre_hook(hooks.before)
            host.register_forward_hook(hooks.after, always_call=True)


class _Hooks:
    """They replace the last layer's forward for one call. A hook there would change its kernel."""

    def __init__(self, encoder: nn.TransformerEncoder) -> None:
        self._encoder = encoder
        self._changed: nn.Module | None = None

    def before(self, host: nn.Module, args: Any) -> None:
        layers = self._encoder.layers
        if torch.compiler.is_compiling() or layers[0].training or has_compiled_part(host):
            return
        if "forward" not in vars(last := layers[-1]):
            last.forward, self._changed = functools.partial(_zeroed, last, last.forward), last

    def after(self, host: nn.Module, args: Any, output: Any) -> None:
        if self._changed is not None:
            del self._changed.forward
            self._changed = None


def _zeroed(layer: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    output, padding = forward(*args, **kwargs), padding_of_missed_fast_path(layer)
    return output if padding is None else output.masked_fill(padding.unsqueeze(-1), 0)
