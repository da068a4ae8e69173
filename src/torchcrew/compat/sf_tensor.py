"""sf_tensor's names: `from torchcrew.compat import sf_tensor as sft`."""

from torchcrew.train.devices import get_device
from torchcrew.train.rank_zero import log
from torchcrew.train.runtime import setup

__all__ = ["get_device", "initialize_distributed_training", "log"]


def initialize_distributed_training() -> None:
    """Join the other ranks, if there are any, and bind this rank's device."""
    setup()
