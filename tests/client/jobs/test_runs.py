"""torchcrew runs, and status, logs, stop and stacks with a run's id."""

import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import time

import pytest

from tests.client.workplace import program
from tests.support.commands import TORCHCREW, wait_for
from torchcrew.client.jobs import runs
from torchcrew.schedulers import batch, pbs
from torchcrew.schedulers.request import BatchState
from torchcrew.system import git, run_records
from torchcrew.system.run_records import HubAddress, Process, RunRecord

FIXTURES = os.path.join(os.path.dirname(__file__), "fixtures")
TRAINING = """
import os, signal, sys, time
def save(*_):
    open("saved" + os.environ["RANK"], "w").close()
    sys.exit()
signal.signal(signal.SIGTERM, save)
print("training")
while True:
    time.sleep(0.05)
"""


@pytest.fixture(autouse=True)
def records(tmp_path_factory, monkeypatch):
    state = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    return state / "torchcrew" / "runs"


def listed(place, *words, **options):
    return json.loads(place.run("runs", *words, "--json", **options).stdout)


def commit(place):
    """Returns the new commit."""
    for words in ("init -q", "add .", "-c user.name=A -c user.email=a@b.c commit -qm x"):
        assert place.execute(["git", *words.split()]).returncode == 0
    return place.execute(["git", "rev-parse", "HEAD"]).stdout.strip()


def training(place, *command, args=()):
    """A live run, and its id."""
    place.write("train.py", TRAINING)
    run = place.start(*command, "-n", 2, "train.py", *args)
    run.expect("training", 2)
    return run, wait_for(lambda: listed(place), "the record")[0]["id"]


def test_runs_says_what_ran_and_why_it_ended_and_keeps_no_secret(work, records):
    work.write(
        "train.py", "import os, sys\nif sys.argv[1:]: raise ValueError(os.environ['DB_KEY'])"
    )
    head = commit(work)
    work.run("launch", "--no-fork", "train.py")
    work.write("notes.py", "")
    env = {"DB_KEY": "k3y-of-the-database", "PLAIN": "an-ordinary-value"}
    arguments = "--api-key", "hunter2hunter2", "--lr", "3"
    words = "launch", "--no-fork", "-n", 2, "--max-restarts", 1, "train.py", *arguments
    work.run(*words, env=env, status=1)

    failed, finished = listed(work)
    assert (finished["command"], finished["status"], finished["report"]) == (["train.py"], 0, None)
    assert (finished["commit"], finished["dirty"], finished["world_size"]) == (head, False, 1)
    assert failed["command"] == ["train.py", "--api-key", "[hidden]", "--lr", "3"]
    assert (failed["state"], failed["dirty"], failed["world_size"]) == ("failed", True, 2)
    assert [attempt["status"] for attempt in failed["attempts"]] == [1, 1]
    assert failed["report"].startswith("Root cause: rank ")
    assert "raised ValueError: [hidden]" in work.run("runs").stdout
    assert failed["report"] in work.run("runs", failed["id"][:6]).stdout
    assert "state:   finished" in work.run("status", finished["id"], status=1).stdout
    assert "no run has the id" in work.run("runs", "../x", status=2).stderr

    stored = "".join(path.read_text() for path in records.iterdir())
    assert not [secret for secret in (*env.values(), arguments[1]) if secret in stored]
    assert {stat.S_IMODE(path.stat().st_mode) for path in records.iterdir()} == {0o600}
    assert stat.S_IMODE(records.stat().st_mode) == 0o700


def test_a_live_launch_is_shown_read_and_stopped_by_its_id(work):
    run, run_id = training(work, "launch", "--no-fork", args=["--token", "made-up"])
    assert run_id in work.run("status").stdout
    assert "train.py --token '[hidden]'" in work.run("top", "--once", run_id).stdout
    assert run_id in work.run("stop", status=2).stdout
    assert "state:   running" in work.run("status", run_id).stdout
    assert work.run("logs", run_id).stdout == "training\n" * 2
    assert "Ranks 0-1 are at" in work.run("stacks", run_id).stdout

    work.run("stop", run_id)
    assert sorted(path.name for path in work.folder.glob("saved*")) == ["saved0", "saved1"]
    (ended,) = listed(work)
    assert (ended["state"], ended["status"], run.wait()) == ("stopped", 143, 143)
    assert "torchcrew stop" in ended["report"]
    assert "had already ended" in work.run("stop", run_id).stderr
    assert "has ended" in work.run("logs", run_id, status=1).stderr


def test_stopping_a_served_run_leaves_its_job(warm):
    run, run_id = training(warm, "run")
    assert "Ranks 0-1 are at" in warm.run("stacks", run_id).stdout
    warm.run("stop", run_id)
    assert run.wait() == 143
    assert "state:  ready" in warm.run("status").stdout


def test_an_old_id_does_not_reach_the_run_that_a_served_job_has_now(warm, records):
    warm.run("run", "-n", 1, warm.write("quick.py", "").name)
    (old,) = run_records.read_all()
    old.launcher, old.ended, old.status = Process("elsewhere", 1, "long ago"), None, None
    run_records.write(old)  # As a launcher leaves it whose host goes down.
    run, run_id = training(warm, "run")
    for command in ("stop", "logs", "stacks"):
        assert f"latest run is {run_id}" in warm.run(command, old.id, status=1).stderr
    run.process.send_signal(signal.SIGINT)
    assert run.wait() == 130


def test_a_killed_launch_is_lost_and_not_running(work):
    run, _ = training(work, "launch", "--no-fork")
    run.process.kill()
    wait_for(lambda: not work.processes(), "the end")
    (lost,) = listed(work)
    assert (lost["state"], lost["status"]) == ("lost", None)
    assert "killed" in lost["report"]


def test_a_launcher_lives_only_if_it_is_the_same_process_or_gives_signs_of_life(work, records):
    this, hub = Process.this(), HubAddress("hub", "far", "/tmp")
    launchers = {
        "same": this,
        "rebooted": Process(socket.gethostname(), this.pid, "another boot"),
        "far": Process("far", 1, ""),
        "silent": Process("far", 1, ""),
    }
    for name, each in launchers.items():
        record = RunRecord(id=name, command=["a"], cwd="/", started=0, launcher=each, hub=hub)
        run_records.write(record)
    os.utime(records / "silent.json", (0, 0))
    states = {run["id"]: run["state"] for run in listed(work)}
    assert states == {"same": "running", "rebooted": "lost", "far": "running", "silent": "unknown"}


def test_a_run_needs_no_record_to_run_and_to_be_stopped(work, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(work.write("no-folder", "")))
    run, run_id = training(work, "launch", "--no-fork")
    work.run("stop", run_id)
    assert run.wait() == 143
    assert "Traceback" not in run.err


def test_a_full_disk_stops_no_run_and_leaves_no_draft(work, records):
    launch = [*TORCHCREW, "launch", "--no-fork", "python", "-c", "print('done')"]
    done = work.execute(["sh", "-c", 'ulimit -f 0; exec "$@"', "sh", *launch])
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")
    assert not list(records.iterdir())


def test_old_records_are_pruned_but_not_a_queued_jobs(records):
    count = run_records.MOST_KEPT + 60
    for number in range(count):
        launcher = Process("far", 1, "") if number else None
        record = RunRecord(id=str(number), command=[], cwd="", started=number, launcher=launcher)
        run_records.write(record)
        os.utime(records / f"{number}.json", (0, time.time() - count + number))
    run_records.prune()
    assert [int(each.id) for each in run_records.read_all()] == [*range(count - 1, 59, -1), 0]


def test_a_stored_record_opens_and_damaged_or_later_ones_are_left_out(work, records):
    records.mkdir(parents=True)
    stored = shutil.copy(f"{FIXTURES}/run-version1.json", records / "3f9c2a71be.json")
    later = {**json.loads(stored.read_text()), "version": run_records.VERSION + 1}
    for name, text in {"later": json.dumps(later), "empty": "", "torn": '{"id": "'}.items():
        (records / f"{name}.json").write_text(text)
    (run,) = listed(work)
    assert (run["id"], run["state"], run["world_size"]) == ("3f9c2a71be", "failed", 2)


def test_a_submitted_job_is_one_run_from_the_queue_to_its_end(work):
    program(work, "sbatch", "cat > script; echo 77")
    program(work, "squeue", "cat state")
    scancel = program(work, "scancel", "echo 'CANCELLED|a|None' > state")
    env = {"PATH": f"{scancel.parent}:{os.environ['PATH']}"}
    work.write("train.py", "raise SystemExit(3)")
    for _ in range(2):
        work.write("state", "PENDING||Priority")
        work.run("submit", "--scheduler", "slurm", "--no-fork", "train.py", env=env)
    second, first = listed(work, env=env)
    assert (second["state"], second["job_id"], second["command"]) == ("queued", "77", ["train.py"])

    with open(second["log"], "w") as log:
        work.execute(["bash", "script"], capture_output=False, stderr=log)
    assert "exited with status 3" in work.run("logs", "77", env=env).stdout
    work.run("stop", first["id"], env=env)
    states = [(run["id"], run["state"], run["status"]) for run in listed(work, env=env)]
    assert states == [(second["id"], "failed", 3), (first["id"], "ended", None)]


def test_a_job_that_starts_before_sbatch_has_answered_keeps_its_id(work):
    start = "cat > script; bash script > out 2>&1 < /dev/null &"
    sbatch = program(work, "sbatch", f"{start} until [ -e up ]; do sleep 0.05; done; echo 77")
    program(work, "squeue", "echo 'RUNNING|a|None'")
    env = {"PATH": f"{sbatch.parent}:{os.environ['PATH']}"}
    script = "touch up; until [ -e finish ]; do sleep 0.05; done"
    work.run("submit", "--scheduler", "slurm", "-n", "1", "sh", "-c", script, env=env)
    work.write("finish", "")
    wait_for(lambda: listed(work, env=env)[0]["state"] == "finished", "the run's end")
    assert [run["job_id"] for run in listed(work, env=env)] == ["77"]


@pytest.mark.parametrize(
    ("change", "dirty"),
    [
        ("mkdir out; touch out/loss.csv result.txt", False),
        ("echo >> config.yaml", True),
        ("git mv config.yaml other.yaml", True),
        ("touch model.py", True),
        ("mkdir layers; touch layers/attention.py", True),
        ("mkdir new; touch new/train.py", True),
    ],
)
def test_a_runs_own_output_does_not_make_the_tree_dirty(work, change, dirty):
    work.write("config.yaml", "lr: 1")
    assert git.revision("new/train.py", str(work.folder)) == (None, None)
    head = commit(work)
    subprocess.run(change, shell=True, cwd=work.folder, check=True, timeout=60)
    assert git.revision("new/train.py", str(work.folder)) == (head, dirty)


def test_a_historys_report_says_how_its_run_ended_and_that_the_tree_was_dirty(warm):
    warm.write("train.py", "")
    head = commit(warm)
    source = """
        import os, torchcrew as tc
        rank, history = tc.setup(), tc.History("out")
        history.update({"loss": 1.0})
        history.flush()
        if rank == 1:
            os.kill(os.getpid(), 9)
        tc.barrier()
        """
    warm.run("run", warm.write("train.py", source), status=137)
    text = " ".join(warm.run("report", "out").stdout.split())
    assert f"ended early: rank 1 on {socket.gethostname()} was killed by SIGKILL" in text
    assert f"{head[:7]} (dirty)" in text


@pytest.mark.parametrize("homes", [1, pytest.param(2, marks=pytest.mark.long)])
def test_launchers_that_join_keep_one_record_in_each_home(work, homes):
    work.write("train.py", TRAINING)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = (
            "--nnodes",
            2,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            free.getsockname()[1],
        )
    envs = [{"XDG_STATE_HOME": work.folder / f"home{node % homes}"} for node in range(2)]
    launchers = [
        work.start("launch", "--no-fork", *meeting, "--node-rank", node, "train.py", env=env)
        for node, env in enumerate(envs)
    ]
    for run in launchers:
        run.expect("training")

    def recorded():
        return [run for run in listed(work, env=envs[1]) if run["cwd"]]

    wait_for(lambda: [run["world_size"] for run in recorded()] == [2], "one record")
    run_id = recorded()[0]["id"]
    assert work.run("logs", run_id, env=envs[1]).stdout == "training\n"
    work.run("stop", run_id, env=envs[1])
    assert [run.wait() for run in launchers] == [143, 143]
    assert [(run["id"], run["state"]) for run in recorded()] == [(run_id, "stopped")]


def test_a_run_that_pbs_has_queued_again_is_found_and_stopped_as_its_next_job(work, monkeypatch):
    log = work.write("log", "torchcrew: after 7.head, the run goes on as job 9.head\n")
    record = RunRecord(id="abc", command=["a"], cwd="/", started=0, ended=1, status=138)
    record.scheduler, record.job_id, record.log, record.stopped = "pbs", "7.head", str(log), True
    run_records.write(record)
    jobs = {"7.head": BatchState("ended", "F"), "9.head": BatchState("waiting", "Q")}
    monkeypatch.setattr(pbs, "poll", jobs.get)
    monkeypatch.setattr(batch, "cancel", lambda _, job: jobs.update({job: jobs["7.head"]}))
    assert runs.find("7").state == runs.find("9").state == "queued"
    runs.stop(runs.find("9.head"))
    assert runs.find("7").state == "stopped"

    jobs["9.head"] = BatchState("waiting", "Q")
    runs.stop(runs.KnownRun(record, "running"))  # As it was seen just before it submitted the next.
    assert jobs["9.head"].phase == "ended"
