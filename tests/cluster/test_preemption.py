"""A job that is preempted, suspended or warned keeps its work, and only it comes back."""

import time

import pytest

from tests.cluster.login import SLEEPER, submitted
from tests.support.commands import wait_for

# Its save lasts until the file `written` appears.
SLOW_SAVE = """
trap 'trap "" TERM; echo saving; until [ -e written ]; do sleep 0.1; done; echo saved; exit' TERM
echo up
while :; do sleep 600 & wait; done
"""
# Its first run stops early, as should_stop() would have it, with no import of torch.
STOPS_ONCE = """
import os, pathlib, signal, time
from torchcrew.runtime import activity
runs = pathlib.Path("runs" + os.environ.get("SLURM_ARRAY_TASK_ID", ""))
with runs.open("a") as file:
    file.write(".")
print("run", len(runs.read_text()), os.environ.get("TOKEN"))
if runs.read_text() == "." and runs.name in ("runs", "runs2"):
    while runs.name == "runs2" and not os.path.exists("go"):
        time.sleep(0.1)
    activity.stop_signal = signal.SIGUSR1
"""


@pytest.mark.parametrize("hosts", [pytest.param(1, marks=pytest.mark.each_slurm), 2])
def test_the_ranks_hear_when_a_grace_time_begins_and_may_use_it(login, hosts):
    options = [f"--nnodes={hosts}", "--shutdown-timeout=2", "-o", "partition=low"]
    _, log = submitted(login, *options, "-o", "requeue=false", "sh", "-c", SLOW_SAVE)
    wait_for(lambda: login.read(log).count("up\n") == hosts, "the ranks to start")
    wait_for(lambda: login.execute(["squeue", "-hs"]).stdout.count(".0 "), "the job's step")
    login.execute(["sbatch", "-N2", "--exclusive", "--output=/dev/null", "--wrap=true"])
    wait_for(lambda: login.read(log).count("saving\n") == hosts, "the ranks to be told")
    time.sleep(3)
    login.write("written", "")
    login.assert_nothing_is_left()
    assert login.read(log).count("saved\n") == hosts, login.read(log)
    assert "the job received SIGTERM" in login.read(log)


@pytest.mark.long
def test_a_signal_after_which_slurm_will_not_end_the_job_gives_only_the_usual_time(login):
    job, log = submitted(login, "--nnodes=2", "--shutdown-timeout=1", "sh", "-c", SLOW_SAVE)
    wait_for(lambda: login.read(log).count("up\n") == 2, "the ranks to start")
    login.execute(["scancel", "--signal=TERM", job])
    login.assert_nothing_is_left()
    assert "saving" in login.read(log) and "saved" not in login.read(log)


def test_the_last_task_of_an_array_returns_alone(login):
    login.write("train.py", STOPS_ONCE)
    job, _ = submitted(login, "-o", "array=1-2", "--no-fork", "train.py")

    def state(task):
        return login.execute(["scontrol", "-o", "show", "job", f"{job}_{task}"]).stdout

    wait_for(lambda: "JobState=COMPLETED" in state(1), "the first task to end")
    login.write("go", "")
    wait_for(lambda: "Restarts=1" in state(2), "the last task to be requeued")
    assert "Restarts=0" in state(1) and "JobState=COMPLETED" in state(1)


def test_a_pbs_run_goes_on_as_a_new_job_with_the_same_log_and_environment(login):
    login.write("train.py", STOPS_ONCE)
    words = ["submit", "--scheduler=pbs", "--wait", "--no-fork", "train.py"]
    done = login.run(*words, env={"TOKEN": "s3cret"})
    runs = [line for line in done.stdout.splitlines() if line.startswith("run ")]
    assert runs == ["run 1 s3cret", "run 2 s3cret"] and "goes on as job 2.login" in done.stdout
    assert login.read("train-1.log") == done.stdout
    assert not list(login.folder.glob(".*.status"))


@pytest.mark.long
def test_a_pbs_site_that_takes_no_job_from_its_nodes_says_how_to_go_on(login):
    (login.pbs.home / "only-login-submits").touch()
    login.write("train.py", STOPS_ONCE)
    done = login.run("submit", "--scheduler=pbs", "--wait", "--no-fork", "train.py", status=138)
    assert "Bad UID" in done.stdout and "run the same torchcrew submit again" in done.stdout


def test_pbs_suspends_and_resumes_every_process_of_a_job(login):
    job, log = submitted(login, "--scheduler=pbs", "--nnodes=2", *SLEEPER)
    wait_for(lambda: login.read(log).count("up on") == 2, "the ranks to start")

    def states():
        names = ("sleep", "torchcrew-hub", "torchcrew-agent", "torchcrew-tmpl")
        ours = [each for host in ("node1", "node2") for n in names for each in login.named(n, host)]
        return [each.status() == "stopped" for each in ours]

    wait_for(lambda: len(states()) == 7, "every process to start")
    login.pbs.suspend(job)
    wait_for(lambda: states() == [True] * 7, "every process to stop")
    login.pbs.suspend(job, False)
    wait_for(lambda: states() == [False] * 7, "every process to go on")


@pytest.mark.long
def test_a_pbs_job_that_is_exiting_counts_as_stopped(login):
    login.run("serve", "--scheduler=pbs", "--no-fork", *SLEEPER)
    (login.pbs.home / "slow-copy").touch()
    login.run("stop")
    assert not (login.folder / ".torchcrew/job.json").exists()
