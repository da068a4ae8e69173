"""A run that is saved at any step goes on with the batches and the noise of an unbroken one."""

import collections
import copy
import itertools
import queue
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchcrew as tc
from tests.support.models import error_of
from tests.support.ranks import on_ranks
from torchcrew.runtime.seeds import get_random_state, set_random_state


def plain(loader):
    return ([batch] for batch in loader)


def prefetched(loader):
    batches = iter(loader)
    following = next(batches, None)
    while following is not None:
        batch, following = following, next(batches, None)
        yield [batch]


class Prefetcher:
    """Holds copies of three batches."""

    def __init__(self, loader):
        self.batches, self.held = iter(loader), collections.deque()
        for _ in range(3):
            self.load()

    def load(self):
        for numbers, x in itertools.islice(self.batches, 1):
            self.held.append((numbers * 1, x * 1))

    def __iter__(self):
        while self.held:
            self.load()
            yield [self.held.popleft()]


def queued(loader):
    """Holds copies of two batches, and lets go of the loader's iterator before the last steps."""
    held = collections.deque()
    for batch in loader:
        held.append([tensor.clone() for tensor in batch])
        if len(held) > 2:
            yield [held.popleft()]
    while held:
        yield [held.popleft()]


def collected(loader):
    group = []
    for batch in loader:
        group.append(batch)
        if len(group) == 4:
            yield group
            group = []
    yield group


def grouped(loader):
    batches = iter(loader)
    while group := list(itertools.islice(batches, 2)):
        yield group


def filtered(loader):
    """Leaves out the first batch and the fourth, which it tells by their samples."""
    return ([batch] for batch in loader if batch[0][0] // 4 not in (0, 3))


def threaded(loader, change=lambda batch: batch):
    batches = queue.Queue(2)

    def fill():
        for batch in itertools.chain(map(change, loader), [None]):
            batches.put(batch)

    threading.Thread(target=fill, daemon=True).start()
    return ([batch] for batch in iter(batches.get, None))


def copied_by_a_thread(loader):
    return threaded(loader, copy.deepcopy)


class Early:
    """Holds two batches, and lets go of the loader's iterator as soon as that has ended."""

    def __init__(self, loader):
        self.batches, self.held = iter(loader), []
        self.load()
        self.load()

    def load(self):
        try:
            self.held.append(next(self.batches))
        except StopIteration:
            self.batches = iter(())

    def __iter__(self):
        return self

    def __next__(self):
        self.load()
        if not self.held:
            raise StopIteration
        return [self.held.pop(0)]


class Augmented(TensorDataset):
    def __getitem__(self, index):
        number, x = super().__getitem__(index)
        return number, x + torch.rand(()) + np.random.normal() + random.random()


class Run:
    """Two epochs of six batches, with a state taken in each step and after each epoch."""

    def __init__(self, draw, *, every=1, keeps=False, noisy=True, augmented=False, at_top=False):
        tc.seed_everything(0)
        data = (Augmented if augmented else TensorDataset)(torch.arange(24), torch.randn(24, 3))
        self.loader = tc.shard(DataLoader(data, 4 // tc.get_world_size(), draw is not filtered))
        self.model = tc.wrap_model(nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5 * noisy)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.draw, self.every, self.keeps, self.noisy, self.at_top = (
            draw,
            every,
            keeps,
            noisy,
            at_top,
        )
        self.events, self.states, self.kept = [], [], []

    def save(self):
        self.states.append((self.loader.state_dict(), get_random_state(), copy.copy(self.events)))

    def train(self, state=None):
        if state:
            self.loader.load_state_dict(state[0])
            set_random_state(state[1])
            self.events = copy.copy(state[2])
        for epoch in self.loader.epochs(2):
            for group in self.draw(self.loader):
                if self.at_top and self.events:
                    self.save()
                for numbers, x in group:
                    noise = torch.rand(1) + np.random.normal() if self.noisy else torch.zeros(1)
                    output = self.model(x + noise)
                    output.sum().backward()
                    self.events.append((x.tolist(), noise.item(), (output == 0).tolist()))
                    self.kept += [numbers] * self.keeps
                # No step, as when a GradScaler finds an overflow, or the loop accumulates.
                if len(self.events) % self.every == 0:
                    self.optimizer.step()
                self.save()
            self.events.append(("closed", epoch))
            self.save()
        return self.events


def _stops_that_go_wrong(draw, **options):
    whole = Run(draw, **options)
    events = whole.train()
    assert len(events) == (10 if draw is filtered else 14)
    states = whole.states[:9]
    return [len(state[2]) for state in states if Run(draw, **options).train(state) != events]


LOOPS = {
    "plain": (plain, {"augmented": True}),
    "saved at the top": (plain, {"at_top": True}),
    "accumulating and keeping its batches": (plain, {"every": 4, "keeps": True}),
    "prefetched": (prefetched, {}),
    "prefetched and accumulating": (prefetched, {"every": 3, "keeps": True}),
    "prefetched by three": (Prefetcher, {}),
    "queued and accumulating": (queued, {"every": 4}),
    "collected": (collected, {}),
    "grouped": (grouped, {"keeps": True}),
    "filtered": (filtered, {}),
    "threaded": (threaded, {"noisy": False}),
    "copied by a thread": (copied_by_a_thread, {"noisy": False, "every": 4}),
    "threaded and saved at the top": (threaded, {"noisy": False, "at_top": True}),
    "letting go early": (Early, {"noisy": False}),
}


def _all_loops():
    loops = dict(LOOPS)
    if tc.is_distributed():
        loops["prefetched and augmented"] = prefetched, {"augmented": True}
    return {name: _stops_that_go_wrong(draw, **options) for name, (draw, options) in loops.items()}


@pytest.mark.parametrize("world_size", [pytest.param(1, marks=pytest.mark.long), 2])
def test_any_loop_resumes_from_any_step(world_size):
    for found in on_ranks(world_size, _all_loops):
        assert {name: stops for name, stops in found.items() if stops} == {}


def test_copies_that_a_thread_hands_over_unseen_are_refused():
    def unseen(loader, change):
        batches = queue.SimpleQueue()
        thread = threading.Thread(target=lambda: [batches.put(change(each)) for each in loader])
        thread.start()
        thread.join()
        return ([batches.get()] for _ in range(len(loader)))

    whole = Run(lambda loader: unseen(loader, lambda batch: batch), noisy=False, every=2)
    assert len(whole.train()) == 14
    run = Run(lambda loader: unseen(loader, copy.deepcopy), noisy=False)
    assert "queue.Queue" in error_of(run.train) and len(run.states) == 1
    assert "end_pass()" in error_of(Run(plain).train, run.states[0])


def test_a_prefetcher_that_draws_across_passes_resumes_at_the_end_of_one():
    def train(steps, state=None):
        run = Run(plain)
        if state:
            run.loader.load_state_dict(state)
        seen = []
        endless = itertools.chain.from_iterable(itertools.repeat(run.loader))
        for [(numbers, x)] in itertools.islice(prefetched(endless), steps):
            run.model(x).sum().backward()
            run.optimizer.step()
            seen.append(numbers.tolist())
        return seen, run.loader.state_dict()

    head, state = train(5)
    middle, state = train(3, state)
    assert head + middle + train(2, state)[0] == train(10)[0]


def _saved_after_a_break(folder, stop=None):
    run = Run(plain, augmented=True)
    checkpointer = tc.Checkpointer(folder, loader=run.loader)
    step, seen = checkpointer.restore(), []
    for _ in run.loader.epochs(2):
        for _, x in run.loader:
            seen.append(((run.model(x) == 0).tolist(), x.tolist(), np.random.rand()))
            run.optimizer.step()
            next(iter(run.loader))
            if (step := step + 1) == stop:
                break
        if step == stop:
            break
    checkpointer.save(step)
    return seen


def test_a_run_that_saves_after_leaving_its_loop_resumes_with_the_same_noise(tmp_path):
    def runs():
        parts = [_saved_after_a_break(tmp_path / "parts", stop) for stop in (2, 6, None)]
        return _saved_after_a_break(tmp_path / "whole"), [*itertools.chain(*parts)]

    for whole, parts in on_ranks(2, runs):
        assert len(whole) == 12 and whole == parts


@pytest.mark.parametrize("sample", [torch.tensor, str])
@pytest.mark.parametrize("before", [list, lambda loader: next(iter(loader)), lambda loader: None])
@pytest.mark.parametrize("inline", [False, True])
def test_a_pass_with_no_training_is_not_taken_for_a_prefetcher(sample, before, inline):
    loader = tc.shard(DataLoader([sample(number) for number in range(40)], 2))
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    kept, batches = [before(loader)], iter(loader)
    following = next(batches) if inline else None
    for step in range(1, 6):
        batch, following = (following, next(batches)) if inline else (next(batches), None)
        kept.append(batch)
        weight.sum().backward()
        optimizer.step()
        assert step == 1 or loader.state_dict()["position"] == 2 * step


def numbers(**options):
    return tc.shard(DataLoader(range(12), 2, shuffle=True, **options), seed=3)


def listed(batches):
    return [batch.tolist() for batch in batches]


def resumed(loader):
    fresh = numbers()
    fresh.load_state_dict(loader.state_dict())
    return fresh


@pytest.mark.parametrize("draw", [plain, prefetched])
def test_an_evaluation_resumes_after_the_batch_that_it_has_seen(draw):
    loader, whole = numbers(), listed(numbers())
    for seen, _ in enumerate(draw(loader), 1):
        if seen < len(whole):
            assert listed(resumed(loader)) == whole[seen:]


def test_a_save_before_the_first_step_does_not_lose_the_batch_at_hand(tmp_path):
    loader, optimizer = numbers(), torch.optim.SGD(nn.Linear(1, 1).parameters())
    checkpointer = tc.Checkpointer(tmp_path, optimizer=optimizer, loader=loader)
    for _ in loader:
        checkpointer.save(0)
        break
    checkpointer.restore()
    assert listed(loader) == listed(numbers())


def test_batches_that_are_drawn_by_hand_count():
    loader = numbers()
    batches = iter(loader)
    first = next(batches)
    second = next(batches)
    assert listed([first, second, *resumed(loader)]) == listed(numbers())


def test_a_look_at_a_batch_uses_up_neither_an_epoch_nor_a_restored_pass(capsys):
    loader, whole = numbers(), listed(numbers())
    next(iter(loader))
    for epoch in loader.epochs(1):
        assert epoch == 0 and next(iter(loader)).tolist() == whole[0]
        assert listed(itertools.islice(loader, 2)) == whole[:2]
        again = resumed(loader)
    held = iter(again)
    assert next(held).tolist() == whole[2]
    assert next(iter(again)).tolist() == whole[2]
    assert listed(again) == whole[2:]
    assert capsys.readouterr().err == "torchcrew: the loader resumes in pass 1, at batch 3\n"


def test_a_pass_that_is_left_early_resumes_until_it_is_ended():
    unbroken = numbers()
    passes = [listed(unbroken) for _ in range(3)]
    loader = numbers()
    for epoch in loader.epochs(2):
        assert next(iter(loader)).tolist() == passes[epoch][0]
        assert listed(resumed(loader)) == passes[epoch][1:]
        dropped = resumed(loader)
        dropped.end_pass()
        loader.end_pass()
        for each in resumed(loader), resumed(dropped), dropped:
            assert list(each.epochs(3)) == [*range(epoch + 1, 3)]
            assert listed(each) == passes[epoch + 1]
    assert list(loader.epochs(2)) == []
    assert "whole number" in error_of(loader.epochs, 2.5)


def test_an_epoch_may_make_two_passes():
    loader = numbers()
    for epoch in loader.epochs(3):
        assert listed(loader) != listed(loader)
        assert list(resumed(loader).epochs(3)) == [*range(epoch + 1, 3)]


def _rate(folder, *, by_epochs, each_step=False, stop=None):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader = tc.shard(DataLoader(torch.ones(4, 1), 2))
    checkpointer = tc.Checkpointer(folder, optimizer=optimizer, scheduler=scheduler, loader=loader)
    step = checkpointer.restore()
    next(iter(loader))
    for _ in loader.epochs(3) if by_epochs else range(step // len(loader), 3):
        for x in loader:
            model(x).sum().backward()
            optimizer.step()
            step += 1
            if each_step:
                scheduler.step()
            if step == stop:
                return checkpointer.save(step)
        if not each_step:
            scheduler.step()
    return scheduler.get_last_lr()[0]


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_save_in_an_epochs_last_step_does_not_lose_the_schedulers_step(tmp_path):
    _rate(tmp_path / "a", by_epochs=True, stop=2)
    assert "loader.epochs(count)" in error_of(_rate, tmp_path / "a", by_epochs=False)
    assert _rate(tmp_path / "a", by_epochs=True) == 0.5**3
    _rate(tmp_path / "b", by_epochs=False, each_step=True, stop=2)
    assert _rate(tmp_path / "b", by_epochs=False, each_step=True) == 0.5**6


@pytest.mark.parametrize("order", ["save step", "step save", "save step save", "each_batch save"])
def test_a_schedulers_step_after_the_save_of_an_epoch_is_not_lost(tmp_path, order):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
    scheduler, loader = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), numbers()
    checkpointer = tc.Checkpointer(tmp_path, scheduler=scheduler, loader=loader)
    for epoch in loader.epochs(2):
        for _ in loader:
            optimizer.step()
            checkpointer.save(epoch)
            if "each_batch" in order:
                scheduler.step()
        for call in order.split():
            if call == "save":
                checkpointer.save(epoch, name="best")
            elif call == "step":
                scheduler.step()
    steps = scheduler.last_epoch
    scheduler.step()
    checkpointer.restore()
    assert scheduler.last_epoch == steps
