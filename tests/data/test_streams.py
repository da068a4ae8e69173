import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import torchcrew as tc
from tests.data.test_shard import Stream, per_rank, steps
from tests.support.models import error_of
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Files(IterableDataset):
    """Three files of unequal length, split between the workers."""

    epoch = offset = 0

    def __init__(self, shuffle=False):
        self.shuffle = shuffle

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = get_worker_info()
        files = range(worker.id, 3, worker.num_workers)
        samples = [100 * file + line for file in files for line in range(7 + file)]
        if self.shuffle:
            random.shuffle(samples)
            samples = np.random.permutation(samples)[torch.randperm(len(samples))].tolist()
        return (sample + 1000 * self.epoch + self.offset for sample in samples)


def load(dataset, batch_size, workers=2, **options):
    options["multiprocessing_context"] = "fork" if workers else None
    return tc.shard(DataLoader(dataset, batch_size, num_workers=workers, **options), seed=5)


def test_workers_give_each_step_the_samples_of_one_process():
    def passes():
        return [steps(load(Files(), per_rank(6), drop_last=drops)) for drops in (False, True)]

    alone = [DataLoader(Files(), 6, num_workers=2, drop_last=drops) for drops in (False, True)]
    assert on_ranks(3, passes) == [[[batch.tolist() for batch in each] for each in alone]] * 3


def _persistent():
    started = multiprocessing.get_context("fork").Value("i", 0)

    def start(worker):
        get_worker_info().dataset.offset += 10_000
        with started.get_lock():
            started.value += 1

    def build():
        return load(Files(shuffle=True), 2, persistent_workers=True, worker_init_fn=start)

    loader, resumed = build(), build()
    seen = steps(loader)
    for batch in loader:
        seen.append(loader.gather(batch).tolist())
        if len(seen) == 8:
            resumed.load_state_dict(loader.state_dict())
    workers = started.value
    return seen, steps(resumed), workers


def test_persistent_workers_learn_of_each_pass_and_resume_it():
    for seen, rest, workers in on_ranks(2, _persistent):
        first, second = (list(itertools.chain(*half)) for half in (seen[:6], seen[6:]))
        assert rest == seen[8:] and workers == 2 and min(first) == 10_000
        assert sorted(first) == sorted(n - 1000 for n in second) and first[0] != second[0] - 1000


def _head(dataset, workers):
    loader = load(dataset(), 2, workers)
    return steps(loader, 2), loader.state_dict()


def _own_part():
    return Stream(range(20 * tc.get_rank(), 20 * tc.get_rank() + 8))


def test_a_stream_resumes_at_another_size_or_says_why_it_cannot():
    ((head, state), (_, split)), _ = on_ranks(2, lambda: (_head(Files, 2), _head(_own_part, 0)))

    def rest(state, *options):
        loader = load(*options)
        loader.load_state_dict(state)
        return loader

    for batch_size in 2, 4:
        seen = itertools.chain(*head, *steps(rest(state, Files(), batch_size)))
        assert sorted(seen) == [100 * file + n for file in range(3) for n in range(7 + file)]
    assert "4 samples at a time" in error_of(list, rest(state, Files(), 3))
    assert "num_workers=2" in error_of(list, rest(state, Files(), 4, 1))
    assert "2 streams" in error_of(list, rest(split, _own_part(), 4, 0))
    loader = rest(split, _own_part(), 4, 0)
    loader.end_pass()
    assert steps(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]


class SelfSeeded(IterableDataset):
    def __init__(self):
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)
        self.torch = torch.Generator().manual_seed(0)

    def __iter__(self):
        order = self.numpy.permutation(torch.randperm(12, generator=self.torch)).tolist()
        return iter(self.python.sample(order, 12))


def _self_seeded(folder, stop=None):
    loader, seen = load(SelfSeeded(), per_rank(4), 0), []
    checkpointer = tc.Checkpointer(folder, loader=loader)
    step = checkpointer.restore()
    for _ in loader.epochs(3):
        for batch in loader:
            seen.append(loader.gather(batch).tolist())
            if (step := step + 1) == stop:
                checkpointer.save(step)
                return seen
    return seen


def test_a_stream_with_generators_of_its_own_resumes_in_a_later_pass(tmp_path):
    plain = DataLoader(SelfSeeded(), 4)
    parts = _self_seeded(tmp_path, 4) + on_ranks(2, _self_seeded, tmp_path, 6)[0]
    assert parts + _self_seeded(tmp_path) == [batch.tolist() for _ in range(3) for batch in plain]


def _stopped_and_resumed(dataset, workers, **options):
    """The rest of the second pass after its first step: as it was, and after a resume."""
    loader, resumed = (load(dataset(), per_rank(8), workers, **options) for _ in range(2))
    first, second = [batch[0].tolist() for batch in loader], []
    for batch in loader:
        second.append(batch[0].tolist())
        if len(second) == 1:
            resumed.load_state_dict(loader.state_dict())
    assert first != second
    return second[1:], [batch[0].tolist() for batch in resumed]


class Shuffled(IterableDataset):
    """Samples of a number and a constant, in an order from a generator of its own."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return ((number, 1) for number in self.generator.permutation(24))


class CountsPasses(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return ((number, 1) for number in np.random.default_rng(self.passes).permutation(24))


class Noisy(IterableDataset):
    def __iter__(self):
        return ((number, np.random.default_rng().random()) for number in np.random.permutation(24))


def test_a_stream_resumes_in_the_same_order_or_not_at_all():
    for dataset, workers in (Shuffled, 1), (Noisy, 0):
        whole, resumed = _stopped_and_resumed(dataset, workers, persistent_workers=workers > 0)
        assert whole == resumed
    for workers in 0, 1:
        error = error_of(
            lambda n: _stopped_and_resumed(CountsPasses, n, persistent_workers=n > 0), workers
        )
        assert "now begins with other samples" in error


def _streams_with_an_equal_field():
    numbered = Stream([(number, 100 * tc.get_rank() + number) for number in range(16)])
    own = [sample for _, batch in load(numbered, 8, 0) for sample in batch.tolist()]
    return error_of(list, load(Noisy(), 8, 0)), own


def test_one_stream_with_unseeded_noise_is_not_taken_for_one_that_splits_itself():
    for rank, (error, own) in enumerate(on_ranks(2, _streams_with_an_equal_field)):
        assert "unseeded noise" in error and own == [100 * rank + n for n in range(16)]


class Lazy:
    def __iter__(self):
        return (random.randrange(12) + np.random.randint(12) for _ in range(16))


def _after_version_1():
    loaders = [
        load(Files(shuffle=True), 2, persistent_workers=True),
        load(Stream(range(16), shuffle=True), 2, 0),
        load(range(16), 2, 0, shuffle=True),
        load(range(24), 2, 0, sampler=Lazy()),
    ]
    for loader in loaders:
        loader.load_state_dict({"version": 1, "seed": 7, "epoch": 1, "position": 8})
    return [steps(loader) for loader in loaders]


def test_a_state_of_version_1_goes_on_in_the_order_of_release_0_1_0():
    assert on_ranks(2, _after_version_1)[0] == [
        [
            [1006, 1201, 1104, 1101],
            [1001, 1004, 1106, 1102],
            [1205, 1204, 1207, 1002],
            [1000, 1206, 1003, 1200],
        ],
        [[1, 15, 12, 11], [5, 2, 10, 0]],
        [[9, 4, 14, 11], [0, 5, 8, 6]],
        [[6, 15, 2, 13], [13, 14, 14, 2]],
    ]
