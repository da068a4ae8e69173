"""One step of a pass over a loader, and what both kinds of source need to make it."""

import copy
import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from torchcrew.runtime.shares import Share
from torchcrew.torch_private.loaders import forget_workers


@dataclass(slots=True)
class LoaderStep:
    """One step of a pass: how its samples are shared among the ranks."""

    index: int  # Which share this rank takes.
    counts: Sequence[int]  # The samples in each share. One with 0 is padded with a repeat.
    share: Share
    position: int  # How far the pass has come once this step is done.
    last: bool = False  # True only where that is known beforehand.


@functools.lru_cache(maxsize=64)
def spread(samples: int, ways: int) -> tuple[int, ...]:
    """The sizes of `ways` parts that are as even as can be."""
    each, extra = divmod(samples, ways)
    return (each + 1,) * extra + (each,) * (ways - extra)


def is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def copy_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A loader of the same class and settings, whatever its constructor takes."""
    result = copy.copy(loader)
    # Without a generator of its own, each pass would draw from the script's random stream.
    generator = torch.Generator(torch.get_default_device())  # The loader draws on that device.
    vars(result).update(changes, generator=generator, in_order=True)
    forget_workers(result)
    return result
