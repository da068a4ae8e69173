"""The batch that a DataLoader waits for, read from the stack. Nothing here imports torch."""

from types import FrameType

_LOADER = "torch.utils.data.dataloader"


def awaited_batch(frame: FrameType | None) -> tuple[int, int] | None:
    """The id of the iterator that waits for its workers there, and the batches it has yielded."""
    while frame:
        if frame.f_code.co_name == "_try_get_data" and frame.f_globals.get("__name__") == _LOADER:
            iterator = frame.f_locals.get("self")
            return id(iterator), getattr(iterator, "_num_yielded", 0)
        frame = frame.f_back
    return None
