"""Weigh each rank's gradient by its samples, in a step that does not divide evenly.

The mean of the ranks' mean-loss gradients then equals the mean over all their samples. The weight
goes on the gradient of the output, not of the parameters, because synchronised BatchNorm mixes
the ranks' gradients on the way between the two.
"""

from typing import Any

import torch
from torch import nn

from torchcrew.models.batchnorm import prepare_for_padding
from torchcrew.runtime.nested import map_leaves
from torchcrew.runtime.shares import current_share
from torchcrew.torch_private.autograd import untraced


def weigh_by_hooks(model: nn.Module) -> None:
    """For FSDP and torch's DDP. Our DDP calls the two functions itself, and needs no hook."""
    model.register_forward_pre_hook(before_forward, with_kwargs=True, prepend=True)
    model.register_forward_hook(after_forward)


@untraced
def before_forward(model: nn.Module, args: Any, kwargs: Any) -> Any:
    """The arguments to use in place of these, or None."""
    share = current_share()
    if share.padded:
        prepare_for_padding(model)
    # The inputs may come from another wrapped model, which applies the weight itself.
    return None if share.weight in (0, 1) else _scale_gradients((args, kwargs), 1 / share.weight)


@untraced
def after_forward(model: nn.Module, args: Any, output: Any) -> Any:
    weight = current_share().weight
    return output if weight == 1 else _scale_gradients(output, weight)


def _scale_gradients(value: Any, factor: float) -> Any:
    def scale(tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        # A hook on the tensor itself would act twice when one output is computed from another.
        alias = tensor.clone()
        alias.register_hook(lambda gradient: None if gradient is None else gradient * factor)
        return alias

    return map_leaves(scale, value)
