import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import torchcrew as tc
from tests.support.models import assert_same, error_of
from tests.support.ranks import on_ranks
from torchcrew.data.loader import move

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def steps(loader, limit=None):
    """The samples that each step covers on all ranks."""
    return [loader.gather(batch).tolist() for batch in itertools.islice(loader, limit)]


def per_rank(global_batch):
    return global_batch // tc.get_world_size()


def _every_size():
    results = {}
    for size, shuffle in itertools.product([1, 2, 3, 5, 12, 13, 14, 23, 25], [False, True]):
        loader = tc.shard(DataLoader(range(size), per_rank(12), shuffle=shuffle), seed=1)
        results[size, shuffle] = steps(loader), steps(loader)
        assert len(loader) == len(results[size, shuffle][0])
    loader = tc.shard(DataLoader(range(35), per_rank(12), shuffle=True, drop_last=True), seed=1)
    assert len(loader) == 2
    return results, steps(loader)


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_each_step_covers_what_one_rank_would_and_each_sample_counts_once(world_size):
    alone, dropped = _every_size()
    for (size, shuffle), passes in alone.items():
        first, second = (list(itertools.chain(*a_pass)) for a_pass in passes)
        assert sorted(first) == sorted(second) == list(range(size))
        assert size < 12 or (first != second) == shuffle
    assert [len(step) for step in dropped] == [12, 12]
    assert on_ranks(world_size, _every_size) == [(alone, dropped)] * world_size


def _own_batches(size):
    return [batch.tolist() for batch in tc.shard(DataLoader(range(size), 2))]


def test_the_last_step_is_spread_evenly_and_an_empty_share_gets_a_repeat():
    assert on_ranks(3, _own_batches, 8) == [[[0, 1], [6]], [[2, 3], [7]], [[4, 5], [6]]]
    assert on_ranks(3, _own_batches, 4) == [[[0, 1]], [[2]], [[3]]]


class Shuffler:
    """Draws from every kind of generator, some of them unseeded."""

    def __init__(self):
        self.python, self.numpy = random.Random(), np.random.default_rng()
        self.epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = np.random.permutation(self.numpy.permutation(20 + self.epoch)).tolist()
        random.shuffle(order)
        self.python.shuffle(order)
        return (order[index] for index in torch.randperm(len(order)))


class Endless:
    def __iter__(self):
        while True:
            yield random.randrange(30)


def _custom_samplers():
    tc.seed_everything(0, per_rank=True)
    samplers = [Shuffler(), Endless(), data.WeightedRandomSampler([1, 2, 0, 4], 9), [4, 2, 9]]
    samplers.append(data.RandomSampler(range(30), num_samples=7))
    loaders = [DataLoader(range(30), per_rank(6), sampler=sampler) for sampler in samplers]
    batches = data.BatchSampler(data.RandomSampler(range(30)), per_rank(6), drop_last=False)
    loaders = [
        tc.shard(loader) for loader in [*loaders, DataLoader(range(30), batch_sampler=batches)]
    ]
    before = torch.get_rng_state(), random.getstate()
    results = [(steps(loader, 5), steps(loader, 5)) for loader in loaders]
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    return results


def test_custom_samplers_give_one_order_at_any_world_size_and_leave_the_scripts_randomness():
    alone = _custom_samplers()
    assert [sorted(itertools.chain(*one)) for one in alone[0]] == [[*range(20)], [*range(21)]]
    assert alone[3][0] == [[4, 2, 9]]
    assert [len(step) for step in alone[4][0]] == [6, 1]
    assert on_ranks(3, _custom_samplers) == [alone] * 3


def _whole_batches():
    loader = tc.shard(DataLoader(range(9), batch_sampler=[[0, 1, 2], [3], [4, 5], [8, 7], [6]]))
    unbatched = tc.shard(DataLoader([torch.ones(n) * n for n in (1, 2, 3)], batch_size=None))
    return [batch.tolist() for batch in loader], steps(loader), steps(unbatched)


def test_the_batches_of_a_batch_sampler_stay_whole():
    joined = [[0, 1, 2, 3], [4, 5, 8, 7], [6]], [[1, 2, 2], [3, 3, 3]]
    first, second = on_ranks(2, _whole_batches)
    assert first == ([[0, 1, 2], [4, 5], [6]], *joined)
    assert second == ([[3], [8, 7], [6]], *joined)


class Noise(data.Dataset):
    mark = None

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, self.mark, torch.rand(1).item(), random.random(), np.random.rand()


def _mark(worker):
    data.get_worker_info().dataset.mark = worker


def noisy(**options):
    return tc.shard(DataLoader(Noise(), 2, True, collate_fn=list, worker_init_fn=_mark, **options))


def _noise(options):
    tc.seed_everything(0)
    loader = noisy(**options)
    assert loader.num_workers == 2 and len(loader.dataset) == 12
    first = [next(batches := iter(loader))]
    state = loader.state_dict()
    rest = [*batches, *loader]
    resumed = noisy(**options)
    resumed.load_state_dict(state)
    return first + rest, rest, [*resumed, *resumed]


@pytest.mark.parametrize(
    ("persistent", "start"),
    [(False, "fork"), (True, "fork"), pytest.param(True, "spawn", marks=pytest.mark.integration)],
)
def test_worker_noise_differs_by_rank_and_pass_and_repeats_after_a_resume(persistent, start):
    options = {"num_workers": 2, "persistent_workers": persistent, "multiprocessing_context": start}
    ranks = on_ranks(2, _noise, options)
    samples = [sample for batches, _, _ in ranks for batch in batches for sample in batch]
    assert {sample[1] for sample in samples} == {0, 1}
    assert len({value for sample in samples for value in sample[2:]}) == 2 * 12 * 3
    for _, rest, resumed in ranks:
        assert [[s[2:] for s in batch] for batch in rest] == [[s[2:] for s in b] for b in resumed]


class Counting(list):
    loaded = 0

    def __getitem__(self, index):
        self.loaded += 1
        return index


def _resume(state, limit=None):
    loader = tc.shard(DataLoader(Counting(range(26)), per_rank(6), shuffle=True))
    loader.load_state_dict(state)
    return steps(loader, limit), loader.state_dict(), loader.dataset.loaded


def test_a_pass_resumes_at_another_world_size_without_loading_what_it_skips():
    start = tc.shard(DataLoader(range(26))).state_dict()
    whole, end, _ = _resume(start)
    head, middle, _ = on_ranks(2, _resume, start, 3)[1]
    ranks = on_ranks(3, _resume, middle)
    assert head + ranks[0][0] == whole
    assert [loaded for _, _, loaded in ranks] == [3, 3, 3]
    assert ranks[0][1] == end
    in_last_step = _resume(start, 5)[1]
    assert _resume(in_last_step)[0] == _resume(end)[0] != whole, "both lead to the next pass"


class Stream(data.IterableDataset):
    def __init__(self, values, shuffle=False):
        self.values, self.shuffle = list(values), shuffle

    def __iter__(self):
        if self.shuffle:
            return iter(random.sample(self.values, len(self.values)))
        return iter(self.values)


def _streams(workers):
    tc.seed_everything(0, per_rank=True)
    rank = tc.get_rank()
    own = Stream(range(10 * rank, 10 * rank + [5, 0, 2][rank]))

    def load(dataset, **options):
        options["multiprocessing_context"] = "fork" if workers else None
        return tc.shard(DataLoader(dataset, 2, num_workers=workers, **options))

    shuffled, resumed = load(Stream(range(15), shuffle=True)), load(Stream(range(15), shuffle=True))
    head = steps(shuffled, 1)
    resumed.load_state_dict(shuffled.state_dict())
    return (
        steps(load(Stream(range(9)))),
        steps(load(own)),
        len(list(load(Stream(range(10 * rank, 11 * rank + 5)), drop_last=True))),
        sorted(itertools.chain(*head, *steps(resumed))),
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_share_one_stream_or_keep_their_own_and_stop_together(workers):
    shared, own = [[0, 1, 2, 3, 4, 5], [6, 7, 8]], [[0, 1, 20, 21], [2, 3], [4]]
    assert on_ranks(3, _streams, workers) == [(shared, own, 2, [*range(15)])] * 3


def _through_a_model(strategy):
    model = tc.wrap_model(torch.nn.Linear(1, 1, bias=False), strategy=strategy)
    torch.nn.init.ones_(tc.unwrap(model).weight)
    means = []
    for values in [1.0, 0, 0, 0, 0], [7.0]:
        loader = tc.shard(DataLoader(torch.tensor(values)[:, None]))
        with torch.no_grad():
            means.append(torch.cat([loader.gather(model(x)) for x in loader]).mean().item())
    uneven = Stream(torch.full((3 + tc.get_rank(), 1), 1.0 + tc.get_rank()))
    gradients = []
    for x in tc.shard(DataLoader(uneven)):
        model.zero_grad()
        model(x).mean().backward()
        gradients.append(tc.clip_grad_norm(model, 10).item())
    return means, gradients


def test_padding_counts_in_no_score_or_gradient_and_no_rank_hangs():
    for results in on_ranks(3, lambda: [_through_a_model("ddp"), _through_a_model("fsdp")]):
        assert_same(results, [([0.2, 7.0], [2.0, 2.0, 2.0, 2.5, 3.0])] * 2, 1e-6)


def test_a_stream_saved_after_its_last_step_resumes_with_the_next_pass():
    loader, resumed = (tc.shard(DataLoader(Stream(range(4)), 2)) for _ in range(2))
    assert steps(loader, 2) == [[0, 1], [2, 3]]
    resumed.load_state_dict(loader.state_dict())
    assert steps(resumed) == [[0, 1], [2, 3]]


def _gather_structures():
    loader = tc.shard(DataLoader([(number, f"s{number}") for number in range(4)], 2))
    for batch in loader:
        numbers, names = batch
        ragged = [torch.arange(number) for number in numbers]
        joined = loader.gather({"pair": (numbers.numpy(), names), "ragged": ragged})
        whole = loader.gather(batch)
        errors = [error_of(loader.gather, bad) for bad in (numbers.sum(), torch.ones(3), 0.5)]
        errors.append(error_of(loader.gather, torch.ones(2, 1 + tc.get_rank())))
    return joined, whole, [*errors, error_of(loader.gather, numbers)]


def test_gather_joins_nested_values_and_names_what_is_not_per_sample():
    for joined, whole, errors in on_ranks(2, _gather_structures):
        assert joined["pair"][0].tolist() == whole[0].tolist() == [0, 1, 2, 3]
        assert joined["pair"][1] == whole[1] == ["s0", "s1", "s2", "s3"]
        assert [len(item) for item in joined["ragged"]] == [0, 1, 2, 3]
        words = ["single Tensor", "3 long for a batch of 2", "float", "shapes", "inside the loop"]
        assert all(word in error for word, error in zip(words, errors, strict=True))


def _gather_collated(batch_size):
    def columns(samples):
        return tuple(zip(*samples, strict=True))

    def load(samples, **options):
        return tc.shard(DataLoader(samples, batch_size, **options))

    found = [(torch.ones(4, 4) * n, {"labels": torch.full((batch_size,), n)}) for n in range(7)]
    loader = load(found, collate_fn=columns)
    targets = [target for _, targets in loader for target in loader.gather(targets)]
    images = [image for batch in loader for image in loader.gather(batch)[0]]
    views = load([((n, -n), n) for n in range(7)])
    second_views = [views.gather(pair)[1] for pair, _ in views]
    listed = load(found, collate_fn=list)
    samples = [sample for batch in listed for sample in listed.gather(batch)]
    numbers = [
        [int(target["labels"][-1]) for target in targets],
        [int(image[0, 0]) for image in images],
        (-torch.cat(second_views)).tolist(),
        [int(image[0, 0]) for image, _ in samples],
    ]
    _, targets = next(iter(loader))
    return numbers, error_of(loader.gather, tuple(dict(target) for target in targets))


def test_gather_tells_samples_from_columns_when_a_batch_has_as_many_of_each():
    for results in on_ranks(2, lambda: [_gather_collated(size) for size in (1, 2, 3)]):
        for numbers, error in results:
            assert numbers == [[*range(7)]] * 4
            assert "samples or columns" in error


class Hardest:
    """Yields the samples whose losses are the highest just now."""

    def __init__(self, batched):
        self.losses, self.batched = torch.arange(1.0, 25.0), batched

    def __iter__(self):
        for _ in range(4):
            hardest = self.losses.topk(6).indices.tolist()
            yield from np.split(np.array(hardest), tc.get_world_size()) if self.batched else hardest


def _mine(batched, gathered=True):
    sampler, seen = Hardest(batched), []
    options = {"batch_size": per_rank(6), "sampler": sampler}
    loader = tc.shard(DataLoader(range(24), **({"batch_sampler": sampler} if batched else options)))
    for batch in loader:
        seen += loader.gather(batch).tolist()
        sampler.losses[seen[-6:] if gathered else batch] /= 100
    return seen


def test_a_sampler_that_reacts_to_training_sees_each_step_before_the_next_is_drawn():
    assert _mine(False) == [*range(23, -1, -1)]
    for *orders, error in on_ranks(
        2, lambda: (_mine(False), _mine(True), error_of(_mine, False, gathered=False))
    ):
        assert orders == [[*range(23, -1, -1)]] * 2
        assert "reacts to training" in error


def test_nested_batches_move_to_the_device_and_keep_their_types():
    @dataclasses.dataclass(frozen=True)
    class Sample:
        image: torch.Tensor
        name: str

    pair = collections.namedtuple("Pair", "left right")
    x = torch.ones(2)
    packed = torch.nn.utils.rnn.pack_sequence([x])
    batch = collections.UserDict(a=[pair(x, 3)], b=(Sample(x, "s"),), c=packed)
    moved = move(batch, torch.device("meta"))
    assert moved["a"][0].left.is_meta and moved["a"][0].right == 3
    assert moved["b"][0].image.is_meta and moved["b"][0].name == "s"
    assert moved["c"].data.is_meta and moved["c"].batch_sizes.is_cpu
    assert type(moved) is collections.UserDict and batch["a"][0].left.is_cpu


def test_loaders_built_anew_shuffle_differently_unless_seeded():
    def order(**options):
        return steps(tc.shard(DataLoader(range(20), 20, shuffle=True, **options)))

    assert order() != order()
    assert order(generator=torch.Generator().manual_seed(1)) == order(
        generator=torch.Generator().manual_seed(1)
    )


def _bad_loaders():
    rank = tc.get_rank()
    peeked = tc.shard(DataLoader(range(9), shuffle=True))
    if rank == 0:
        next(iter(peeked))
    by_rank = data.SubsetRandomSampler(range(rank, 8, 2))
    return {
        "empty": error_of(tc.shard, DataLoader([])),
        "empty on rank 1": error_of(tc.shard, DataLoader(range(1 - rank))),
        "[4, 5]": error_of(tc.shard, DataLoader(range(4 + rank))),
        "already sharded.": error_of(tc.shard, peeked),
        "DistributedSampler": error_of(
            tc.shard, DataLoader(range(4), sampler=data.DistributedSampler(range(4)))
        ),
        "not a list": error_of(tc.shard, [1, 2]),
        "1.5": error_of(tc.shard, DataLoader(range(4)), seed=1.5),
        "drop_last=True": error_of(list, tc.shard(DataLoader(range(3), 2, drop_last=True))),
        "no batch": error_of(list, tc.shard(DataLoader(Stream([])))),
        "different passes": error_of(list, peeked),
        "different order": error_of(list, tc.shard(DataLoader(range(8), sampler=by_rank))),
        "not the state": error_of(peeked.load_state_dict, {"version": 3}),
    }


def test_bad_loaders_are_named_on_every_rank():
    for messages in on_ranks(2, _bad_loaders):
        for word, message in messages.items():
            assert word in message


class RenamedLoader(DataLoader):
    """A loader that keeps its persistent workers under another name, as a later torch may."""

    _iterator = property(
        lambda self: self._running, lambda self, value: setattr(self, "_running", value)
    )


@pytest.mark.parametrize("kind", [DataLoader, RenamedLoader])
def test_the_originals_persistent_workers_are_left_to_it(kind):
    original = kind(range(8), 2, num_workers=1, persistent_workers=True)
    batches = iter(original)
    next(batches)
    assert steps(tc.shard(original)) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert [batch.tolist() for batch in batches] == [[2, 3], [4, 5], [6, 7]]
