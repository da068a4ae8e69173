"""No good checkpoint is lost: not to NaN, to another run, or to another history."""

import contextlib
import errno
import fcntl
import gc
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.checkpoint.objects import Run, names
from tests.checkpoint.test_format import FIXTURE, build
from tests.support.models import error_of
from tests.support.ranks import on_ranks
from torchcrew.checkpoint import lock, manifest, saving
from torchcrew.checkpoint.restore import restoring
from torchcrew.checkpoint.run_folder import RunFolder


def save_nan(run, step, **options):
    """Under FSDP only the last rank's shard holds it."""
    weights = tc.full_state_dict(run.model)
    weights["1.bias"][-1] = torch.nan
    tc.load_state_dict(run.model, weights)
    run.checkpointer.save(step, **options)


def _turn_nan(directory):
    run = Run(directory, keep=2)
    run.save(1)
    run.save(2)
    for step in 2, 3, 4, 5:
        save_nan(run, step, blocking=step < 4)
    return run.checkpointer.steps(), Run(directory).restore()


def test_nan_in_one_shard_evicts_no_good_checkpoint(tmp_path):
    assert on_ranks(2, _turn_nan, tmp_path) == [([1, 2, 5], 2)] * 2


@pytest.mark.parametrize("checks", ["0", "1"])
def test_nan_is_said_when_saved_and_when_passed_over(tmp_path, capsys, monkeypatch, checks):
    monkeypatch.setenv("TORCHCREW_CHECKS", checks)
    run = Run(tmp_path)
    run.fill(1)
    run.checkpointer.save(1, name="best")
    save_nan(run, 2, name="best")
    assert "step 2 is saved with NaN or Inf in model.1.bias" in capsys.readouterr().err
    run = Run(tmp_path)
    assert run.checkpointer.restore(2) == 2 and run.model[1].bias.isnan().any()
    assert "step 2" in capsys.readouterr().err
    assert [run.checkpointer.restore(which) for which in ("best", "latest")] == [1, 1]
    assert run.restore() == 1 and "step-00000002 holds NaN" in capsys.readouterr().err
    run.save(3)
    assert run.checkpointer.steps() == [1, 3]


def test_only_nan_is_an_error_and_not_a_new_start(tmp_path):
    save_nan(Run(tmp_path), 7)
    assert "only restore(7) loads it" in error_of(Run(tmp_path).restore)


def test_a_run_that_training_turned_nan_stops_at_the_save_with_its_good_checkpoint(tmp_path):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    checkpointer = tc.Checkpointer(tmp_path, keep=1, model=model)
    checkpointer.save(1)
    model(torch.tensor([torch.nan])).backward()
    optimizer.step()
    assert "turned NaN" in error_of(checkpointer.save, 2)
    assert checkpointer.steps() == [1, 2] and checkpointer.restore() == 1
    assert not model.weight.isnan()


def test_a_frozen_parameter_counts_unless_it_was_built_with_nan(tmp_path):
    model = nn.Linear(1, 1).requires_grad_(False)
    model.bias.fill_(torch.nan)
    checkpointer = tc.Checkpointer(tmp_path, model=model)
    checkpointer.save(1)
    model.weight.fill_(torch.nan)
    checkpointer.save(2)
    assert checkpointer.restore() == 1


@pytest.mark.parametrize("place", ["weight", "moment", "statistic"])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
def test_inf_evicts_no_good_checkpoint_unless_the_model_was_built_with_it(tmp_path, place, value):
    model = nn.BatchNorm1d(2)
    optimizer = torch.optim.Adam([model.weight])
    model(torch.eye(2)).sum().backward()
    optimizer.step()
    model.bias.data[0] = -torch.inf
    checkpointer = tc.Checkpointer(tmp_path, keep=1, model=model, optimizer=optimizer)
    checkpointer.save(1)
    moment = optimizer.state[model.weight]["exp_avg_sq"]
    {"weight": model.weight.data, "moment": moment, "statistic": model.running_var}[place][1] = (
        value
    )
    for step in 2, 3:
        checkpointer.save(step)
    assert checkpointer.steps() == [1, 3] and checkpointer.restore() == 1
    assert model.weight.isfinite().all() and model.running_var.isfinite().all()


def make_version_1(directory):
    for path in directory.glob("step-*/manifest.json"):
        fields = json.loads(path.read_text()) | {"version": 1}
        kept = "format", "version", "step", "sequence", "world_size", "files"
        path.write_text(json.dumps({key: fields[key] for key in kept}))


def test_nan_is_passed_over_in_version_1_and_takes_no_good_ones_place(tmp_path):
    run = Run(tmp_path)
    run.save(1)
    save_nan(run, 2)
    make_version_1(tmp_path)
    run = Run(tmp_path, keep=2)
    assert run.restore() == 1
    run.save(3)
    assert run.checkpointer.steps() == [1, 2, 3]


def test_version_1_opens_with_a_frozen_parameter_that_was_built_with_nan(tmp_path):
    model = nn.Linear(1, 1).requires_grad_(False)
    model.bias.fill_(torch.nan)
    tc.Checkpointer(tmp_path, model=model).save(1)
    make_version_1(tmp_path)
    assert tc.Checkpointer(tmp_path, model=model).restore() == 1


def test_resumes_prune_their_own_history_of_version_1_and_no_other(tmp_path):
    for steps in (99, 100), (1, 2, 3):
        run = Run(tmp_path, keep=None)
        for step in steps:
            run.save(step)
    make_version_1(tmp_path)
    for step, kept in (3, [1, 2, 3]), (4, [2, 3, 4]), (5, [3, 4, 5]), (101, [4, 5, 101]):
        run = Run(tmp_path, keep=3)
        run.restore()
        run.save(step)
        assert run.checkpointer.steps() == [99, 100, *kept]


def test_a_new_history_leaves_the_old_one_whole_across_resumes(tmp_path, capsys):
    old = Run(tmp_path, keep=2)
    for step in 98, 99, 100:
        old.save(step)
    Run(tmp_path).save(1)
    assert "already holds step 100" in capsys.readouterr().err
    for step in 2, 99, 101:
        run = Run(tmp_path)
        run.restore()
        run.save(step)
    assert names(tmp_path) == ["step-00000099", "step-00000100", "step-00000101"]


def test_going_back_leaves_the_later_steps_and_prunes_the_earlier_ones(tmp_path):
    first = Run(tmp_path, keep=None)
    for step in 1, 2, 3:
        first.save(step)
    second = Run(tmp_path)
    second.checkpointer.restore(2)
    for step in 3, 4:
        second.save(step)
    assert names(tmp_path) == ["step-00000003", "step-00000004"]
    assert second.checkpointer.restore(3) == 3 and (second.model[0].bias == 3).all()


def test_a_new_checkpointer_of_the_same_model_goes_on_unless_it_starts_again(tmp_path):
    model = nn.Linear(1, 1)
    for step in 10, 20, 30, 1, 2:
        tc.Checkpointer(tmp_path, keep=1, model=model).save(step)
    assert tc.Checkpointer(tmp_path, model=model).steps() == [30, 2]


@pytest.mark.parametrize("restores", [True, False])
def test_version_1_is_pruned_only_by_a_run_that_restored_it(tmp_path, restores):
    shutil.copytree(FIXTURE, tmp_path / "run")
    checkpointer = tc.Checkpointer(tmp_path / "run", keep=1, **build("ddp"))
    if restores:
        checkpointer.restore()
    checkpointer.save(2)
    assert checkpointer.steps() == ([2] if restores else [1, 2])


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_saves_keeps_the_newest_regular_steps_and_names(tmp_path, seed):
    choices = random.Random(seed)
    keep = choices.randint(1, 3)
    run, step, regular, named, good = RunFolder(tmp_path, keep, []), 0, [], {}, None
    for _ in range(25):
        step += choices.randint(0, 1)
        kind = choices.choice([None, None, "best", "first", "nan", "failure"])
        name = kind if kind in ("best", "first") else None
        if kind == "failure":
            saved = run.begin_save_at_failure(step)
        else:
            saved = run.begin_save(step, "", name=name, nan=kind == "nan")
        saved.files = {manifest.state_file(0): manifest.FileSum(0, 0)}
        (folder := tmp_path / f"step-{step:08d}.{saved.sequence}").mkdir()
        manifest.write_manifest(folder, saved)
        run.prune(saved)
        good = good if kind == "nan" else folder.name
        if kind not in ("nan", "failure"):
            regular = [*(each for each in regular if each[0] != step), (step, folder.name)]
            named[name] = folder.name
        named.pop(None, None)
        needed = {good, *named.values(), *(name for _, name in regular[-keep:])} - {None}
        assert needed <= set(names(tmp_path)) and len(names(tmp_path)) <= len(needed) + 3


def _second_run(directory, variables):
    os.environ.update(variables)
    lock._WAIT_SECONDS = 0.1
    run = Run(directory)
    step = run.restore()
    try:
        run.save(20)
    except tc.TorchcrewError as error:
        return step, str(error)
    return step, "saved"


def second_run(ranks, directory, variables):
    """As from another terminal, whereas the ranks of a call belong to their caller's run."""
    with mock.patch.object(saving, "released_directories", contextlib.nullcontext):
        return on_ranks(ranks, _second_run, directory, variables)


def test_a_second_live_run_may_read_but_is_refused_at_its_first_save(tmp_path):
    first = Run(tmp_path)
    first.save(10)
    for step, message in second_run(2, tmp_path, {}):
        assert step == 10 and f"another run is saving there, from process {os.getpid()}" in message
    first.save(11)
    assert names(tmp_path) == ["step-00000011"]
    del first
    assert second_run(1, tmp_path, {}) == [(11, "saved")]


def test_the_lock_goes_with_a_checkpointer_whose_last_save_was_in_the_background(tmp_path):
    first = Run(tmp_path)
    first.fill(10)
    first.checkpointer.autosave(10, every=1)
    saving.background_save(tmp_path).join()
    del first
    assert second_run(1, tmp_path, {}) == [(10, "saved")]


def test_the_ranks_of_a_call_go_on_in_their_callers_directory(tmp_path):
    first = Run(tmp_path)
    first.fill(10)
    first.checkpointer.save(10, blocking=False)
    assert on_ranks(2, _second_run, tmp_path, {}) == [(10, "saved")] * 2
    assert "another run" in second_run(1, tmp_path, {})[0][1]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
        ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    ],
)
def test_a_later_attempt_passes_an_earlier_one_that_lingers(tmp_path, monkeypatch, name, count):
    monkeypatch.setenv(name, "7")
    first = Run(tmp_path)
    first.save(10)
    assert "another run" in second_run(1, tmp_path, {name: "8", count: "1"})[0][1]
    assert second_run(1, tmp_path, {name: "7", count: "1"}) == [(10, "saved")]
    # Though the later one has ended, and holds no lock.
    with pytest.raises(tc.TorchcrewError, match="a later attempt of this run has saved there"):
        first.save(11)
    with pytest.raises(tc.TorchcrewError, match="a later attempt"):
        RunFolder(tmp_path, None, []).begin_save_at_failure(11)
    assert names(tmp_path) == ["step-00000020"]
    del first
    gc.collect()
    assert second_run(1, tmp_path, {name: "7", count: "0"}) == [(20, "saved")]  # A new launch.


KILLED_WITH_A_WORKER = """
import os, signal, sys, time, torch, torchcrew as tc

checkpointer = tc.Checkpointer(sys.argv[1], model=torch.nn.Linear(1, 1))
checkpointer.save(1)
if not (worker := os.fork()):
    os.close(1), os.close(2), time.sleep(100), os._exit(0)
print(worker, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_leaves_no_lock_even_if_a_forked_worker_lives_on(tmp_path):
    command = [sys.executable, "-c", KILLED_WITH_A_WORKER, tmp_path]
    worker = int(subprocess.run(command, stdout=subprocess.PIPE, timeout=100).stdout)
    try:
        checkpointer = tc.Checkpointer(tmp_path, model=nn.Linear(1, 1))
        checkpointer.save(checkpointer.restore() + 1)
        assert checkpointer.steps() == [1, 2]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_saves_work_and_spare_a_save_that_may_be_under_way(
    tmp_path, monkeypatch, number
):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    old, fresh = (tmp_path / f".torchcrew-unfinished-{digit * 16}" for digit in "01")
    old.mkdir(), fresh.mkdir()
    os.utime(old, (time.time() - 7200,) * 2)
    run = Run(tmp_path)
    run.save(1)
    run.save(2)
    assert run.restore() == 2 and names(tmp_path) == [fresh.name, "step-00000002"]


def test_without_locks_a_second_live_run_is_refused_too(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(lock, "_TOUCH_SECONDS", 0.02)
    monkeypatch.setattr(lock, "_TOUCHES_AWAITED", 1000)
    first, second = lock.FolderLock(tmp_path), lock.FolderLock(tmp_path)
    first.acquire()
    with pytest.raises(tc.TorchcrewError, match=f"saving there, from process {os.getpid()}"):
        second.acquire()
    first.release()
    second.acquire()
    left_by_a_kill = (tmp_path / lock.NAME).read_bytes()
    second.release()
    (tmp_path / lock.NAME).unlink()  # Unlike a killed run, this one may touch it once more.
    (tmp_path / lock.NAME).write_bytes(left_by_a_kill)
    monkeypatch.setattr(lock, "_TOUCHES_AWAITED", 3)
    run = Run(tmp_path)
    run.save(1)
    assert run.restore() == 1


@pytest.mark.parametrize(
    "moment", [(manifest, "read_manifest"), (restoring, "_open"), (restoring, "_load")]
)
def test_a_reader_takes_the_next_checkpoint_if_its_own_is_pruned(tmp_path, monkeypatch, moment):
    writer, original = Run(tmp_path), getattr(*moment)
    writer.save(1)

    def after_a_save(*args):
        monkeypatch.setattr(*moment, original)
        writer.save(2)
        return original(*args)

    monkeypatch.setattr(*moment, after_a_save)
    assert Run(tmp_path).restore() == 2
