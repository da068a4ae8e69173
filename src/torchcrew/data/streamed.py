"""Sharding of an iterable dataset, which has no indices to split."""

import hashlib
import io
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from torchcrew.data.randomness import PrivateRandomness, derive
from torchcrew.data.steps import Step, copy_loader
from torchcrew.errors import UsageError
from torchcrew.runtime.collectives import all_gather, broadcast
from torchcrew.runtime.shares import get_data_split

Counted = tuple[int, Any]  # A batch, after the number of its samples.


@dataclass
class _CountingCollate:
    """A collate function that returns the number of samples with each batch."""

    collate: Callable[[Any], Any]
    batched: bool

    def __call__(self, samples: Any) -> Counted:
        return len(samples) if self.batched else 1, self.collate(samples)


class StreamedSource:
    """The steps of a loader over an iterable dataset.

    If the ranks' streams begin alike they are one stream, and the ranks take its batches in
    turn. If not, the dataset has split itself, and each rank keeps all that it reads. A
    position counts the samples of all ranks, as if every batch were full.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._original = loader
        self._batch_size = loader.batch_size or 1
        self._splits_itself: bool | None = None
        self._loader = self._new_loader()

    def __len__(self) -> int:
        # A dataset that splits itself may report its share or the whole, and nothing says which.
        if self._splits_itself:
            raise TypeError("A sharded loader has no length when each rank has its own stream")
        steps, rest = divmod(len(self._original), get_data_split()[1])
        return steps + (rest > 0 and not self._original.drop_last)

    def steps(self, seed: int, epoch: int, position: int) -> Iterator[tuple[Step, Any]]:
        index, ways = get_data_split()
        stream = self._open(seed, epoch)
        done = position // self._batch_size
        if self._splits_itself:
            mine = itertools.islice(stream, done // ways, None)
        else:
            mine = itertools.islice(stream, done + index, None, ways)
        batch, fed = None, [False] * ways
        while True:
            count, batch = next(mine, (0, batch))
            ranks = all_gather((index, count))
            counts = [count for _, count in sorted(dict(ranks).items())]
            if not (all(counts) if self._original.drop_last else any(counts)):
                return
            fed = [before or count > 0 for before, count in zip(fed, counts, strict=True)]
            if not all(fed):  # Some rank has had no batch, and so has none to repeat.
                donor = next(rank for rank, (_, count) in enumerate(ranks) if count)
                spare = broadcast([batch], src=donor)[0]
                batch = batch if fed[index] else spare
                fed = [True] * ways
            position += ways * self._batch_size
            yield Step(index, counts, position, uneven=len(set(counts)) > 1), batch

    def _new_loader(self) -> DataLoader[Any]:
        batched = self._original.batch_sampler is not None
        return copy_loader(
            self._original, collate_fn=_CountingCollate(self._original.collate_fn, batched)
        )

    def _open(self, seed: int, epoch: int) -> Iterator[Counted]:
        """This rank's stream: seeded like the others' if it is the same one, else on its own."""
        if hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(epoch)
        common, own = derive(seed, epoch), derive(seed, epoch, get_data_split()[0])
        workers = self._loader.num_workers > 0
        assert self._loader.generator is not None
        self._loader.generator.manual_seed(own if self._splits_itself else common)
        randomness = PrivateRandomness(common)
        stream = iter(self._loader) if workers else _isolated_batches(self._loader, randomness)
        first = list(itertools.islice(stream, 1))
        if self._splits_itself is None:
            self._splits_itself = _differ(first)
            if self._splits_itself and workers:  # Start again, with workers seeded by rank.
                del stream
                self._loader = self._new_loader()
                return self._open(seed, epoch)
        if self._splits_itself:
            randomness.reseed(own)
        return itertools.chain(first, stream)


def _isolated_batches(loader: DataLoader[Any], randomness: PrivateRandomness) -> Iterator[Counted]:
    """The loader's batches, with a shuffle that the model's random draws cannot disturb."""
    with randomness.in_use():
        batches = iter(loader)
    while True:
        with randomness.in_use():
            counted = next(batches, None)
        if counted is None:
            return
        yield counted


class _ContentPickler(pickle.Pickler):
    """A pickler whose output for a tensor depends on its shape and values alone."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        # torch's own pickle holds the tensor's address.
        dense = value.detach().cpu().to_dense().contiguous()
        return tuple, ([dense.shape, dense.reshape(-1).view(torch.uint8).numpy().tobytes()],)


def _differ(first: list[Counted]) -> bool:
    """Whether the ranks' first batches differ."""
    digest = None
    if first and get_data_split()[1] > 1:
        content = io.BytesIO()
        pickler = _ContentPickler(content)
        pickler.fast = True  # Without the memo, equal values pickle alike however they are shared.
        pickler.dump(first)
        digest = hashlib.blake2b(content.getvalue()).digest()
    ranks = all_gather((bool(first), digest))
    if not any(has_batch for has_batch, _ in ranks):
        raise UsageError(
            "The iterable dataset gave no batch on any rank. Check its source, and that it holds "
            "a full batch if drop_last is set"
        )
    return len(set(ranks)) > 1
