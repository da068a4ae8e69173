"""Save and restore a run, under any strategy and world size."""

from torchcrew.checkpoint.checkpointer import Checkpointer

__all__ = ["Checkpointer"]
