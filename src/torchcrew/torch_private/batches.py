"""The batch that a DataLoader waits for, read from the stack. Nothing here imports torch."""

from collections.abc import Mapping
from types import FrameType
from typing import Any

_LOADER = "torch.utils.data.dataloader"


def awaits_batch(frame: FrameType) -> bool:
    """Whether a loader's iterator waits for its workers there."""
    return frame.f_code.co_name == "_try_get_data" and frame.f_globals.get("__name__") == _LOADER


def awaited_batch(variables: Mapping[str, Any]) -> tuple[int, int]:
    """From such a frame's variables: the id of the iterator, and the batches it has yielded."""
    iterator = variables.get("self")
    return id(iterator), getattr(iterator, "_num_yielded", 0)
