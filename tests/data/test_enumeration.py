"""A loop that relies on the index of `enumerate` gets the unbroken run's after a resume."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import torchcrew as tc
from tests.support.models import assert_same
from tests.support.ranks import on_ranks

BATCHES, DONE = 7, 3


def resumed(batch_size=2, done=DONE):
    loader = tc.shard(DataLoader(range(2 * BATCHES), 2), seed=0)
    for _ in itertools.islice(loader, done):
        state = loader.state_dict()
    loader = tc.shard(DataLoader(range(2 * BATCHES), batch_size), seed=0)
    loader.load_state_dict(state)
    return loader


def passed_on(batches):
    yield from batches


def to_the_last(loader):
    for i, _ in enumerate(loader, 1):
        yield i if i == len(loader) else None


def with_a_bar(loader):
    last = len(loader) - 1
    for i, _ in enumerate(tqdm(loader, disable=True)):
        yield i + 1 if i == last else None


def in_a_bar(loader):
    bar = tqdm(enumerate(loader), total=len(loader), disable=True)
    for i, _ in bar:
        number = i + 1
        yield number if number >= len(loader) else None


def as_a_fraction(loader, epoch=0):
    for i, _ in enumerate(passed_on(loader)):
        yield round((i / len(loader) + epoch) * BATCHES) + 1


def zipped(loader, epoch=0):
    for i, _ in enumerate(zip(loader, itertools.count())):
        yield epoch * len(loader) + i + 1


def from_the_epochs_start(loader, epoch=2):
    for step, _ in enumerate(loader, start=epoch * len(loader)):
        yield step - 13


def in_periods(loader):
    for i, _ in enumerate(loader):
        yield (i + 1) % 100


def with_its_own_start(loader, done=DONE):
    for i, _ in enumerate(loader, done + 1):
        yield i if i == len(loader) else None


def with_its_own_offset(loader, done=DONE):
    for i, _ in enumerate(loader, 1):
        yield i + done if i + done == len(loader) and i % 2 == 0 else None


def with_an_added_offset(loader, done=DONE):
    for i, _ in enumerate(loader, 1):
        i += done
        yield i if i == len(loader) else None


def with_an_offset_at_the_end(loader, epoch=0, done=DONE):
    for i, _ in enumerate(loader):
        yield epoch * len(loader) + i + done + 1


def with_an_offset_in_updates(loader, first=5):
    for i, _ in enumerate(loader, 1):
        update = i // 2
        yield first + update if i % 2 == 0 else None


def from_a_base(loader, epoch=2):
    base = epoch * len(loader)
    for i, _ in enumerate(loader):
        yield base + i - 13


def beside_another(loader):
    other = resumed()
    for i, _ in enumerate(zip(loader, other, strict=True)):
        yield (i + 1) % 100


def beside_a_shorter(loader):
    other = resumed(4)
    for i, _ in enumerate(zip(itertools.cycle(other), loader), 1):
        yield i if i == len(loader) else None


def with_the_length_to_a_function(loader):
    for i, _ in enumerate(loader, 1):
        place = min(i, len(loader))
        yield place


def with_updates_and_a_mean(loader, step=int, total=0):
    for i, _ in enumerate(loader, 1):
        if i % 7 == 0:
            total = step(i)
        yield total if total / i else None


@pytest.mark.parametrize(
    "loop",
    [
        *(to_the_last, with_a_bar, in_a_bar, as_a_fraction, zipped, from_the_epochs_start),
        *(in_periods, with_its_own_start, with_its_own_offset, with_an_added_offset),
        *(with_an_offset_at_the_end, with_an_offset_in_updates, from_a_base),
        *(beside_another, beside_a_shorter, with_updates_and_a_mean, with_the_length_to_a_function),
    ],
)
def test_a_resumed_pass_ends_with_the_number_of_its_last_batch(loop):
    numbers = list(loop(resumed()))
    assert (len(numbers), numbers[-1]) == (BATCHES - DONE, BATCHES)


@pytest.mark.parametrize("batch_size", [1, 4, 5])
def test_the_last_batch_is_found_at_another_batch_size_and_in_the_next_pass(batch_size):
    loader = resumed(batch_size)
    for _ in range(2):
        *others, last = to_the_last(loader)
        assert last == len(loader) and not any(others)


def running_mean(loader):
    for i, _ in enumerate(loader):
        yield round(sum([1] * (i + 1)) / (i + 1)) * (i % 100)


def up_to_the_steps_left(loader, left=4):
    for i, _ in enumerate(loader):
        yield i % 100 if i < left else None


def of_groups(loader):
    for i, _ in enumerate([each] for each in loader):
        yield i % 100


def logging_in_periods(loader):
    for i, _ in enumerate(loader):
        if i % 100 == 99:
            print(i)
        yield i


def after_a_whole_update(loader, step=int):
    for i, _ in enumerate(loader):
        if (i + 1) % DONE == 0:
            step()
        yield i


@pytest.mark.parametrize(
    "loop",
    [running_mean, up_to_the_steps_left, of_groups, logging_in_periods, after_a_whole_update],
)
def test_an_index_that_may_count_something_else_starts_again(loop):
    assert list(loop(resumed())) == [0, 1, 2, 3]


def test_a_variable_that_fits_the_length_by_chance_is_none():
    first = BATCHES
    for step, _ in enumerate(resumed(done=BATCHES - 1), first):
        assert step == BATCHES
    loader, done, ends = resumed(done=1), 1, []
    left = len(loader) - done
    for i, _ in enumerate(loader, 1):
        ends.append(i == left)
    assert ends == [False] * 5 + [True]


def test_an_index_that_cannot_go_on_is_refused():
    loader = resumed()
    with pytest.raises(tc.TorchcrewError, match="resumes after 3 batches"):
        for i, _ in enumerate(map(torch.neg, loader)):
            assert i < len(loader)


def _accumulated(directory, stop_at=None):
    tc.seed_everything(0)
    model = tc.wrap_model(torch.nn.Linear(3, 1).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = tc.shard(DataLoader(torch.randn(44, 3).double(), 4 // tc.get_world_size()))
    checkpointer = tc.Checkpointer(directory, model=model, optimizer=optimizer, loader=loader)
    step = checkpointer.restore()
    for _ in loader.epochs(2):
        for i, x in enumerate(loader, 1):
            model(x).square().mean().backward()
            if i % 4 == 0 or i == len(loader):
                optimizer.step()
                optimizer.zero_grad()
            step += 1
            if step == stop_at:
                return checkpointer.save(step)
    return tc.full_state_dict(model)


def _in_legs(directory):
    for stop_at in 4, 6, 17:
        _accumulated(directory, stop_at)
    return _accumulated(directory)


def test_a_resumed_accumulation_makes_the_unbroken_runs_updates(tmp_path):
    assert_same(on_ranks(2, _in_legs, tmp_path / "legs")[0], _accumulated(tmp_path / "whole"))


def test_a_length_that_only_serves_a_log_leaves_a_running_mean_right(capsys):
    loader, total = resumed(), 0
    for i, _ in enumerate(loader):
        total += 5
        if i % 2 or i == len(loader) - 1:
            print(total / (i + 1))
    assert capsys.readouterr().out.split() == ["5.0", "5.0"]


def test_a_loop_that_takes_its_own_offset_from_the_length_finds_the_last_batch():
    loader, seen = resumed(), []
    for i, _ in enumerate(loader):
        seen.append((i / len(loader) < 1, i == len(loader) - DONE - 1))
    assert seen == [(True, False)] * 3 + [(True, True)]


def test_a_pass_that_is_cut_to_a_number_of_steps_takes_the_rest_of_them():
    optimizer, steps = torch.optim.SGD([torch.zeros(1, requires_grad=True)]), DONE
    for i, _ in enumerate(resumed()):
        if i >= 5:
            break
        optimizer.step()
        steps += 1
    assert steps == 5
