"""sf_tensor's names: `from torchcrew.compat import sf_tensor as sft`."""

from torchcrew.runtime.devices import get_device
from torchcrew.runtime.lifecycle import setup
from torchcrew.runtime.rank_zero import log

__all__ = ["get_device", "initialize_distributed_training", "log"]


def initialize_distributed_training() -> None:
    """Join the other ranks, if there are any, and bind this rank's device."""
    setup()
