"""A composition's data and its DataLoader, in plain torch."""

import collections
import itertools
import random

import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, default_collate

from tests.differential.networks import CLASSES, FEATURES

IGNORED = -100
_LENGTH = 4


def samples_of(c, count, salt=0):
    generator = torch.Generator().manual_seed(2 * c.seed + salt)

    def integers(high, *shape):
        return torch.randint(high, (count, *shape), generator=generator)

    features = torch.randn(count, _LENGTH, FEATURES, generator=generator)
    # Some samples have no target at all.
    is_ignored = torch.arange(_LENGTH) >= integers(_LENGTH + 1, 1)
    columns = {
        "id": torch.arange(count),
        "x": features if c.inputs == "features" else integers(CLASSES, _LENGTH),
        "route": integers(6),
        "label": integers(CLASSES),
        "targets": integers(CLASSES, _LENGTH).masked_fill(is_ignored, IGNORED),
    }
    return [{name: column[row] for name, column in columns.items()} for row in range(count)]


def _pad_to_longest(samples):
    batch = default_collate(samples)
    length = max((batch["targets"] != IGNORED).sum(1).max(), 1)
    return {**batch, "x": batch["x"][:, :length], "targets": batch["targets"][:, :length]}


class _Order:
    """A sampler that shuffles by the number of the pass."""

    def __init__(self, count):
        self.count, self.epoch = count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.count), self.count))


class _Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def _uneven_batches(count, size):
    indices, sizes = iter(range(count)), itertools.cycle([size, size + 1, 1])
    return list(iter(lambda: list(itertools.islice(indices, next(sizes))), []))


def loader_of(c, rank=0, ranks=1):
    """With one rank, it gives the global batches."""
    samples = samples_of(c, c.samples)
    collate = _pad_to_longest if c.ragged else default_collate
    options = {"batch_size": c.global_batch // ranks, "drop_last": c.drop_last}
    match c.order:
        case "shuffle":
            options["shuffle"] = True
        case "weighted":
            options["sampler"] = WeightedRandomSampler(range(1, c.samples + 1), c.samples)
        case "sampler":
            options["sampler"] = _Order(c.samples)
        case "batch_sampler":
            batches, joined = _uneven_batches(c.samples, c.batch), c.legs[0].ranks // ranks
            steps = (batches[start : start + joined] for start in range(0, len(batches), joined))
            options = {"batch_sampler": [list(itertools.chain(*step)) for step in steps]}
        case "stream":
            samples = _Stream(samples)
        case "split_stream":
            samples = _Stream(samples[rank::ranks])
    return DataLoader(samples, collate_fn=collate, **options)


def drawn_ahead(c, batches):
    """The batches, as a prefetcher hands them on. Moving one to a device makes a copy."""
    lead = {"none": 0, "one": 1, "three": 3, "copies": 1}[c.ahead]
    return _prefetched(batches, lead, c.ahead == "copies") if lead else batches


def _prefetched(batches, lead, copies):
    held = collections.deque()
    for batch in batches:
        held.append({name: each.clone() for name, each in batch.items()} if copies else batch)
        if len(held) > lead:
            yield held.popleft()
    while held:
        yield held.popleft()
