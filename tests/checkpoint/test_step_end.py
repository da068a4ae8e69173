"""A resume is exact although it skips what followed the save in the loop's body."""

import argparse
import contextlib
import copy
import functools
import itertools
import random
import signal
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchcrew as tc
from tests.data.test_position import plain, prefetched, threaded
from tests.runtime.bare import in_processes
from tests.support.models import error_of
from tests.support.ranks import on_ranks
from torchcrew.errors import UsageError


def _train(directory, deed, stop=None):
    """It ends after step `stop`: at once, or with a `deed` just before the next update."""
    tc.seed_everything(0)
    model = tc.wrap_model(nn.Sequential(nn.Linear(4, 16), nn.Dropout()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
    loader, held_out = tc.shard(DataLoader(torch.randn(12, 4))), DataLoader(torch.randn(3, 4))
    state = {"model": model, "optimizer": optimizer, "plateau": plateau, "loader": loader}
    checkpointer = tc.Checkpointer(directory, **state)
    steer = plateau.step if deed == "steps a scheduler" else float
    start = step = checkpointer.restore()
    for _ in loader.epochs(2):
        for x in loader:
            if step == stop:
                return checkpointer.steps()
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            checkpointer.autosave(step := step + 1, every=2)
            if step == stop and not deed:
                return checkpointer.steps()
            if step % 2 == 0:
                with torch.no_grad():
                    for x in held_out:
                        model.eval()(x + torch.randn(4) if deed == "draws" else x)
                model.train()
                steer(-step)
    return start, optimizer.param_groups[0]["lr"], tc.unwrap(model)[0].weight.tolist()


def _resumed(directory, deed):
    whole = _train(directory / "whole", deed)
    _train(directory / "run", deed, stop=4)
    return whole, _train(directory / "run", deed)


@pytest.mark.parametrize("deed", [None, "draws", "steps a scheduler"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_evaluation_after_the_call(ranks, deed, tmp_path):
    for whole, resumed in on_ranks(ranks, _resumed, tmp_path, deed):
        assert resumed == (4, *whole[1:])


def _interrupted(directory, how, deed):
    """Step 4 is followed by an evaluation. The run is stopped at its call, or fails after it."""
    tc.seed_everything(0)
    model = tc.wrap_model(nn.Sequential(nn.Linear(4, 16), nn.Dropout()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
    loader, history = tc.shard(DataLoader(torch.randn(12, 4))), tc.History()
    state = {"model": model, "optimizer": optimizer, "plateau": plateau, "history": history}
    checkpointer = tc.Checkpointer(directory, loader=loader, **state)
    start = step = checkpointer.restore()
    for x in loader:
        assert (how, step) != ("crash", 4)
        optimizer.zero_grad()
        model(x + random.random()).square().mean().backward()
        optimizer.step()
        step += 1
        if (how, step) == ("stop", 4):
            signal.raise_signal(signal.SIGUSR1)
        checkpointer.autosave(step)
        if step % 2 == 0:
            list(DataLoader(torch.ones(1)))
            if deed == "logs":
                history.update({"score": step}, step=step)
            elif deed == "draws":
                random.random()
            else:
                plateau.step(-step)
                time.sleep(tc.get_rank() * (how == "crash" and step == 4))  # Rank 0 fails first.
    history.flush()
    return start, {name: history[name] for name in history}, tc.unwrap(model)[0].weight.tolist()


@pytest.mark.parametrize(
    ("ranks", "deed"), [(2, "steps a scheduler"), (1, "logs"), (1, "draws")], ids=str
)
@pytest.mark.parametrize("how", ["stop", "crash"])
def test_a_stop_or_a_crash_loses_no_evaluation(ranks, how, deed, tmp_path):
    whole = on_ranks(ranks, _interrupted, tmp_path / "whole", None, deed)
    with pytest.raises(tc.RunFailed, match="SIGUSR1" if how == "stop" else "safe at step 4"):
        on_ranks(ranks, _interrupted, tmp_path / "run", how, deed)
    resumed = on_ranks(ranks, _interrupted, tmp_path / "run", None, deed)
    assert resumed == [(4, *each[1:]) for each in whole]


def _on_a_plateau(directory, **more):
    tc.seed_everything(0)
    model = tc.wrap_model(nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
    loader = tc.shard(DataLoader(torch.randn(24, 4)))
    state = {"model": model, "optimizer": optimizer, "plateau": plateau, "loader": loader}
    return *state.values(), tc.Checkpointer(directory, **state, **more)


def _steered(directory, how=None, which=None):
    """Each third step is followed by an evaluation that lowers the rate."""
    best = {"step": 0}
    model, optimizer, plateau, loader, checkpointer = _on_a_plateau(directory, best=best)
    start = step = checkpointer.restore(which)
    for x in loader:
        assert (how, step) != ("crash after it", 9)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        if (how, step := step + 1) == ("stop in it", 9):
            signal.raise_signal(signal.SIGUSR1)
        checkpointer.autosave(step, every=9 if how == "save and crash in it" else 4)
        if step % 3 == 0:
            assert step != 9 or not str(how).endswith("in it")
            if step == 9 and tc.is_main():
                best["step"] = step
            elif step != 9:
                plateau.step(-step)
            tc.barrier()
            # The other rank fails, and the save begins, before this one has ended the body.
            time.sleep(2 * ((how, step) == ("crash after it", 9) and tc.is_main()))
        if step == 8 and how == "save and crash in it":
            checkpointer.save(step)
    return start, best, tc.unwrap(model).weight.tolist()


@pytest.mark.parametrize(
    ("how", "safe"),
    [("crash in it", 8), ("save and crash in it", 8), ("stop in it", 8), ("crash after it", 9)],
)
def test_a_step_whose_evaluation_steers_counts_only_with_that(how, safe, tmp_path):
    whole = on_ranks(2, _steered, tmp_path / "whole")
    with pytest.raises(tc.RunFailed, match=f"safe at step {safe}"):
        on_ranks(2, _steered, tmp_path / "run", how)
    assert on_ranks(2, _steered, tmp_path / "run") == [(safe, *each[1:]) for each in whole]


def test_a_step_whose_evaluation_was_cut_short_is_kept_for_whoever_asks(tmp_path):
    whole = on_ranks(2, _steered, tmp_path / "whole")
    with pytest.raises(tc.RunFailed, match=r"restore\(9\) loads that step"):
        on_ranks(2, _steered, tmp_path / "run", "crash in it")
    resumed = on_ranks(2, _steered, tmp_path / "run", None, 9)
    # That evaluation would only have noted its step.
    assert resumed == [(9, {"step": 0}, weights) for _, _, weights in whole]


def _first_evaluation(directory, steers, how=None):
    """It follows step 4, as a save does. Step 3 is saved by hand."""
    config = {"every": 4}
    model, optimizer, plateau, loader, checkpointer = _on_a_plateau(directory, config=config)
    hooks = [plateau] * steers
    start = step = checkpointer.restore()
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        if (step := step + 1) == 3:
            checkpointer.save(step)
        checkpointer.autosave(step, every=4)
        if step % config["every"] == 0:
            checkpointer.steps()  # Any save has ended.
            if how == "kill":
                signal.raise_signal(signal.SIGKILL)
            assert not how
            for hook in hooks:
                hook.step(-step)
    return start, tc.unwrap(model).weight.tolist()


@pytest.mark.parametrize(
    ("ranks", "steers", "how", "safe"),
    [(2, True, "raise", 3), (1, True, "kill", 3), (1, False, "raise", 4)],
)
def test_a_first_evaluation_that_is_cut_short(ranks, steers, how, safe, tmp_path):
    whole = on_ranks(ranks, _first_evaluation, tmp_path / "whole", steers)
    with pytest.raises(tc.RunFailed, match=f"safe at step {safe}"):
        on_ranks(ranks, _first_evaluation, tmp_path / "run", steers, how)
    resumed = on_ranks(ranks, _first_evaluation, tmp_path / "run", steers)
    assert resumed == [(safe, weights) for _, weights in whole]


OPTIONS = argparse.Namespace(decay="early", stops=True)


class Stopper:
    def __init__(self):
        self.best, self.scores, self.backup = 0, [], None

    def state_dict(self):
        return {"best": self.best, "scores": self.scores}

    def load_state_dict(self, state):
        vars(self).update(state)

    def __call__(self, score):
        self.best = max(self.best, score)

    def look(self):
        self.backup = self.best
        return len(self.scores)


def _update(values):
    values.update(n=2)


class Trainer:
    """Each public method is what a loop might do after the call."""

    def __init__(self, directory, holds_loader=False):
        self.model, self.stopper, self.record = nn.Linear(1, 1), Stopper(), {"best": {}, "n": 1}
        self.optimizer = torch.optim.SGD(self.model.parameters())
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer)
        self.average = torch.optim.swa_utils.AveragedModel(self.model)
        state, self.loader = dict(vars(self)), tc.shard(DataLoader(torch.ones(12, 1)))
        state |= {"loader": self.loader} if holds_loader else {}
        self.checkpointer, self.steps = tc.Checkpointer(directory, **state), 0

    def _train(self, deed, draw=plain):
        for [x] in draw(self.loader):
            self.model(x).sum().backward()
            self.optimizer.step()
            self.plateau.step(1.0)
            self._end_step()
            if self.steps == 1000:
                deed(self)
        self.record["n"] += 1

    def _end_step(self):
        self.steps += 1
        for callback in [self._on_step]:
            callback()

    def _on_step(self):
        for each in [self.checkpointer]:
            each.autosave(self.steps)

    @property
    def _scheduler(self):
        return self.plateau if self.steps else None

    def plateau_steps(self):
        self._scheduler.step(1.0)

    @torch.no_grad()
    def record_by_an_alias(self):
        best = self.record.get("best")
        best["score"] = 1

    def record_in_a_function(self):
        _update(values=self.record)

    def stopper_is_called(self):
        if OPTIONS.stops and self.stopper(1):
            return

    def stopper_gets_a_score(self):
        for _, each in enumerate([self.model, self.stopper]):
            each.scores.append(1)

    def average_is_updated(self):
        self.average.update_parameters(self.model)

    def optimizer_slows_down(self):
        if OPTIONS.stops:
            for group in self.optimizer.param_groups:
                group["lr"] /= 2

    def _only_reads(self):
        scores = {"rate": self.plateau.get_last_lr(), "n": self.record["n"], **self.record}
        scores.update(seen=self.stopper.look(), best=self.stopper.best)
        if not isinstance(self.plateau, torch.optim.lr_scheduler.ReduceLROnPlateau):
            self.plateau.step()
        if self.steps and OPTIONS.decay == "late":
            self.plateau.step(1.0)
        self.optimizer.zero_grad()
        self.checkpointer.save(self.steps, name="best")
        print(self.record, self.model.eval()(torch.ones(1)))

    def _takes_the_step(self):
        self.optimizer.step()
        self.plateau.step(1.0)


def _loops_with_no_loader(folder):
    deeds = {name: deed for name, deed in vars(Trainer).items() if not name.startswith("_")}
    for deed in Trainer._only_reads, Trainer._takes_the_step:
        Trainer(folder)._train(deed)
    deeds["record_by_a_partial"] = functools.partial(Trainer.record_by_an_alias)
    return {name: error_of(Trainer(folder)._train, deed) for name, deed in deeds.items()}


def test_a_change_after_the_call_is_refused_at_once_without_a_loader(tmp_path):
    (errors,) = on_ranks(1, _loops_with_no_loader, tmp_path)
    assert len(errors) == 8
    for name, error in errors.items():
        assert f"The loop changes {name.partition('_')[0]} after it calls autosave" in error


class Shadow:
    def __init__(self):
        self.weights, self.used_at = [torch.ones(1)], 0

    def state_dict(self):
        return {name: getattr(self, name) for name in ("weights",)}

    def load_state_dict(self, state):
        vars(self).update(state)

    def copy_to(self, tensors):
        for tensor, own in zip(tensors, self.weights, strict=True):
            tensor.copy_(own)
        self.used_at += 1


def _loop_that_only_reads(directory, rate=0.5):
    arguments, config, shadow = locals(), {"batches": 1, "sizes": [1, 2]}, Shadow()
    checkpointer = tc.Checkpointer(directory, config=config, shadow=shadow)
    save = lambda step: checkpointer.autosave(step, every=2)  # noqa: E731
    for step in range(1, 4):
        save(step)
        shadow.copy_to([torch.zeros(1)])
        for batch in itertools.islice([{"y": 1}], config["batches"]):
            batch.pop("y")
        scores, own = [], copy.deepcopy(config)
        own["batches"] = 2
        scores.append(own)
    return checkpointer.steps(), arguments["rate"]


def test_a_loop_that_only_reads_the_state_after_the_call_is_not_refused(tmp_path):
    assert on_ranks(1, _loop_that_only_reads, tmp_path) == [([2], 0.5)]


def _grouping_loop(directory, stop=None):
    """The loader has run out at each third step, where the evaluation is."""
    model, record = nn.Linear(1, 1), {"evaluated": []}
    optimizer = torch.optim.SGD(model.parameters())
    loader = tc.shard(DataLoader(torch.ones(5, 1)))
    checkpointer = tc.Checkpointer(directory, optimizer=optimizer, record=record, loader=loader)
    start = step = checkpointer.restore()
    for _ in loader.epochs(3):
        batches = iter(loader)
        while group := list(itertools.islice(batches, 2)):
            for x in group:
                model(x).sum().backward()
            optimizer.step()
            if (step := step + 1) == stop:
                signal.raise_signal(signal.SIGTERM)
            checkpointer.autosave(step, every=3)
            if step % 3 == 0:
                record["evaluated"].append(step)
    return start, record["evaluated"], checkpointer.steps()


def test_a_save_at_the_last_group_of_a_pass_waits_for_the_next_call(tmp_path):
    assert on_ranks(1, _grouping_loop, tmp_path / "whole") == [(0, [3, 6, 9], [4, 7])]
    with pytest.raises(tc.RunFailed, match="SIGTERM"):
        on_ranks(1, _grouping_loop, tmp_path / "run", 3)
    assert on_ranks(1, _grouping_loop, tmp_path / "run") == [(4, [3, 6, 9], [4, 7])]


def _stopped_with_several(folder, late, stop):
    """The signal comes at `stop`: a step, and a call in it. The `late` records change last."""
    records = [{"steps": []} for _ in range(3)]
    loader = tc.shard(DataLoader(torch.ones(5, 1)))
    first, second, third = checkpointers = [
        tc.Checkpointer(folder / str(number), record=record, loader=loader)
        for number, record in enumerate(records)
    ]
    changed_before = [record for record in records if record is not records[late]]
    changed_after, step = records[late], 0

    def stop_at(call):
        if (step, call) == stop:
            signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(SystemExit):
        for _ in loader.epochs(3):
            batches = iter(loader)
            while list(itertools.islice(batches, 2)):
                step += 1
                for record in changed_before:
                    record["steps"].append(step)
                stop_at(0)
                first.autosave(step)
                stop_at(1)
                second.autosave(step)
                third.autosave(step)
                changed_after["steps"].append(step)
    return [each.restore() for each in checkpointers], [record["steps"] for record in records]


@pytest.mark.parametrize(
    ("late", "stop", "last"),
    [(0, (3, 0), 4), (1, (3, 0), 4), (0, (1, 1), 2), (1, (1, 1), 2), (2, (2, 1), 4)],
    ids=str,
)
def test_a_stop_leaves_all_checkpointers_of_a_loop_at_one_whole_step(late, stop, last, tmp_path):
    """Step 3 is the last group of a pass, where the save of a late record waits for step 4."""
    expected = [last] * 3, [list(range(1, last + 1))] * 3
    assert in_processes([{}], _stopped_with_several, tmp_path, late, stop) == [expected]


def _prefetching_loops(folder):
    steps = []
    for draw in plain, prefetched, threaded:
        trainer = Trainer(folder, holds_loader=True)
        with contextlib.suppress(UsageError):
            trainer._train(Trainer.plateau_steps, draw)
        steps.append(trainer.steps)
    return steps


def test_a_change_after_the_call_is_refused_with_a_prefetcher(tmp_path):
    ((whole, *refused),) = on_ranks(1, _prefetching_loops, tmp_path)
    assert whole == 12 and max(refused) <= 3


def _hidden_change(directory, fails=False):
    """The source does not show it, so the evaluation of step 2 does."""
    record, loader = {"scores": []}, tc.shard(DataLoader(torch.ones(6)))
    checkpointer = tc.Checkpointer(directory, record=record, loader=loader)
    start = checkpointer.restore()
    for step, _ in enumerate(loader, start + 1):
        checkpointer.autosave(step, every=3)
        if step % 2 == 0:
            assert not (fails and step == 4)
            eval("record")["scores"].append(step)
    return start, record["scores"]


def test_a_change_that_the_source_hides_counts_once_it_has_been_made(tmp_path):
    with pytest.raises(tc.RunFailed, match="safe at step 3"):
        on_ranks(1, _hidden_change, tmp_path, True)
    assert on_ranks(1, _hidden_change, tmp_path) == [(3, [2, 4, 6])]


def _short_epochs(directory, stops=False):
    tc.seed_everything(0)
    model = tc.wrap_model(nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = tc.shard(DataLoader(torch.randn(24, 4), shuffle=True))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    checkpointer = tc.Checkpointer(directory, **state)
    start = step = checkpointer.restore()
    for _ in loader.epochs(3):
        for x in loader:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            if (step := step + 1) == 4 and stops:
                signal.raise_signal(signal.SIGUSR1)
            checkpointer.autosave(step)
            if step % 4 == 0:
                break
        scheduler.step()
    return start, step, tc.unwrap(model).weight.tolist()


def test_a_break_after_the_call_still_ends_the_epoch(tmp_path):
    whole = on_ranks(2, _short_epochs, tmp_path / "whole")
    with pytest.raises(tc.RunFailed, match="SIGUSR1"):
        on_ranks(2, _short_epochs, tmp_path / "run", True)
    assert on_ranks(2, _short_epochs, tmp_path / "run") == [(4, *each[1:]) for each in whole]


@pytest.mark.parametrize("has_dropout", [True, False])
@pytest.mark.parametrize("every", [1, 3])
def test_numbers_that_may_serve_training_do_not_come_again(every, has_dropout, tmp_path):
    loader = tc.shard(DataLoader(torch.ones(12)))
    checkpointer, drawn = tc.Checkpointer(tmp_path, loader=loader), []
    for step, _ in enumerate(loader, 1):
        drawn += torch.rand(8 * has_dropout, dtype=torch.float64).tolist()
        checkpointer.autosave(step)
        if step % every == 0:
            list(DataLoader(torch.ones(1)))
            drawn += torch.rand(4, dtype=torch.float64).tolist()
    assert len(set(drawn)) == len(drawn)


def _noise_after_calls(directory):
    model, loader = tc.wrap_model(nn.Linear(1, 1)), tc.shard(DataLoader(torch.ones(6, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    checkpointer, drawn = tc.Checkpointer(directory, model=model, loader=loader), []
    for number, x in enumerate(loader):
        checkpointer.autosave(number // 2)
        drawn.append(torch.rand(()).item())
        model(x + drawn[-1]).mean().backward()
        if number % 2:
            optimizer.step()
    return drawn


def test_batches_that_accumulate_after_the_call_draw_their_own_numbers(tmp_path):
    assert len(set(on_ranks(1, _noise_after_calls, tmp_path)[0])) == 6
