"""Sharding of an iterable dataset, which has no indices to split."""

import hashlib
import io
import itertools
import json
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    IterDataPipe,
    get_worker_info,
)

from torchcrew.data.agreement import (
    STREAM_SAMPLES,
    Fingerprint,
    StreamOverlap,
    fingerprint,
    shared_variety,
)
from torchcrew.data.randomness import (
    PrivateRandomness,
    derive,
    get_generator_states,
    seed_generators,
    seed_globals,
    set_generator_states,
)
from torchcrew.data.steps import LoaderStep, copy_loader, is_power_of_two, spread
from torchcrew.errors import UsageError
from torchcrew.runtime.collectives import all_gather, broadcast
from torchcrew.runtime.shares import Share, get_data_split
from torchcrew.text import counted

Part = tuple[int, Any, Sequence[Fingerprint]]  # The number of samples, their batch, and marks.
_NO_PART: Part = 0, None, ()
_HEAD = 32  # A pass is known by its first samples: those of the first read, up to so many.
_NO_CHANCE = 6  # For `shared_variety`.
_OTHER_PASS = (
    "The loader was saved in the middle of a pass over an iterable dataset, which now begins with "
    "other samples, so a resume would repeat some and miss others. Make its order depend only on "
    "set_epoch and the global generators, or call loader.end_pass() after the restore to go on "
    "with the next pass"
)
_UNSEEDED_NOISE = (
    "The iterable dataset gives the ranks samples that agree in one field and have unseeded noise "
    "in another, so it may be one stream that each rank would train on in full. Draw the noise "
    "from the global generators, or seed its own alike on every rank. TORCHCREW_CHECKS=0 turns "
    "this check off"
)


class StreamLayout(NamedTuple):
    """What the order of a pass depends on, besides its seed."""

    streams: int  # 1, or the number of ranks if the dataset splits itself. 0 if not known.
    workers: int
    read: int  # The samples that a worker reads in its turn.
    seeds_workers: bool  # Whether we seed them, as torch does not when they persist.


@dataclass
class _CollateParts:
    """A collate function that makes several ranks' batches of the samples that it is given."""

    collate: Callable[[Any], Any]
    parts: int  # 0 for a loader that makes no batches.
    marks_left: int = 0

    def __call__(self, samples: Any) -> list[Part]:
        listed = samples if self.parts else [samples]
        marks = list(map(fingerprint, listed[: max(self.marks_left, 0)]))
        self.marks_left -= len(listed)
        if not self.parts:
            return [(1, self.collate(samples), marks)]
        rest = iter(samples)
        return [
            (count, self.collate(list(itertools.islice(rest, count))), marks) if count else _NO_PART
            for count in spread(len(samples), self.parts)
        ]


class _PersistentStream(IterableDataset[Any]):
    """Takes each pass's number and seed to workers that outlive the pass."""

    def __init__(self, loader: DataLoader[Any], collate: _CollateParts) -> None:
        self.dataset, self.init, self._collate = loader.dataset, loader.worker_init_fn, collate
        self.epoch_and_seed = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()

    def start_worker(self, number: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # It is frozen.
        if self.init:
            self.init(number)
        self._generators = get_generator_states(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        epoch, seed = self.epoch_and_seed.tolist()
        worker = get_worker_info()
        assert worker is not None
        object.__setattr__(worker, "seed", derive(seed, worker.id))
        seed_globals(worker.seed)
        self._collate.marks_left = max(self._collate.marks_left, _HEAD)
        # No checkpoint holds a worker's copies, so they must not depend on the passes before.
        set_generator_states(self.dataset, self._generators)
        if epoch:
            seed_generators(self.dataset, derive(fingerprint(self._generators), epoch))
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        return iter(self.dataset)


class StreamedSource:
    """The steps of a loader over an iterable dataset.

    If the ranks' streams begin alike they are one stream, and the ranks take its batches in
    turn. If not, the dataset has split itself, and each rank keeps all that it reads. A
    position counts the samples of all ranks, as if every batch were full.
    """

    def __init__(self, loader: DataLoader[Any], *, checks: bool) -> None:
        self._original = loader
        self._batch_size = loader.batch_size or 1
        self._splits_itself: bool | None = None
        self._checks = self._looks_for_overlap = checks
        self._loader: DataLoader[Any] | None = None
        self._layout: StreamLayout | None = None  # That of the latest pass.
        self.layout: tuple[Any, ...] | None = None  # That, and its first samples' marks as JSON.

    def __len__(self) -> int:
        # A dataset that splits itself may report its share or the whole, and nothing says which.
        if self._splits_itself:
            raise TypeError("A sharded loader has no length when each rank has its own stream")
        steps, rest = divmod(len(self._original), get_data_split()[1])
        return steps + (rest > 0 and not self._original.drop_last)

    def stride(self) -> int:
        return get_data_split()[1] * self._batch_size

    def steps(
        self, seed: int, epoch: int, position: int, saved: Any = None
    ) -> Iterator[tuple[LoaderStep, Any]]:
        """`saved` is the `layout` in which the pass came to `position`."""
        index, ways = get_data_split()
        if position and not saved:  # A state of version 1, whose workers took turns by batch.
            saved = 0, self._original.num_workers, self._batch_size, False
        head, stream = self._open(seed, epoch, StreamLayout(*saved[:4]) if position else None)
        head = broadcast(head)
        if position and saved[4:] and not shared_variety([head, json.loads(saved[4])]):
            raise UsageError(_OTHER_PASS)
        self.layout = *(self._layout or ()), json.dumps(head)
        width = 1 if self._splits_itself else ways
        stream = itertools.islice(stream, position // self._batch_size * width // ways, None)
        overlap = StreamOverlap() if self._splits_itself and self._looks_for_overlap else None
        for number in itertools.count(1):
            parts = list(itertools.islice(stream, width))
            count, batch, marks = parts[index % width] if index % width < len(parts) else _NO_PART
            is_due = self._checks and is_power_of_two(number)
            ranks = all_gather((index, count, bool(parts), is_due and width > 1 and _digest(parts)))
            _check_alike([digest for *_, digest in ranks], number)
            counts = [count for _, count in sorted(dict(rank[:2] for rank in ranks).items())]
            has_ended = not any(has_parts for _, _, has_parts, _ in ranks)
            has_ended |= self._original.drop_last and not all(counts)
            if overlap:
                overlap.add(marks)
                final = has_ended or number * self._batch_size >= STREAM_SAMPLES
                if final or is_due:
                    overlap.check(whole=has_ended, final=final)
                if final:
                    overlap, self._looks_for_overlap = None, False
            if has_ended:
                return
            position += self.stride()
            if not any(counts):
                continue
            if not all(counts):  # An earlier batch could use parameters that this step does not.
                donor = next(rank for rank, (_, count, *_) in enumerate(ranks) if count)
                spare = broadcast([batch], src=donor)[0] if width == 1 else parts[0][1]
                batch = batch if count else spare
            yield LoaderStep(index, counts, Share.of(counts, index), position), batch

    def _open(
        self, seed: int, epoch: int, saved: StreamLayout | None
    ) -> tuple[Sequence[Fingerprint], Iterator[Part]]:
        """This rank's stream: seeded like the others' if it is the same one, else on its own."""
        dataset, generators = self._original.dataset, get_generator_states(self._original.dataset)
        common, own = derive(seed, epoch), derive(seed, epoch, get_data_split()[0])
        loader = self._loader_for(self._choose_layout(saved))
        start = own if self._splits_itself else common
        first, reads, randomness = self._read(loader, epoch, start, common)
        if self._splits_itself is None:
            self._splits_itself = _differ(first)
            self._looks_for_overlap &= self._splits_itself
            heads = dict(all_gather((get_data_split()[0], _head(first))))
            is_doubtful = _NO_CHANCE <= shared_variety([*heads.values()]) < math.inf
            if is_doubtful := is_doubtful and self._checks:
                set_generator_states(dataset, generators)
                again = _head(self._read(loader, epoch, start, common)[0])
                if any(all_gather(shared_variety([_head(first), again]) < math.inf)):
                    raise UsageError(_UNSEEDED_NOISE)
                set_generator_states(dataset, generators)
            if is_doubtful or (self._splits_itself and loader.num_workers):
                del reads, loader
                return self._open(seed, epoch, saved)  # Again, with workers seeded by rank.
            self._layout = self._choose_layout(saved)  # The loader at hand reads just so.
            self._loader_for(self._layout)
        if self._splits_itself:
            randomness.reseed(own)
        return _head(first), itertools.chain.from_iterable(itertools.chain(first, reads))

    def _read(
        self, loader: DataLoader[Any], epoch: int, workers_seed: int, seed: int
    ) -> tuple[list[list[Part]], Iterator[list[Part]], PrivateRandomness]:
        """Begin a pass. Returns its first read, if it has one, and those that follow."""
        if hasattr(self._original.dataset, "set_epoch"):
            self._original.dataset.set_epoch(epoch)
        assert loader.generator is not None and isinstance(loader.collate_fn, _CollateParts)
        loader.generator.manual_seed(workers_seed)
        loader.collate_fn.marks_left = STREAM_SAMPLES if self._looks_for_overlap else _HEAD
        if isinstance(loader.dataset, _PersistentStream):
            loader.dataset.epoch_and_seed.copy_(torch.tensor([epoch, workers_seed], device="cpu"))
        randomness = PrivateRandomness(seed)
        reads = iter(loader) if loader.num_workers else _isolated(loader, randomness)
        return list(itertools.islice(reads, 1)), reads, randomness

    def _choose_layout(self, saved: StreamLayout | None) -> StreamLayout:
        loader, ways = self._original, get_data_split()[1]
        streams, workers = ways if self._splits_itself else 1, loader.num_workers
        # Workers take turns, so each must read a step's samples for all ranks, as for one.
        joins = workers > 1 and streams == 1 and loader.batch_sampler is not None
        # torch has its own way to tell a DataPipe's workers of a pass.
        seeds = loader.persistent_workers and not isinstance(loader.dataset, IterDataPipe)
        wanted = StreamLayout(streams, workers, self.stride() if joins else self._batch_size, seeds)
        if saved is None:
            return wanted
        read = saved.read if workers > 1 and streams == 1 else self._batch_size
        fits = max(saved.workers, 1) == max(workers, 1) and read % self._batch_size == 0
        fits &= saved.streams in (0, streams) and (streams == 1 or saved.read == read)
        if not fits and self._splits_itself is not None:
            raise UsageError(
                f"The loader was saved in the middle of a pass over an iterable dataset, as "
                f"{_describe(saved)}. As {_describe(wanted)}, it would repeat some samples and "
                "miss others. Resume as it was saved, or call loader.end_pass() after the restore "
                "to go on with the next pass"
            )
        return (
            StreamLayout(streams, workers, read, saved.seeds_workers and workers > 0)
            if fits
            else wanted
        )

    def _loader_for(self, layout: StreamLayout) -> DataLoader[Any]:
        original = self._original
        if self._loader is None or layout != self._layout:
            changes: dict[str, Any] = {}
            if original.batch_sampler is not None:
                batches = BatchSampler(original.sampler, layout.read, original.drop_last)
                changes["batch_sampler"] = batches
            parts = layout.read // self._batch_size if changes else 0
            collate = _CollateParts(original.collate_fn, parts)
            if layout.seeds_workers:
                dataset = _PersistentStream(original, collate)
                changes.update(dataset=dataset, worker_init_fn=dataset.start_worker)
            if not isinstance(original.dataset, IterDataPipe):
                changes["persistent_workers"] = original.persistent_workers and layout.seeds_workers
            self._loader = copy_loader(original, collate_fn=collate, **changes)
            self._layout = layout
        return self._loader


def _head(first: list[list[Part]]) -> Sequence[Fingerprint]:
    return first[0][0][2][:_HEAD] if first else ()


def _describe(layout: StreamLayout) -> str:
    return (
        f"{counted(max(layout.streams, 1), 'stream')} with num_workers={layout.workers}, "
        f"read {counted(layout.read, 'sample')} at a time"
    )


def _isolated(loader: DataLoader[Any], randomness: PrivateRandomness) -> Iterator[list[Part]]:
    """The loader's batches, with a shuffle that the model's random draws cannot disturb."""
    with randomness.in_use():
        reads = iter(loader)
    while True:
        with randomness.in_use():
            parts = next(reads, None)
        if parts is None:
            return
        yield parts


class _ContentPickler(pickle.Pickler):
    """A pickler whose output for a tensor depends on its shape and values alone."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        # torch's own pickle holds the tensor's address.
        dense = value.detach().cpu().to_dense().contiguous()
        return tuple, ([dense.shape, dense.reshape(-1).view(torch.uint8).numpy().tobytes()],)


def _digest(parts: list[Part]) -> bytes:
    """Of the first of these batches."""
    content = io.BytesIO()
    pickler = _ContentPickler(content)
    pickler.fast = True  # Without the memo, equal values pickle alike however they are shared.
    pickler.dump([part[:2] for part in parts[:1]])
    return hashlib.blake2b(content.getvalue(), digest_size=16).digest()


def _differ(first: list[list[Part]]) -> bool:
    """Whether the ranks' first batches differ."""
    ranks = all_gather((bool(first), first and get_data_split()[1] > 1 and _digest(first[0])))
    if not any(has_batch for has_batch, _ in ranks):
        raise UsageError(
            "The iterable dataset gave no batch on any rank. Check its source, and that it holds "
            "a full batch if drop_last is set"
        )
    return any(rank != ranks[0] for rank in ranks)


def _check_alike(digests: list[Any], step: int) -> None:
    if len(set(digests)) > 1:
        raise UsageError(
            f"The iterable dataset began alike on all ranks, but differs at step {step}, so taking "
            "its batches in turn would repeat some samples and miss others. Seed its own "
            "generators alike on every rank, or use the global ones. TORCHCREW_CHECKS=0 turns "
            "this check off"
        )
