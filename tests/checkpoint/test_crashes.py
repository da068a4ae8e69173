"""A crash loses at most one step: faults at every point of a step, and what the report says."""

import re
import sys
from dataclasses import replace

import pytest
import torch

import torchcrew as tc
from tests.checkpoint.crashes import POINTS, Case, Net, check_faults, crash, safe_step, train
from tests.support.commands import TORCHRUN
from tests.support.models import error_of
from tests.support.ranks import on_ranks

SOME_POINTS = "evaluation", "forward", "late_backward", "after_step"  # Where a launch is slow.
RUNS = [
    *((Case(1, fused=seed % 2 == 0), POINTS) for seed in range(8)),
    (Case(1, fused=True, width=512), POINTS),
    (Case(2), POINTS),
    (Case(2, fused=True), POINTS),
    (Case(2, fused=True, width=512), POINTS),
    (Case(3, "torch"), POINTS),
    (Case(2, "zero"), POINTS),
    (Case(2, "fsdp", fused=True), POINTS),
    (Case(3, "fsdp", width=512), SOME_POINTS),
    (Case(4, "hsdp", fused=True), SOME_POINTS),
]
assert sum(len(points) for _, points in RUNS) >= 200
SAMPLE = 0, 10, 15


@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=[pytest.mark.long] * (n not in SAMPLE)) for n in range(len(RUNS))],
)
def test_a_fault_at_every_point_of_a_step(seed, tmp_path):
    setup, points = RUNS[seed]
    check_faults(setup, seed, tmp_path, points=points)


@pytest.mark.parametrize(
    "case",
    [
        Case(2, point="forward", rank=0, step=7, kill=True),
        Case(3, "torch", point="backward", rank=2, step=7, kill=True),
        Case(2, width=512, point="loading", rank=1, step=3, kill=True),
        Case(4, "hsdp", fused=True, point="forward", rank=1, step=3, kill=True),
    ],
    ids=["first", "last", "large", "hsdp"],
)
def test_a_replica_saves_for_a_killed_rank(case, tmp_path, capfd):
    report = crash(case, tmp_path / "killed")
    assert safe_step(report) == case.step
    assert report.endswith(f"A resume is inexact: the random state of rank {case.rank} is lost.")
    crash(replace(case, kill=False), tmp_path / "raised")
    saved = []
    for name in "killed", "raised":
        model = Net(case.width, None)
        assert tc.Checkpointer(tmp_path / name, model=model).restore() == case.step
        saved.append(dict(model.named_parameters()))
    torch.testing.assert_close(*saved, rtol=0, atol=0)
    capfd.readouterr()
    results = on_ranks(case.size, train, case.sound, tmp_path / "killed")
    assert "so the resume is inexact" in capfd.readouterr().err
    assert {(restored, len(ending[1])) for restored, ending in results} == {(case.step, 8)}


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(2, "fsdp", rank=1), "a shard of model.stem.weight was lost with rank 1"),
        (Case(2, "zero", rank=1), "a part of the optimizer's state was lost with rank 1"),
        (Case(1), "no rank was left to save"),
    ],
    ids=["fsdp", "zero", "alone"],
)
def test_the_report_says_why_a_kill_has_lost_steps(case, reason, tmp_path):
    report = crash(replace(case, point="forward", step=3, kill=True), tmp_path)
    assert report.splitlines()[-1] == f"No step could be saved in {tmp_path}: {reason}."
    assert not list(tmp_path.glob("step-*"))


SCRIPT = """
import hashlib, os, shutil, sys, time
import torch
import torchcrew as tc
from torchcrew.checkpoint.crash import save as crash_save

def main(directory, fault):
    tc.setup(seed=0)
    layers = torch.nn.Linear(80, 80), torch.nn.Dropout(0.2), torch.nn.Linear(80, 1)
    model = tc.wrap_model(torch.nn.Sequential(*layers))
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.GradScaler("cpu", 4, 2, 0.5, 2)
    checkpointer = tc.Checkpointer(directory, model=model, optimizer=optimizer, scaler=scaler)
    start = checkpointer.restore()
    tc.log("from", start, flush=True)
    for step in range(start + 1, 10):
        scaler.scale(model(torch.randn(4, 80) + tc.get_rank()).square().mean()).backward()
        if step % 2 == 0:  # So an odd step's state holds gradients.
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        checkpointer.autosave(step)
        if step in (3, 6) and tc.get_rank() == tc.get_world_size() - 1:
            exec(fault)
    weights = b"".join(each.numpy().tobytes() for each in tc.full_state_dict(model).values())
    tc.log("weights", hashlib.sha256(weights).hexdigest(), scaler.get_scale())

main(*sys.argv[1:])
"""


def test_restarts_go_on_from_the_step_of_each_failure(warm):
    warm.write("train.py", SCRIPT)
    whole = warm.run("run", "train.py", "whole", "pass").stdout
    done = warm.run("run", "--max-restarts", 2, "train.py", "out", "1 / 0")
    assert re.findall(r"from (\d+)", done.stdout) == ["0", "3", "6"]
    assert re.findall(r"safe at step (\d+), saved at the failure", done.stderr) == ["3", "6"]
    assert re.findall("weights.*", done.stdout) == [re.search("weights.*", whole)[0]]


@pytest.mark.parametrize(
    ("fault", "status", "last"),
    [
        ("sys.exit(7)", 7, "The run is safe at step 3, saved at the failure"),
        (
            "shutil.rmtree(directory, True); open(directory, 'w'); sys.exit(7)",
            7,
            "No step .*File exists",
        ),
        (
            "os.fsync = lambda _: time.sleep(600); 1 / 0",
            1,
            "No step could be saved in .*: the ranks did not finish saving in time",
        ),
    ],
    ids=["exit", "no folder", "disk hangs"],
)
def test_a_save_leaves_the_failure_and_its_status_as_they_are(warm, fault, status, last):
    hurry = "crash_save.LEAST_SECONDS = 2\n" if "sleep" in fault else ""
    warm.write("train.py", SCRIPT.replace("def main", hurry + "def main"))
    report = warm.run("run", "train.py", "out", fault, status=status).stderr
    assert "Root cause: rank 1" in report
    assert re.match(last, report.splitlines()[-1]), report
    assert bool(list(warm.folder.glob("out/step-*"))) == ("safe" in last)


@pytest.mark.parametrize(
    ("launcher", "fault", "text"),
    [
        ([sys.executable], "1 / 0", "ZeroDivisionError"),
        ([sys.executable], "sys.exit('no data')", "no data"),
        ([*TORCHRUN, "--standalone", "--nproc-per-node=2"], "1 / 0", "ZeroDivisionError"),
        pytest.param(
            [*TORCHRUN, "--standalone", "--nproc-per-node=2"],
            "sys.exit(5)",
            "ChildFailedError",
            marks=pytest.mark.long,
        ),
    ],
    ids=["python", "python, exit", "torchrun", "torchrun, exit"],
)
def test_it_saves_without_our_launcher(work, launcher, fault, text):
    work.write("train.py", SCRIPT)
    done = work.execute([*launcher, "train.py", "out", fault])
    assert (done.returncode, text in done.stderr) == (1, True)
    assert done.stderr.count("The run is safe at step 3, saved at the failure") == 1, done.stderr
    assert [path.name for path in work.folder.glob("out/step-*")] == ["step-00000003"]


def _save_with_another_checkpointer(directory):
    model = torch.nn.Linear(2, 2)
    checkpointer = tc.Checkpointer(directory, model=model)
    checkpointer.autosave(1)
    tc.Checkpointer(directory, model=model).save(2)
    raise KeyError


def test_the_last_call_does_not_take_the_place_of_a_later_save(tmp_path):
    with pytest.raises(tc.RunFailed, match="safe at step 2, in "):
        on_ranks(1, _save_with_another_checkpointer, tmp_path)
    assert tc.Checkpointer(tmp_path, model=torch.nn.Linear(2, 2)).restore() == 2


def _train_briefly(directory, late=False, batches=4):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = tc.shard(torch.utils.data.DataLoader(torch.ones(batches * tc.get_world_size(), 2)))
    checkpointer = tc.Checkpointer(directory, model=model, scheduler=scheduler, loader=loader)
    for step, _ in enumerate((x for _ in loader.epochs(4 // batches) for x in loader), 1):
        optimizer.step()
        if not late:
            scheduler.step()
        checkpointer.autosave(step)
        if late:
            scheduler.step()
        if step == 3:
            checkpointer.save(step)


def _fail_after_two_trainings(folder):
    _train_briefly(folder / "first")
    _train_briefly(folder / "second")
    tc.barrier()  # Or one rank may still hold its Checkpointer as the other fails.
    raise KeyError


def test_the_report_names_the_safe_step_of_a_checkpointer_that_is_gone(tmp_path):
    with pytest.raises(tc.RunFailed) as caught:
        on_ranks(2, _fail_after_two_trainings, tmp_path)
    assert [line for line in str(caught.value).splitlines() if "safe at" in line] == [
        f"The run is safe at step 3, in {tmp_path / 'second'}. No later step could be saved: "
        "the script no longer held its Checkpointer."
    ]


def test_a_call_before_the_schedulers_step_is_refused(tmp_path):
    (error,) = on_ranks(1, error_of, _train_briefly, tmp_path / "late", True)
    assert "autosave is called before scheduler.step()" in error
    on_ranks(1, _train_briefly, tmp_path / "each epoch", True, 1)


def _evaluate_within_the_epoch(directory, fails=False, first=False):
    tc.seed_everything(0)
    model = tc.wrap_model(torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader, val = (tc.shard(torch.utils.data.DataLoader(torch.randn(n, 4))) for n in (8, 4))
    state = {"model": model, "optimizer": optimizer, "loader": loader, "val": val}
    checkpointer = tc.Checkpointer(directory, **state)
    start = step = checkpointer.restore()

    def evaluate():
        model.eval()
        with torch.no_grad():
            for x in val:
                model(x)
        model.train()

    if first:
        evaluate()
    for _ in loader.epochs(2):
        for x in loader:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            checkpointer.autosave(step := step + 1)
            if step % 2 == 0:
                evaluate()
                assert not fails
    return start, tc.unwrap(model)[0].weight.tolist()


@pytest.mark.parametrize("first", [False, True], ids=["skipped", "repeated"])
def test_a_resume_is_exact_after_a_failed_evaluation_within_an_epoch(first, tmp_path):
    ((_, weights), _) = on_ranks(2, _evaluate_within_the_epoch, tmp_path / "whole")
    with pytest.raises(tc.RunFailed, match="safe at step 2, saved at the failure"):
        on_ranks(2, _evaluate_within_the_epoch, tmp_path / "run", True)
    resumed = on_ranks(2, _evaluate_within_the_epoch, tmp_path / "run", False, first)
    assert resumed == [(2, weights)] * 2
