"""Ranks whose data differs are stopped, and those whose noise differs are left alone."""

import contextlib
import io
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

import torchcrew as tc
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Samples:
    def __init__(self, sample, size=40):
        self.sample, self.size = sample, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.sample(index)


class Generated(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return iter(self.generate())


def outcome(dataset, **options):
    """The error or the warning of a pass over the dataset, or nothing."""
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            list(tc.shard(DataLoader(dataset, 4, **options)))
        except tc.TorchcrewError as error:
            return str(error)
    return said.getvalue()


def _faults():
    rank = tc.get_rank()
    order = np.random.default_rng(rank).permutation(40).tolist()
    in_class = [n // 20 * 20 + (n + rank) % 20 for n in range(40)]
    unseeded = np.random.default_rng()
    split = random_split(range(50), [40, 10], torch.Generator().manual_seed(rank))[0]
    tc.seed_everything(0)
    forked = {"num_workers": 1, "multiprocessing_context": "fork"}
    datasets = [
        outcome([f"{n}.png" for n in order]),
        outcome(Samples(lambda n: torch.rand(3) + order[n]), **forked),
        outcome(Samples(lambda n: {"image": unseeded.random(3), "label": order[n]})),
        outcome(Samples(lambda n: (torch.ones(3) * in_class[n], n // 20))),
        outcome(Samples(lambda n: (torch.ones(3) * n, (n + rank) % 4))),
        outcome(split),
        outcome(range(40 * rank, 40 * rank + 40)),
        outcome(Samples(lambda n: (n, n + 1000 * rank))),
    ]
    tc.seed_everything(0, per_rank=True)
    datasets.append(outcome(TensorDataset(torch.randn(40, 2), torch.randint(2, (40,)))))
    tc.seed_everything(0)
    streams = [
        outcome(Generated(lambda: order)),
        outcome(Generated(lambda: [(n + rank) % 5 for n in range(5)]), **forked),
        outcome(Generated(lambda: (n ^ rank for n in range(10**9)))),
    ]
    late = outcome(Generated(lambda: [*range(100, 108), *order]))
    with mock.patch.dict(os.environ, TORCHCREW_CHECKS="0"):
        unchecked = outcome(order) + outcome(Generated(lambda: order))
    return datasets, streams, late, unchecked


def test_data_that_differs_between_ranks_is_refused_on_every_rank():
    for datasets, streams, late, unchecked in on_ranks(2, _faults):
        assert ["in the same order" in error for error in datasets] == [True] * 9
        assert ["the same samples" in error for error in streams] == [True] * 3
        assert "differs at step 2" in late
        assert unchecked == ""


def _harmless():
    rank = tc.get_rank()
    tc.seed_everything(0, per_rank=True)
    unseeded, by_rank = np.random.default_rng(), random.Random(rank)
    return [
        outcome(Samples(lambda n: (torch.rand(3), np.random.rand(), random.random(), n))),
        outcome(Samples(lambda n: (unseeded.random(3), n))),
        outcome(Samples(lambda n: n * by_rank.choice([-1, 1]))),
        outcome(Samples(lambda n: [(n, n)] * by_rank.randint(1, 3)), collate_fn=list),
        outcome({"a": 1, "b": 2}, sampler=["a", "b"]),
        outcome(Generated(lambda: unseeded.permutation(range(rank, 400, 2)))),
        outcome(Generated(lambda: (by_rank.randrange(60) for _ in range(400)))),
        outcome(Generated(lambda: (torch.rand(2) + n for n in range(100)))),
    ]


def test_augmentation_and_streams_that_split_themselves_cause_no_word():
    assert on_ranks(2, _harmless) == [[""] * 8] * 2
