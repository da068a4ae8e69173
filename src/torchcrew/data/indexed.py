"""Sharding of a map-style dataset by its sampler's indices, so a rank loads only its samples."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
)

from torchcrew.data.randomness import PrivateRandomness, SeededIndices, SeededLoading, derive
from torchcrew.data.steps import (
    LoaderStep,
    copy_loader,
    is_power_of_two,
    on_main_thread,
    spread,
)
from torchcrew.data.transfer import collate_to_send
from torchcrew.errors import UsageError
from torchcrew.runtime import step_values
from torchcrew.runtime.groups import cpu_group
from torchcrew.runtime.shares import EVEN, Share, get_data_split

# Samples drawn at a time from torch's own samplers, which do not react to training. Changing the
# random streams for each step would slow a fast loader.
_READ_AHEAD = 16384
# Their steps planned at a time. Between two batches the processor's caches are cold, and planning
# takes several times as long.
_PLAN_AHEAD = 64
# Seeding a batch costs a fast loader a third of its time. So until a dataset is seen to draw
# random numbers, only the first batches and one in so many are seeded.
_SEED_EVERY = 128
_PLAIN_ITERATORS: tuple[type, ...] = type(iter([])), type(iter(())), type(iter(range(0)))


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

    layout = None  # The order depends on nothing but the seed.

    def __init__(self, loader: DataLoader[Any], loading: SeededLoading, *, checks: bool) -> None:
        self._samplers = samplers_of(loader)
        self._checks = checks
        self._loading = loading
        kinds = {type(sampler) for sampler in self._samplers} - {range}
        self._may_react = any(kind.__module__ != BatchSampler.__module__ for kind in kinds)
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
        if loader.num_workers and type(loader) is DataLoader:  # A subclass may call it itself.
            self._loader.collate_fn = functools.partial(collate_to_send, loader.collate_fn)

    def __len__(self) -> int:
        return self.steps_from(0)

    def steps_from(self, position: int) -> int:
        steps, rest = divmod(len(self._source) - position, self.stride())
        return steps + (rest > 0 and not self._drop_last)

    def stride(self) -> int:
        return get_data_split()[1] * (self._batch_size or 1)

    def steps(
        self, seed: int, epoch: int, position: int, saved: Any = None
    ) -> Iterator[tuple[LoaderStep, Any]]:
        index, ways = get_data_split()
        planning, lot = self._plan(seed, epoch, position), 1 if self._may_react else _PLAN_AHEAD
        if self._loader.num_workers:
            planning = (
                (step, SeededIndices(derive(seed, epoch, step.position, index), indices), items)
                for step, indices, items in planning
            )
        lots = iter(lambda: list(itertools.islice(planning, lot)), [])
        plan, ahead = itertools.tee(itertools.chain.from_iterable(lots))
        self._feed.indices = map(operator.itemgetter(1), ahead)
        assert self._loader.generator is not None
        self._loader.generator.manual_seed(derive(seed, epoch, index))
        batches: Iterator[Any] = iter(self._loader)
        # Another thread must touch neither the script's generators nor its collectives.
        with_others = ways > 1 and on_main_thread()
        seeds_here = with_others and not self._loader.num_workers
        loading, stride = self._loading, self.stride()
        compares = with_others and type(self._source) is not SequentialSampler
        keeps_comparing = self._may_react and self._checks
        for number, (step, _, items) in enumerate(plan):
            is_due = (count := position // stride + number) < 2 or count % _SEED_EVERY == 0
            if seeds_here and (is_due or loading.draws):
                batch = loading.load(batches, derive(seed, epoch, step.position, index))
            else:
                batch = next(batches)
            # Not at the first step, so that one rank alone can look at a batch.
            if compares and (number == 1 or (keeps_comparing and is_power_of_two(number))):
                _check_agreement(epoch, items)
            yield step, batch
        next(batches, None)  # This stops the workers.

    def _plan(self, seed: int, epoch: int, position: int) -> Iterator[tuple[LoaderStep, Any, Any]]:
        """Each step, this rank's indices in it, and all ranks' items."""
        index, ways = get_data_split()
        least = self.stride() if self._drop_last else 1
        length = _length_of(self._source)
        counts, share = None, EVEN
        for items in self._strides(seed, epoch, position):
            if len(items) < least:
                return
            position += len(items)
            before, (counts, indices) = counts, self._split(items, index, ways)
            share = share if counts is before else Share.of(counts, index)
            is_last = 0 <= length - position < least
            yield LoaderStep(index, counts, share, position, is_last), indices, items

    def _strides(self, seed: int, epoch: int, position: int) -> Iterator[Any]:
        """All ranks' items for each step from `position` on, and then empty ones for ever."""
        stride = self.stride()
        if (order := self._stock_order(seed, epoch)) is not None:
            return (order[start : start + stride] for start in itertools.count(position, stride))
        return self._draw(seed, epoch, position)

    def _stock_order(self, seed: int, epoch: int) -> Any:
        """The order of torch's two usual samplers, to slice: no rank then walks all indices."""
        source = self._source
        if type(source) is SequentialSampler:
            return range(len(source))
        if self._batch_size is None:
            return None
        is_shuffle = type(source) is RandomSampler and not source.replacement
        if is_shuffle and len(source) == len(source.data_source):
            generator = torch.Generator().manual_seed(derive(seed, epoch))
            return torch.randperm(len(source), generator=generator, device="cpu").numpy()
        return None

    def _split(self, items: Any, index: int, ways: int) -> tuple[Sequence[int], Any]:
        if self._batch_size is None:
            sizes = [len(item) if self._batched else 1 for item in items]
            return sizes + [0] * (ways - len(items)), items[index % len(items)]
        counts = spread(len(items), ways)
        each, extra = divmod(len(items), ways)
        start = index * each + min(index, extra) if counts[index] else index % len(items)
        own = items[start : start + (counts[index] or 1)]
        return counts, own.tolist() if isinstance(own, np.ndarray) else list(own)

    def _draw(self, seed: int, epoch: int, position: int) -> Iterator[list[Any]]:
        """The source's items for each step, in an order that all ranks and world sizes share."""
        stride = self.stride()
        randomness = PrivateRandomness(derive(seed, epoch), self._samplers)
        with randomness.in_use():
            for sampler in self._samplers:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            source = iter(self._source)
            next(itertools.islice(source, position, position), None)
        guard = contextlib.nullcontext if type(source) in _PLAIN_ITERATORS else randomness.in_use
        if self._batch_size is None and self._batched:
            source = map(list, source)  # A batch sampler may refill one list.
        amount = stride if self._may_react else stride * (_READ_AHEAD // stride + 1)
        while True:
            with guard():
                lot = list(itertools.islice(source, amount))
            yield from (lot[start : start + stride] for start in range(0, amount, stride))


def _length_of(source: Any) -> int:
    """-1 if it has none."""
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return -1


def _check_agreement(epoch: int, items: Iterable[Any]) -> None:
    # Only whole numbers print alike on every rank.
    flat = itertools.chain.from_iterable(i if isinstance(i, list) else [i] for i in items)
    order = derive([int(item) for item in flat if hasattr(item, "__index__") and _is_one(item)])
    told = step_values.gather((epoch, order), cpu_group(), "draws from a sharded loader")
    epochs, orders = zip(*told, strict=True)
    if len(set(epochs)) > 1:
        raise UsageError(
            f"The ranks are in different passes over a sharded loader, {list(epochs)}, so their "
            "shares would overlap. Start every pass on every rank, and draw from the original "
            "DataLoader to look at a batch on one rank"
        )
    if len(set(orders)) > 1:
        raise UsageError(
            "The loader's sampler draws a different order on each rank, so the shares would "
            "overlap. Give shard a sampler of the whole dataset that does not depend on the rank, "
            "and if it reacts to training, update it with all ranks' values from loader.gather"
        )


def _is_one(item: Any) -> bool:
    return not getattr(item, "ndim", 0)
