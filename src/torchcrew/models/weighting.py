"""Weigh each rank's gradient by its samples, in a step that does not divide evenly."""

from typing import Any

import torch
from torch import nn

from torchcrew.runtime.nested import map_leaves
from torchcrew.runtime.shares import current_share


def weigh_by_samples(model: nn.Module) -> None:
    """Make the mean of the ranks' mean-loss gradients equal the mean over all their samples.

    The weight goes on the gradient of the output, not of the parameters, because synchronised
    BatchNorm mixes the ranks' gradients on the way between the two.
    """
    model.register_forward_pre_hook(_unweigh_inputs, with_kwargs=True, prepend=True)
    model.register_forward_hook(_weigh_outputs)


@torch.compiler.disable
def _weigh_outputs(model: nn.Module, args: Any, output: Any) -> Any:
    weight = current_share().weight
    return output if weight == 1 else _scale_gradients(output, weight)


@torch.compiler.disable
def _unweigh_inputs(model: nn.Module, args: Any, kwargs: Any) -> Any:
    # The inputs may come from another wrapped model, which applies the weight itself.
    weight = current_share().weight
    return None if weight in (0, 1) else _scale_gradients((args, kwargs), 1 / weight)


def _scale_gradients(value: Any, factor: float) -> Any:
    def scale(tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        # A hook on the tensor itself would act twice when one output is computed from another.
        alias = tensor.clone()
        alias.register_hook(lambda gradient: None if gradient is None else gradient * factor)
        return alias

    return map_leaves(scale, value)
