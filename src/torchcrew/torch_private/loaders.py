"""What loaders need of torch's private state. This module imports torch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch


def forget_workers(loader: Any) -> None:
    """Make a copy of a loader start persistent workers of its own, and not use the original's.

    torch keeps them in a private iterator. That is found by its type, so its name may change.
    """
    if loader.persistent_workers:
        for name, value in vars(loader).items():
            if name.startswith("_") and isinstance(value, Iterator):
                vars(loader)[name] = None


# A number that grows with each operation that autograd records in this thread. Where torch does
# not tell it, it stays 0, and only optimizer steps show a loop's progress.
autograd_work: Callable[[], int] = getattr(torch.autograd, "_get_sequence_nr", int)
