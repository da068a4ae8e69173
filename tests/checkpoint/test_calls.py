"""The everyday calls: a chosen step, a named best, plain values, and changed settings."""

import itertools
import os
from collections import Counter

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from torch.utils.data import DataLoader, IterableDataset

import torchcrew as tc
from tests.checkpoint.objects import Box, Run
from tests.support.models import assert_same, error_of
from tests.support.ranks import on_ranks


def _choose(directory):
    run, seen = Run(directory, keep=2), []
    assert run.checkpointer.steps() == []
    for step in range(1, 9):
        run.fill(step)
        if step in (2, 5):
            run.checkpointer.save(step, name="best", blocking=False)
        run.checkpointer.save(step, blocking=False)
        seen.append(run.checkpointer.steps())
    reader, loaded = Run(directory), []
    for which in 7, "best", "latest", torch.tensor(5):
        step = reader.checkpointer.restore(which)
        loaded.append((step, tc.full_state_dict(reader.model)["0.bias"][0].item()))
    return seen[3:], loaded, [error_of(reader.checkpointer.restore, each) for each in (0, "bst")]


def test_a_step_or_a_name_is_restored_and_a_name_outlives_keep_until_it_moves(tmp_path):
    for seen, loaded, errors in on_ranks(2, _choose, tmp_path):
        assert seen == [[2, 3, 4], [4, 5], [5, 6], [5, 6, 7], [5, 7, 8]]
        assert loaded == [(7, 7), (5, 5), (8, 8), (5, 5)]
        assert "no step 0" in errors[0] and "named 'bst'" in errors[1]
        assert all("holds step 5 ('best'), step 8, step 7" in error for error in errors)


def test_a_name_moves_on_in_a_resumed_run(tmp_path):
    for step, name in (1, "best"), (2, None), (3, "best"), (4, None):
        checkpointer = Run(tmp_path).checkpointer
        checkpointer.restore()
        checkpointer.save(step, name=name)
    assert checkpointer.steps() == [3, 4]


def test_a_wrong_directory_is_an_error_if_a_checkpoint_was_asked_for(tmp_path, capsys):
    Run(tmp_path / "ckpt").save(1)
    for which in "latest", "best", 0:
        assert "does not exist" in error_of(Run(tmp_path / "typo").checkpointer.restore, which)
        assert "ckpt/" in error_of(Run(tmp_path).checkpointer.restore, which)
    assert Run(tmp_path).checkpointer.restore() == 0 and "ckpt/" in capsys.readouterr().err
    (tmp_path / "ckpt" / "step-00000001").rename(tmp_path / "best")
    assert "single checkpoint" in error_of(Run(tmp_path / "best").restore)


def test_a_truncated_step_is_not_listed_and_no_other_stands_in_for_it(tmp_path):
    run = Run(tmp_path, keep=2)
    run.save(1)
    run.save(2)
    os.truncate(tmp_path / "step-00000002" / "__0_0.distcp", 10)
    assert run.checkpointer.steps() == [1]
    assert "damaged" in error_of(run.checkpointer.restore, 2)


def test_bad_names_and_state_are_refused_before_any_work(tmp_path):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    good = tc.Checkpointer(tmp_path, model=model)
    messages = {
        "name='latest'": error_of(good.save, 1, name="latest"),
        "name=3": error_of(good.save, 1, name=3),
        "which=-1": error_of(good.restore, -1),
        "Pass the object": error_of(tc.Checkpointer, tmp_path, optimizer=optimizer.state_dict()),
        "Pass the object, not": error_of(tc.Checkpointer, tmp_path, ema=tc.full_state_dict(model)),
        "extra.net is a Linear": error_of(tc.Checkpointer, tmp_path, extra={"net": model}),
        "in a dict": error_of(tc.Checkpointer, tmp_path, best=0.5),
    }
    for words, message in messages.items():
        assert words in message


def test_a_dict_is_restored_in_place_with_what_the_script_refers_to(tmp_path):
    saved = {"best": 0.25, "losses": [3.0, 2.0], "a": [1], "b": [2], "seen": Counter(cat=2)}
    saved |= {"scale": torch.tensor(5.0, requires_grad=True), "weights": torch.full((1,), 7.0)}
    tc.Checkpointer(tmp_path, extra=saved).save(1)
    losses, twice, scale, view = [], [], nn.Parameter(torch.tensor(1.0)), torch.zeros(1)
    extra = {"best": 9, "losses": losses, "a": twice, "b": twice, "seen": Counter(dog=1), "old": 1}
    extra |= {"scale": scale, "weights": view}
    tc.Checkpointer(tmp_path, extra=extra).restore()
    assert extra == saved and losses == [3.0, 2.0] and scale == 5 and view == 0


def _draws(directory, resume):
    alike, own = torch.Generator().manual_seed(1), torch.Generator().manual_seed(tc.get_rank())
    checkpointer = tc.Checkpointer(directory, alike=alike, own=own)
    if resume:
        checkpointer.restore("latest")
    else:
        torch.rand(5, generator=alike), torch.rand(5, generator=own)
        checkpointer.save(1)
    return [torch.rand(1, generator=each).item() for each in (alike, own)]


@pytest.mark.parametrize("before", [1, 2])
def test_generators_go_on_and_those_of_each_rank_stay_apart_at_another_size(tmp_path, before):
    expected = on_ranks(before, _draws, tmp_path, False)
    assert on_ranks(before, _draws, tmp_path, True) == expected
    alike, own = zip(*on_ranks(3, _draws, tmp_path, True), strict=True)
    assert set(alike) == {expected[0][0]} and len(set(own)) == 3


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.zeros(32, 6))


def _loader(data):
    dataset = Stream() if data == "stream" else torch.zeros(32 if data == "even" else 36, 6)
    return tc.shard(DataLoader(dataset, 8 // tc.get_world_size(), drop_last=data == "dropped"))


def _count(directory):
    for data in "even", "dropped", "stream":
        loader, run = _loader(data), Counter()
        own = {"samples": Counter(), "tokens": Counter(), "shifted": Counter(), "views": Counter()}
        boxes = {name: Box(counter) for name, counter in own.items()}
        checkpointer = tc.Checkpointer(
            directory / data, loader=loader, run=run, box=Box(run), own=own["tokens"], **boxes
        )
        for step, x in enumerate((x for _ in range(2) for x in loader), 1):
            run.update(tokens=tc.all_reduce(x.numel()), samples=8, unpadded=41)
            for name, count in zip(
                own, (len(x), x.numel(), x[:, 1:].numel(), 7 * len(x)), strict=True
            ):
                own[name]["seen"] += count
            if step in (7, 8):
                checkpointer.save(step)


class Totals(dict):
    def merge_state_dicts(self, states):
        return {"seen": sum(state["seen"] for state in states)}


def test_a_count_for_the_whole_run_comes_back_at_another_size_and_a_ranks_own_does_not(tmp_path):
    def restore(**state):
        tc.Checkpointer(tmp_path / data, loader=_loader(data), **state).restore(step)

    on_ranks(2, _count, tmp_path)
    for data, step in itertools.product(("even", "dropped", "stream"), (7, 8)):  # noqa: B007
        restore(run=(run := Counter()), box=(box := Box(Counter())))
        assert run == box.state == {"tokens": 48 * step, "samples": 8 * step, "unpadded": 41 * step}
        for name, each in ("samples", 4), ("tokens", 24), ("shifted", 20), ("views", 28):
            assert f"{name}.seen ({each * step})" in error_of(restore, **{name: Box(Counter())})
    assert "subclass of dict" in error_of(restore, own={"seen": 0})
    restore(own=(own := Totals(seen=0)))
    assert own == {"seen": 384}


def _restore_counts(directory):
    def restore(**state):
        tc.Checkpointer(directory / "even", loader=_loader("even"), **state).restore()

    restore(run=(run := Counter()), tokens=(tokens := Box(Counter())))
    samples = Box(Counter())
    remedy = error_of(restore, samples=samples).rpartition("before restore(): ")[2]
    exec(remedy, {"samples": samples})
    restore(samples=samples)
    return run["samples"], tokens.state["seen"], samples.state["seen"]


def test_from_one_rank_only_an_objects_count_of_samples_is_in_doubt(tmp_path):
    _count(tmp_path)
    assert on_ranks(2, _restore_counts, tmp_path) == [(64, 384, 64)] * 2


def test_one_of_several_models_is_exported(tmp_path):
    model, ema = nn.Linear(2, 2), nn.Linear(2, 2)
    checkpointer = tc.Checkpointer(tmp_path, model=model, ema=ema, extra={})
    checkpointer.export(tmp_path / "ema.safetensors", name="ema")
    checkpointer.export(tmp_path / "model.bin")
    assert_same(safetensors.torch.load_file(tmp_path / "ema.safetensors"), ema.state_dict(), 0)
    assert_same(torch.load(tmp_path / "model.bin"), model.state_dict(), 0)
    assert "model, ema" in error_of(checkpointer.export, tmp_path / "a.pt", name="extra")


def leg(directory, schedule, *, lr=0.5, decay=0.0, length=50, patience=3, restores=True):
    """Three more steps of a run."""
    model, extra = nn.Linear(1, 1), {"best": float("inf"), "patience": patience}
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, weight_decay=decay)
    state = {"model": model, "optimizer": optimizer, "extra": extra}
    if schedule == "cycle":
        state["scheduler"] = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, length)
    elif schedule == "joined":
        parts = [LinearLR(optimizer), CosineAnnealingLR(optimizer, length)]
        state["scheduler"] = SequentialLR(optimizer, parts, [patience + 2])
    checkpointer = tc.Checkpointer(directory, **state)
    start = checkpointer.restore() if restores else 0
    for step in range(start + 1, start + 4):
        optimizer.step()
        extra["best"] = 1 / step
        if "scheduler" in state:
            state["scheduler"].step()
        elif schedule == "by hand":
            optimizer.param_groups[0]["lr"] = lr / (step + 1)
    checkpointer.save(step)


@pytest.mark.parametrize(
    ("schedule", "change", "words"),
    [
        (None, {"lr": 0.125}, "optimizer.lr = 0.5, not 0.125"),
        (None, {"patience": 9}, "extra.patience = 3, not 9"),
        ("by hand", {"decay": 0.1}, "has optimizer.weight_decay = 0.0, not 0.1. "),
        ("cycle", {"lr": 0.125}, "optimizer.max_lr = 0.5, not 0.125"),
        ("cycle", {"length": 99}, "scheduler.total_steps = 50, not 99"),
        ("joined", {"length": 99}, "T_max = 50, not 99"),
        ("joined", {"patience": 9}, "milestones = [5], not [11]"),
    ],
)
def test_one_line_names_what_the_script_changed_and_none_what_training_did(
    tmp_path, capsys, schedule, change, words
):
    for _ in range(3):
        leg(tmp_path, schedule)
    assert not capsys.readouterr().err
    for _ in range(2):
        leg(tmp_path, schedule, **change)
        (line,) = capsys.readouterr().err.splitlines()
        assert words in line and "after restore()" in line


@pytest.mark.parametrize("schedule", [None, "cycle"])
def test_a_changed_rate_is_named_also_if_the_first_run_never_called_restore(
    tmp_path, capsys, schedule
):
    for name, lr in ("same", 0.5), ("changed", 0.125):
        leg(tmp_path / name, schedule, restores=False)
        leg(tmp_path / name, schedule, lr=lr)
        assert ("lr = 0.5, not 0.125" in capsys.readouterr().err) == (name == "changed")


def test_a_report_shows_the_first_setting_beside_one_that_a_resume_was_given(tmp_path):
    for lr in 0.5, 0.125:
        history = tc.History(tmp_path, config={"lr": lr})
        checkpointer = tc.Checkpointer(tmp_path / "saves", history=history)
        step = checkpointer.restore() + 1
        history.update({"loss": 1.0}, step=step)
        checkpointer.save(step)
        history.finalize()
    assert "0.5 (a resume was given 0.125)" in (tmp_path / "report.html").read_text()
