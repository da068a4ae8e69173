"""One step of a pass over a loader, and the loader that fetches the steps."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from torchcrew.runtime.shares import EVEN, Share


@dataclass(slots=True)
class Step:
    index: int  # Which share this rank takes.
    counts: list[int]  # The samples in each share. One with 0 is padded with a repeat.
    position: int  # How far the pass has come once this step is done.
    uneven: bool = False  # Whether gradients are to be weighed by `counts`.
    last: bool = False

    def share(self) -> Share:
        if not self.uneven:
            return EVEN
        weight = self.counts[self.index] * len(self.counts) / sum(self.counts)
        return Share(weight, padded=0 in self.counts)


def copy_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A loader of the same class and settings, whatever its constructor takes."""
    result = copy.copy(loader)
    # Without a generator of its own, each pass would draw from the script's random stream.
    generator = torch.Generator(torch.get_default_device())  # The loader draws on that device.
    vars(result).update(changes, generator=generator, in_order=True, _iterator=None)
    return result
