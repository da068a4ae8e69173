"""Sharding of a map-style dataset by its sampler's indices, so a rank loads only its samples."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from torchcrew.data.randomness import PrivateRandomness, SeededIndices, derive
from torchcrew.data.steps import Step, copy_loader
from torchcrew.errors import UsageError
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.shares import get_data_split

# Samples drawn at a time. Changing the random streams costs too much to do it for each step.
_READ_AHEAD = 16384
# Steps planned at a time. Between two batches the processor's caches are cold, and planning
# takes several times as long.
_PLAN_AHEAD = 64


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """The sampler that the loader draws from, and those inside it, the outermost first."""
    found = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(found[-1], "sampler", None)) is not None and len(found) < 8:
        found.append(inner)
    return found


class _PlannedSampler:
    """The inner loader's sampler. It stays the same object, so that workers can persist."""

    indices: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class IndexedSource:
    """The steps of a loader over a map-style dataset.

    The source yields single indices where the loader has a batch size, and otherwise whole
    batches. A position counts the items of the source.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._samplers = samplers_of(loader)
        outer = self._samplers[0]
        self._batched = loader.batch_sampler is not None
        by_sample = self._batched and type(outer) is BatchSampler
        self._batch_size: int | None = outer.batch_size if by_sample else None
        self._source = outer.sampler if by_sample else outer
        self._drop_last = bool(getattr(outer, "drop_last", False))
        self._feed = _PlannedSampler()
        self._loader = copy_loader(
            loader, **{"batch_sampler" if self._batched else "sampler": self._feed}
        )

    def __len__(self) -> int:
        steps, rest = divmod(len(self._source), self._stride())
        return steps + (rest > 0 and not self._drop_last)

    def steps(self, seed: int, epoch: int, position: int) -> Iterator[tuple[Step, Any]]:
        planning = self._plan(seed, epoch, position)
        lots = iter(lambda: list(itertools.islice(planning, _PLAN_AHEAD)), [])
        plan, ahead = itertools.tee(itertools.chain.from_iterable(lots))
        if self._loader.num_workers:
            self._feed.indices = (
                SeededIndices(derive(seed, epoch, step.position, step.index), indices)
                for step, indices, _ in ahead
            )
        else:
            self._feed.indices = map(operator.itemgetter(1), ahead)
        assert self._loader.generator is not None
        self._loader.generator.manual_seed(derive(seed, epoch, get_data_split()[0]))
        for number, (batch, (step, _, items)) in enumerate(zip(self._loader, plan, strict=True)):
            # Not at the first step, so that one rank alone can look at a batch.
            if number == 1 and type(self._source) is not SequentialSampler:
                _check_agreement(epoch, items)
            yield step, batch

    def _stride(self) -> int:
        return get_data_split()[1] * (self._batch_size or 1)

    def _plan(self, seed: int, epoch: int, position: int) -> Iterator[tuple[Step, Any, Any]]:
        """Each step, this rank's indices in it, and all ranks' items."""
        index, ways = get_data_split()
        stride = self._stride()
        strides = self._strides(seed, epoch, position)
        least = stride if self._drop_last else 1
        following = next(strides)
        while len(following) >= least:
            items, following = following, next(strides)
            position += len(items)
            counts, indices = self._split(items, index, ways)
            last = len(following) < least
            yield Step(index, counts, position, last and len(set(counts)) > 1, last), indices, items

    def _strides(self, seed: int, epoch: int, position: int) -> Iterator[Any]:
        """All ranks' items for each step from `position` on, and then empty ones for ever."""
        stride = self._stride()
        if (order := self._stock_order(seed, epoch)) is not None:
            return (order[start : start + stride] for start in itertools.count(position, stride))
        source = itertools.chain.from_iterable(self._draw(seed, epoch))
        left = itertools.islice(source, position, None)
        return (list(itertools.islice(left, stride)) for _ in itertools.count())

    def _stock_order(self, seed: int, epoch: int) -> Any:
        """The order of torch's two usual samplers, to slice: no rank then walks all indices."""
        source = self._source
        if self._batch_size is None:
            return None
        if type(source) is SequentialSampler:
            return range(len(source))
        is_shuffle = type(source) is RandomSampler and not source.replacement
        if is_shuffle and len(source) == len(source.data_source):
            generator = torch.Generator().manual_seed(derive(seed, epoch))
            return torch.randperm(len(source), generator=generator, device="cpu").numpy()
        return None

    def _split(self, items: Any, index: int, ways: int) -> tuple[list[int], Any]:
        if self._batch_size is None:
            counts = [len(item) if self._batched else 1 for item in items]
            return counts + [0] * (ways - len(items)), items[index % len(items)]
        each, extra = divmod(len(items), ways)
        counts = [each + 1] * extra + [each] * (ways - extra)
        start = index * each + min(index, extra) if counts[index] else index % len(items)
        own = items[start : start + (counts[index] or 1)]
        return counts, own.tolist() if isinstance(own, np.ndarray) else list(own)

    def _draw(self, seed: int, epoch: int) -> Iterator[Iterable[Any]]:
        """The source's items, in lots, in an order that all ranks and world sizes share."""
        if type(self._source) is SequentialSampler:
            yield self._source
            return
        randomness = PrivateRandomness(derive(seed, epoch), self._samplers)
        with randomness.in_use():
            for sampler in self._samplers:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            source, amount = iter(self._source), _READ_AHEAD
            if self._batch_size is None:
                amount //= 64
                if self._batched:
                    source = map(list, source)  # A batch sampler may refill one list.
            lot = list(itertools.islice(source, amount))
        while len(lot) == amount:
            yield lot
            with randomness.in_use():
                lot = list(itertools.islice(source, amount))
        yield lot


def _check_agreement(epoch: int, items: Iterable[Any]) -> None:
    # Only whole numbers print alike on every rank.
    flat = itertools.chain.from_iterable(i if isinstance(i, list) else [i] for i in items)
    order = derive([int(item) for item in flat if hasattr(item, "__index__") and _is_one(item)])
    epochs, orders = zip(*all_gather((epoch, order)), strict=True)
    if len(set(epochs)) > 1:
        raise UsageError(
            f"The ranks are in different passes over a sharded loader, {list(epochs)}, so their "
            "shares would overlap. Start every pass on every rank, and draw from the original "
            "DataLoader to look at a batch on one rank"
        )
    if len(set(orders)) > 1:
        raise UsageError(
            "The loader's sampler draws a different order on each rank, so the shares would "
            "overlap. Give shard a sampler of the whole dataset that does not depend on the rank"
        )


def _is_one(item: Any) -> bool:
    return not getattr(item, "ndim", 0)
