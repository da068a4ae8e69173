"""The batch that a DataLoader waits for, read from the stack. Nothing here imports torch."""

from collections.abc import Mapping
from types import CodeType
from typing import Any

_LOADER = "torch.utils.data.dataloader"


def awaits_batch(code: CodeType, namespace: Mapping[str, Any]) -> bool:
    """Whether a loader's iterator waits for its workers in this function."""
    return code.co_name == "_try_get_data" and namespace.get("__name__") == _LOADER


def awaited_batch(variables: Mapping[str, Any]) -> tuple[int, int] | None:
    """From that function's variables: the id of the iterator, and the batches it has yielded."""
    iterator = variables.get("self")
    return None if iterator is None else (id(iterator), getattr(iterator, "_num_yielded", 0))
