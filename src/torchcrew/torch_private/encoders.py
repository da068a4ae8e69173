"""What a running `nn.TransformerEncoder` has decided about its fast path. This imports torch."""

import sys
import traceback

import torch
from torch import Tensor, nn


def padding_of_missed_fast_path(layer: nn.Module) -> Tensor | None:
    """The padding, if `layer` is the last of a running encoder that has missed its fast path.

    That is only for sharded weights or a torch function mode, and not for any other reason.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is nn.TransformerEncoder.forward.__code__:
            found = frame.f_locals
            tensors = found.get("tensor_args")  # Set once all other conditions hold.
            if not tensors or found.get("convert_to_nested") or found.get("mod") is not layer:
                return None
            if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
                return None
            return torch.as_tensor(found["src_key_padding_mask"]) != 0
    return None
