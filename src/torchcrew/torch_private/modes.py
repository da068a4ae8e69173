"""Torch function modes that outlast the `with` block in which they begin. This imports torch."""

import torch
from torch.overrides import TorchFunctionMode

# How the names of the modules begin that lie between a script's call and a mode.
DISPATCHING = ("torch._", "torch.overrides", "torch.utils._device")


def set_mode(mode: TorchFunctionMode, is_on: bool) -> bool:
    """Put `mode` below this thread's other modes, so that they end as usual, or take it out.

    Returns whether it was among them. It needs Feature.FUNCTION_MODES.
    """
    length = torch._C._len_torch_function_stack()
    found = [torch._C._pop_torch_function_stack() for _ in range(length)]
    stack = [each for each in reversed(found) if each is not mode]
    was_on = len(stack) < length
    if is_on:
        # That of `set_default_device` insists on being the lowest. That of `with torch.device` is
        # of the same class, but has no `old_device`, and ends by removing the topmost mode.
        stack.insert(sum(hasattr(each, "old_device") for each in stack[:1]), mode)
    for each in stack:
        torch._C._push_on_torch_function_stack(each)
    return was_on
