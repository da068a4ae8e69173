"""Checks that the ranks hold the same dataset, or streams that do not repeat each other."""

import copy
import math
import random
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from torchcrew.data.randomness import PrivateRandomness, SeededIndices, derive, seed_globals
from torchcrew.errors import UsageError
from torchcrew.runtime.collectives import all_gather, broadcast
from torchcrew.runtime.identity import get_rank, is_main
from torchcrew.runtime.nested import map_leaves
from torchcrew.runtime.shares import get_data_split
from torchcrew.text import say

Fingerprint = tuple[int, ...]  # A checksum of each field of a sample.

_COMPARED, _REPEATS = 8, 8  # Samples of a dataset.
_SECONDS = 5.0  # For each of the two.
_ELEMENTS = 1024  # Of a large array.
STREAM_SAMPLES = 16384  # Of each rank's stream.
_ENOUGH = 16  # So many equal samples are no chance.
_OFF = "TORCHCREW_CHECKS=0 turns this check off"


def fingerprint(sample: Any) -> Fingerprint:
    sums = []

    def add(field: Any) -> Any:
        sums.append(zlib.crc32(_content(field)))
        return field

    map_leaves(add, sample, _is_field)
    return tuple(sums)


def _is_field(value: Any) -> bool:
    if type(value) is list and len(value) > 16:  # Such as tokens.
        return isinstance(value[0], Number | str)
    return isinstance(value, torch.Tensor | np.ndarray | np.generic | Number | str | bytes)


def _content(field: Any) -> bytes:
    if isinstance(field, torch.Tensor) and (field.layout != torch.strided or field.is_nested):
        return b""
    if isinstance(field, torch.Tensor | np.ndarray):
        flat = field.reshape(-1)
        field = tuple(field.shape), flat[:: len(flat) // _ELEMENTS | 1].tolist()
    return field if isinstance(field, bytes) else ascii(field).encode()


def _fingerprint_of_one(samples: Any) -> Fingerprint:
    return fingerprint(samples[0] if isinstance(samples, list) else samples)


def check_datasets(loader: DataLoader[Any], size: int) -> None:
    """Compare a few samples between the ranks, and look closer only if they differ."""
    indices = _spread(size)
    ranks = all_gather(_load(loader, indices))
    rows = dict(zip(indices, zip(*ranks, strict=False), strict=False))
    rows = {index: row for index, row in rows.items() if len(set(row)) > 1}
    if not rows:
        return
    width = max(len(sample) for row in rows.values() for sample in row)
    # A field that changes from load to load is augmented by a generator that we cannot seed.
    again = [*rows] * _REPEATS
    loads = _load(loader, again)
    changing = {
        field
        for index, sample in zip(again, loads, strict=False)
        for field in _differing(sample, rows[index][get_rank()], width)
    }
    is_sure = len(loads) >= min(len(again), _ENOUGH)
    changing = changing.union(*all_gather(changing if is_sure else range(width)))
    for index, row in rows.items():
        for rank, sample in enumerate(row):
            if _differing(sample, row[0], width) - changing:
                raise UsageError(
                    f"Sample {index} of the dataset ({type(loader.dataset).__name__}) differs "
                    f"between rank 0 and rank {rank}, so a pass would cover no rank's dataset. "
                    "Give shard the whole dataset, in the same order, on every rank: sort what "
                    "comes from a set or from listing a folder, and call setup(seed=) before data "
                    f"is made or split at random. {_OFF}"
                )


def _differing(one: Fingerprint, other: Fingerprint, width: int) -> set[int]:
    if len(one) != len(other):
        return set(range(width))
    return {field for field, pair in enumerate(zip(one, other, strict=True)) if len(set(pair)) > 1}


def _spread(size: int) -> list[int]:
    """Indices from all over the dataset, in an order of which any start is spread too."""
    return random.Random(0).sample(range(size), min(size, _COMPARED))


def _load(loader: DataLoader[Any], indices: Sequence[int]) -> list[Fingerprint]:
    """The first samples that load in time, each with the global generators seeded alike."""

    def batches() -> Iterator[Any]:
        for index in indices:
            seed_globals(0)
            yield SeededIndices(0, [index]) if loader.num_workers else [index]

    found, deadline = [], None
    # A dataset with workers may open a file at its first load, which forks must not inherit.
    options: dict[str, Any] = {"num_workers": 1, "timeout": 60} if loader.num_workers else {}
    with PrivateRandomness(0, [loader.dataset]).in_use():
        try:
            for sample in DataLoader(
                loader.dataset if options else _stand_in(loader.dataset),
                batch_sampler=batches(),
                collate_fn=_fingerprint_of_one,
                worker_init_fn=loader.worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context,
                **options,
            ):
                found.append(tuple(sample))
                deadline = deadline or time.monotonic() + _SECONDS
                if time.monotonic() > deadline:
                    break
        except Exception:  # noqa: BLE001 (it may take other keys, and a true fault shows in a pass)
            return found
    return found


def _stand_in(dataset: Any) -> Any:
    """A copy, so that what the dataset counts stays as it is, unless it would close its files."""
    is_safe = not hasattr(type(dataset), "__del__") and not hasattr(type(dataset), "__getattr__")
    return copy.copy(dataset) if is_safe else dataset


class StreamOverlap:
    """Notices ranks whose streams begin differently, and yet hold the same samples."""

    def __init__(self) -> None:
        self._seen: Counter[int] = Counter()

    def add(self, marks: Sequence[Fingerprint]) -> None:
        self._seen.update(derive(each) for each in marks if each)

    def check(self, *, whole: bool, final: bool) -> None:
        """`whole` says that the streams have ended, and `final` that no check follows."""
        index, seen = get_data_split()[0], self._seen
        first_index, first = broadcast((index, seen))
        shared = len(seen.keys() & first.keys()) if index != first_index else 0
        # Where a stream repeats its own samples, it will share some with others by chance.
        repeats = seen.total() - len(seen) + first.total() - len(first)
        is_notable = shared >= _ENOUGH and shared > 8 * repeats
        is_copy = whole and shared > 1 and seen == first and repeats < 2 * shared
        is_fault = is_copy or (is_notable and 2 * shared > min(len(seen), len(first)))
        faults, notable, counts = zip(*all_gather((is_fault, is_notable, shared)), strict=True)
        cause = (
            "its streams begin differently, as if it split itself by rank. If it shuffles with "
            "a generator of its own, seed that alike on every rank, or use the global ones"
        )
        if any(faults):
            raise UsageError(
                f"The iterable dataset gives rank 0 and rank {faults.index(True)} the same "
                f"samples, {counts[faults.index(True)]} so far, but {cause}. {_OFF}"
            )
        if final and is_main() and any(notable):
            say(f"WARNING: The iterable dataset gives several ranks the same samples, but {cause}")


def shared_variety(streams: Sequence[Sequence[Sequence[int]]]) -> float:
    """How surely these first samples of streams are the same ones, whatever noise they have got.

    Of a field that is equal in all streams, it is how many samples lack its commonest value.
    """
    count = min(map(len, streams))
    fields = zip(*(zip(*each[:count], strict=False) for each in streams), strict=False)
    equal = [column if set(others) <= {column} else None for column, *others in fields]
    if all(equal):
        return math.inf
    return max((count - max(Counter(each).values()) for each in equal if each), default=0)
