"""torchcrew submit, from the job's id to a preempted run that ends as if it had never stopped."""

import json
import signal

import pytest

from tests.cluster.login import PROBE, SLEEPER, facts, hosts_of, submitted
from tests.support.commands import wait_for

BOTH = pytest.mark.parametrize("scheduler", ["slurm", "pbs"])

TRAIN = """
import hashlib, os, pathlib, sys, time
import torch
from torch.utils.data import DataLoader, TensorDataset
import torchcrew as tc

tc.setup(seed=0)
layers = torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 2)
model = tc.wrap_model(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.randn(80, 8), torch.randint(2, (80,)))
loader = tc.shard(DataLoader(data, batch_size=4, shuffle=True, num_workers=1))
checkpointer = tc.Checkpointer(sys.argv[1], model=model, optimizer=optimizer, loader=loader)
step = checkpointer.restore()
tc.log(f"starting at step {step} on", *tc.all_gather(os.uname().nodename))
for epoch in loader.epochs(3):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        step += 1
        if str(step) in sys.argv[2:]:
            tc.log(f"waiting at step {step}")
            while True:
                time.sleep(0.05)
                checkpointer.autosave(step)
        checkpointer.autosave(step)
weights = b"".join(each.numpy().tobytes() for each in tc.full_state_dict(model).values())
tc.log("weights:", hashlib.sha256(weights).hexdigest())
"""
# It takes its time to save, and says so if it was given that time.
SAVING = """
trap 'trap "" TERM USR1; sleep 2; echo "saved on $(uname -n)"; exit 0' TERM USR1
echo up
while :; do sleep 600 & wait; done
"""


@BOTH
def test_it_prints_the_id_and_the_log(login, scheduler):
    options = [f"--scheduler={scheduler}", "--nnodes=2", "-o", "ntasks-per-node=2"]
    job, log = submitted(login, *options, "--setup", "export LOADED=yes", *PROBE, "--wait")
    wait_for(lambda: len(facts(login.read(log))) == 4, "the job's output")
    login.assert_nothing_is_left()
    assert log == f"{login.cwd}/probe-{job.partition('.')[0]}.log"
    assert hosts_of(login.read(log)) == ["node1", "node1", "node2", "node2"]
    for fact in facts(login.read(log)):
        assert (fact["argv"], fact["env"]["LOADED"]) == (["--wait"], "yes")


@BOTH
def test_wait_follows_the_output_and_returns_the_culprits_status(login, scheduler):
    script = (
        'echo "rank $RANK on $(uname -n)"; until [ -e go ]; do sleep 0.1; done; exit $((RANK * 3))'
    )
    waiting = login.start(
        "submit", f"--scheduler={scheduler}", "--wait", "--nnodes=2", "sh", "-c", script
    )
    waiting.expect("rank 0 on node1")
    waiting.expect("rank 1 on node2")
    login.write("go", "")
    assert waiting.wait() == 3
    assert "Root cause: rank 1 on node2 exited with status 3" in waiting.out
    [log] = login.folder.glob("sh-*.log")
    assert f"log: {log}" in waiting.err and log.read_text() == waiting.out


@pytest.mark.long
@BOTH
def test_a_percent_sign_in_the_folder_is_no_field_of_the_log(login, scheduler):
    login.cwd = login.folder / "my%20job%x"
    login.cwd.mkdir()
    assert login.run("submit", f"--scheduler={scheduler}", "--wait", "echo", "hi").stdout == "hi\n"


def test_ctrl_c_during_the_wait_leaves_the_job_running(login, cluster):
    waiting = login.start("submit", "--wait", *SLEEPER)
    waiting.expect("up on node1")
    waiting.process.send_signal(signal.SIGINT)
    [job] = cluster.jobs()
    assert waiting.wait() == 130 and f"end it with: scancel {job}" in waiting.err


@pytest.mark.parametrize(
    ("scheduler", "ending"),
    [
        ("slurm", "scancel"),
        ("slurm", "scancel --signal=USR1 --batch"),
        ("slurm", "scancel --signal=USR1 --full"),
        ("slurm", "scancel --signal=USR1"),
        ("pbs", "qdel"),
        ("pbs", "qsig -s USR1"),
    ],
)
def test_every_host_hears_the_schedulers_signal_and_has_time_to_save(login, scheduler, ending):
    job, log = submitted(login, f"--scheduler={scheduler}", "--nnodes=2", "sh", "-c", SAVING)
    wait_for(lambda: login.read(log).count("up\n") == 2, "the ranks to start")
    login.execute([*ending.split(), job])
    login.assert_nothing_is_left()
    text = login.read(log)
    assert "saved on node1" in text and "saved on node2" in text, text
    assert "Root cause" not in text


def test_the_warning_before_the_time_limit_is_requested(login):
    assert "--signal=B:USR1@120" in login.run("submit", "--dry-run", "probe.py").stdout


@pytest.mark.timeout(400)
def test_a_preempted_job_returns_and_ends_with_the_weights_of_one_that_was_not(login):
    login.write("train.py", TRAIN)
    submit = ["submit", "--wait", "--nnodes=2", "--setup", "export OMP_NUM_THREADS=1", "train.py"]
    undisturbed = login.run(*submit, "undisturbed").stdout.splitlines()
    assert undisturbed[0] == "starting at step 0 on node1 node2"

    waiting = login.start(*submit, "preempted", 13, 24)
    waiting.expect("waiting at step 13", timeout=120)
    job = waiting.err.split()[1]
    login.execute(["scancel", "--batch", "--signal=USR1", job])  # As --signal=B:USR1 sends it.
    waiting.expect("waiting at step 24", timeout=120)
    login.execute(["scontrol", "requeue", job])  # As preemption does: SIGTERM to every process.
    assert waiting.wait(120) == 0, waiting.out + waiting.err

    lines = waiting.out.splitlines()
    starts = [line for line in lines if line.startswith("starting")]
    assert starts == [f"starting at step {step} on node1 node2" for step in (0, 13, 24)]
    assert lines[-1] == undisturbed[-1] and lines[-1].startswith("weights: ")
    assert "Root cause" not in waiting.out
    login.assert_nothing_is_left()


def test_a_pbs_job_that_saves_at_its_warning_returns_and_finishes(login):
    login.write("train.py", TRAIN)
    waiting = login.start("submit", "--scheduler=pbs", "--wait", "train.py", "saves", 13)
    waiting.expect("waiting at step 13", timeout=120)
    login.execute(["qsig", "-s", "USR1", waiting.err.split()[1]])
    assert waiting.wait(120) == 0, waiting.out + waiting.err
    assert "starting at step 13" in waiting.out and "weights: " in waiting.out


def test_a_batch_script_of_the_users_own_saves_fails_and_is_not_requeued(login, cluster):
    login.write("train.py", TRAIN)
    login.write(
        "own.sbatch",
        """
        #!/bin/bash
        #SBATCH --nodes=2 --requeue --signal=B:USR1@120 --output=own.log
        export OMP_NUM_THREADS=1
        exec torchcrew launch train.py saves 13
        """,
    )
    job = login.execute(["sbatch", "--parsable", "own.sbatch"]).stdout.strip()
    after = [f"--dependency=afterok:{job}", "--kill-on-invalid-dep=yes", "--wrap=touch evaluated"]
    login.execute(["sbatch", *after], check=True)
    wait_for(lambda: "waiting at step 13" in login.read("own.log"), "step 13", 120)
    login.execute(["scancel", "--batch", "--signal=USR1", job])
    wait_for(lambda: not cluster.jobs(), "both jobs to end")
    shown, log = login.execute(["scontrol", "show", "job", job]).stdout, login.read("own.log")
    assert "ExitCode=138:0" in shown and "Restarts=0" in shown, shown + log
    assert "saved step 13" in log and "submit the same job" in log
    assert not (login.folder / "evaluated").exists()


@pytest.mark.parametrize("whom", ["--batch", "--full"])
def test_the_warning_kills_neither_a_setup_line_nor_a_script_without_a_handler(login, whom):
    login.write(
        "plain.py",
        """
        import os, time
        print("up")
        while not os.path.exists("enough"): time.sleep(0.05)
        print("done")
        """,
    )
    setup = "echo loading; until [ -e loaded ]; do sleep 0.1; done"
    waiting = login.start("submit", "--wait", "--nnodes=2", "--setup", setup, "plain.py")
    waiting.expect("loading")
    job = waiting.err.split()[1]
    login.execute(["scancel", "--batch", "--signal=USR1", job])
    login.write("loaded", "")
    waiting.expect("up\n", 2, timeout=120)
    login.execute(["scancel", whom, "--signal=USR1", job])
    waiting.expect("has no handler")
    login.write("enough", "")
    assert (waiting.wait(), waiting.out.count("done")) == (0, 2), waiting.out


@BOTH
def test_a_job_is_followed_read_and_stopped_by_its_id(login, scheduler):
    code = "import time\nprint('training')\nwhile True: time.sleep(0.05)"
    options = f"--scheduler={scheduler}", "--nnodes=2", "--no-fork"
    job, log = submitted(login, *options, "python", "-c", code)
    wait_for(lambda: login.read(log).count("training") == 2, "the ranks")
    (run,) = json.loads(login.run("runs", job, "--json").stdout)
    assert (run["state"], run["hosts"], run["job_id"]) == ("running", ["node1", "node2"], job)
    assert "Ranks 0-1 are at" in login.run("stacks", run["id"]).stdout
    assert login.run("logs", run["id"]).stdout.count("training") == 2
    login.run("stop", run["id"])
    (run,) = json.loads(login.run("runs", run["id"], "--json").stdout)
    assert (run["state"], run["status"]) == ("stopped", 143)
    login.assert_nothing_is_left()
