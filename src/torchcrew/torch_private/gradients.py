"""What torch keeps out of sight about gradients and updates. This module imports torch."""

from typing import Any

from torch import Tensor

from torchcrew.torch_private.features import Feature, available


def version_of(tensor: Tensor) -> int:
    """A number that grows with each change in place."""
    return tensor._version if available(Feature.TENSOR_VERSION) else 0


def mark_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that it steps before the optimizer has."""
    optimizer._opt_called = True


def unreduced_gradients(unit: Any) -> dict[int, Tensor]:
    """What an FSDP unit has accumulated under no_sync, whole, by the id of the sharded parameter.

    It needs Feature.FSDP_GRADIENTS.
    """
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if "_fsdp_param_groups" in vars(state) else None
    found = {}
    for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
        for member in group.fsdp_params:
            gradient = getattr(member, "unsharded_accumulated_grad", None)
            if gradient is None and hasattr(member, "_unsharded_param"):
                gradient = member._unsharded_param.grad
            if gradient is not None:
                found[id(member.sharded_param)] = gradient
    return found
