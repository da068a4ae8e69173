"""submit --snapshot on Slurm and PBS: through an edit, a requeue and an array."""

import json

import pytest

from tests.cluster.login import submitted
from tests.support.commands import wait_for

TRAIN = """
import sys, time, torch, torchcrew as tc, helper
tc.setup()
checkpointer = tc.Checkpointer("runs/a", model=tc.wrap_model(torch.nn.Linear(2, 2)))
step = checkpointer.restore()
tc.log("at step", step, *tc.all_gather(helper.VALUE + open("settings.txt").read()))
if not step:
    checkpointer.save(1)
    tc.log("saved")
    while True:
        time.sleep(0.05)
        checkpointer.autosave(2)
if tc.is_main():
    open("result.txt", "w").write("done")
"""


@pytest.mark.timeout(400)
def test_a_requeued_job_runs_the_same_code_and_resumes(login, cluster):
    login.write("train.py", TRAIN)
    login.write("helper.py", "VALUE = 'a'")
    login.write("settings.txt", "b")
    options = "--scheduler=slurm", "--snapshot", "--nnodes=2", "-o", "hold"
    job, log = submitted(login, *options, "train.py")
    for name in ("train.py", "helper.py", "settings.txt"):
        login.write(name, "edited")
    cluster.run(["scontrol", "release", job])
    wait_for(lambda: "saved" in login.read(log), "the first checkpoint", 120)
    assert (login.folder / "runs/a/step-00000001").is_dir()  # At once, not only at the end.
    cluster.run(["scancel", "--batch", "--signal=USR1", job])
    wait_for(lambda: login.read("result.txt"), "the second start to end", 120)
    assert "at step 0 ab ab" in login.read(log) and "at step 2 ab ab" in login.read(log)
    login.assert_nothing_is_left()


@pytest.mark.long
def test_the_tasks_of_an_array_share_an_output_folder(login):
    login.write("task.sh", "mkdir -p out; echo old > out/$SLURM_ARRAY_TASK_ID")
    submitted(login, "--scheduler=slurm", "--snapshot", "-o", "array=0-2", "sh", "task.sh")
    login.write("task.sh", "exit 1")
    login.assert_nothing_is_left(timeout=90)
    assert [login.read(f"out/{task}") for task in range(3)] == ["old\n"] * 3


@pytest.mark.long
@pytest.mark.timeout(400)
def test_under_pbs_the_snapshot_and_the_run_follow_the_job_to_its_next_id(login):
    login.write("train.py", TRAIN.replace('.write("done")', '.write("done")\ntime.sleep(600)'))
    login.write("helper.py", "VALUE = 'a'")
    login.write("settings.txt", "b")
    login.write("go", "")
    gate = "--setup", "until [ -e go ]; do sleep 0.1; done"
    job, log = submitted(login, "--scheduler=pbs", "--snapshot", "--nnodes=2", *gate, "train.py")
    for name in ("train.py", "helper.py", "settings.txt"):
        login.write(name, "edited")
    wait_for(lambda: "saved" in login.read(log), "the first checkpoint", 120)
    (login.folder / "go").unlink()
    login.execute(["qsig", "-s", "USR1", job])
    wait_for(lambda: "goes on as job 2.login" in login.read(log), "the next job", 120)
    for name in ("1", "2", "2.login"):
        run = json.loads(login.run("status", name, "--json").stdout)
        assert run["job_id"] == "2.login"
    login.write("go", "")
    wait_for(lambda: "at step 2 ab ab" in login.read(log), "the second start", 120)
    assert "at step 0 ab ab" in login.run("logs", "2").stdout
    wait_for(lambda: list(login.folder.glob(".torchcrew/**/result.txt")), "the result")
    login.run("stop", "1")
    login.assert_nothing_is_left()
    assert login.read("result.txt") == "done"
    assert [run["state"] for run in json.loads(login.run("runs", "--json").stdout)] == ["stopped"]
