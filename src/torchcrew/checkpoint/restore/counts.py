"""Telling a count of one rank's samples or tokens from one of the whole run's.

Both are equal on all ranks, but only the second is right as it is at another world size.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from torchcrew.checkpoint.values import KeyPath, dotted
from torchcrew.data.loader import ShardedLoader


def counts_in(saved: Any, built: Any, path: KeyPath, steps: int) -> Iterator[tuple[str, int]]:
    """The whole numbers that grew faster than the steps, with their dotted names."""
    if isinstance(saved, Mapping) and isinstance(built, Mapping):
        for key in saved if "bit_generator" not in saved else ():  # NumPy's random state.
            start = built.get(key, 0 if isinstance(built, Counter | defaultdict) else None)
            yield from counts_in(saved[key], start, (*path, key), steps)
    elif _is_whole(saved) and _is_whole(built) and int(saved) - int(built) > steps + 1:
        yield dotted(path), int(saved)


def may_be_of_a_rank(
    count: int,
    loader: ShardedLoader,
    place: Mapping[str, Any],
    shapes: Sequence[Sequence[int]],
    ranks: int,
    steps: int,
) -> bool:
    """Whether a rank may have counted this of its batches, in the pass or in all, up to `place`.

    A count of its own that equals the other ranks' has grown by the same for each sample.
    """
    position, passes = place.get("position", 0), place.get("epoch", 0)
    global_batch = ranks * next((shape[0] for shape in shapes if shape), 1)
    if isinstance(loader.sampler, Sized):
        size = len(loader.sampler)
        samples = position + passes * (size - size % global_batch if loader.drop_last else size)
    else:
        samples = steps * global_batch if passes else position
    if ranks == 1:  # Any count is the whole run's too, so only the plainest is suspected.
        return count in (position, samples)
    units = {1}
    for _, *sample in (shape for shape in shapes if len(shape) > 1):
        units |= {math.prod(sample), sample[0], sample[0] - 1}  # The last for shifted targets.
    if count in {samples * unit for unit in units}:
        return False
    is_of_pass = count * ranks in {position * unit for unit in units}
    return is_of_pass or (samples > 0 and count * ranks % samples == 0)


def _is_whole(value: Any) -> bool:
    if type(value) is torch.Tensor and value.numel() == 1:
        value = value.item()
    is_number = isinstance(value, int | float | np.integer | np.floating)
    return is_number and bool(abs(value) < 2**53 and value == int(value))
