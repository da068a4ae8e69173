"""A DataLoader's private state."""

from collections.abc import Iterator
from typing import Any


def forget_workers(loader: Any) -> None:
    """Make a copy of a loader start persistent workers of its own, and not use the original's.

    torch keeps them in a private iterator. That is found by its type, so its name may change.
    """
    if loader.persistent_workers:
        for name, value in vars(loader).items():
            if name.startswith("_") and isinstance(value, Iterator):
                vars(loader)[name] = None
