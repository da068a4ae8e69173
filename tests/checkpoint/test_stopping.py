"""A stop is a save: real signals to a whole launch, its status, and what it tells the user."""

import os
import signal
import sys

import pexpect
import pytest

from tests.support.commands import TORCHCREW, TORCHRUN, wait_for

TRAIN = """
import hashlib, os, sys, time
import torch
from torch.utils.data import DataLoader, TensorDataset
import torchcrew as tc

out, last, *options = sys.argv[1:]
tc.setup(seed=0)
layers = torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 2)
model = tc.wrap_model(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.randn(8000, 8), torch.randint(2, (8000,)))
loader = tc.shard(DataLoader(data, 4, shuffle=True, num_workers=1, multiprocessing_context="fork"))
history = tc.History(out)
saver = tc.Checkpointer(f"{out}/saves", model=model, optimizer=optimizer, loader=loader)
step = saver.restore()
for x, y in loader:
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    step += 1
    history.update({"loss": loss}, step=step)
    if "should_stop" not in options:
        saver.autosave(step)
    elif tc.should_stop():
        saver.save(step)
        sys.exit()
    if step == int(last):
        break
    if step == 3:
        history.flush()
    if step == 5 and "crash" in options and tc.get_rank() == 1:
        {}["val_acc"]
    if step == 3 and "evaluate" in options:
        sys.modules["torchcrew.runtime.preemption"]._CTRL_C_SECONDS = 2
        tc.barrier()
        tc.log("training", flush=True)
        time.sleep(600)
    if "slowly" in options:
        tc.log("training" if step == 3 else step, flush=True)
        time.sleep(0.05)
weights = b"".join(each.numpy().tobytes() for each in tc.full_state_dict(model).values())
tc.log("weights:", hashlib.sha256(weights).hexdigest())
"""


def saved_step(place):
    return max(int(path.name[5:13]) for path in place.folder.glob("out/saves/step-*"))


def stopped(place, number, *words, **options):
    """The run, after its whole process group has had the signal, as from a terminal."""
    place.write("train.py", TRAIN)
    run = place.start(*words, "slowly", **options)
    run.expect("training", timeout=120)
    os.killpg(run.pid, number)
    run.wait()
    return run


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT"])
def test_a_signal_saves_and_the_launch_says_how_to_go_on(warm, name):
    number = signal.Signals[name]
    run = stopped(warm, number, "run", "--max-restarts=1", "train.py", "out", 0)
    assert run.process.returncode == 128 + number, run.err
    step = saved_step(warm)
    assert step == max(3, *(int(word) for word in run.out.split()[:2] + run.out.split()[3:]))
    assert f"saved step {step} in" in run.err and f"stopped by {name} before its end" in run.err
    assert "run the same command again" in run.err
    assert "Root cause" not in run.err and "restart" not in run.err
    if name == "SIGUSR1":
        assert "it was stopped by SIGUSR1" in warm.run("report", "out").stdout
        resumed = warm.run("run", "train.py", "out", step + 5).stdout
        assert resumed == warm.run("run", "train.py", "other", step + 5).stdout


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGHUP", "SIGINT"])
def test_a_script_that_stops_at_should_stop_does_not_count_as_finished(warm, name):
    number = signal.Signals[name]
    run = stopped(warm, number, "run", "train.py", "out", 0, "should_stop")
    assert (run.process.returncode, "To go on" in run.err) == (128 + number, True), run.err
    assert saved_step(warm) > 3


@pytest.mark.parametrize(
    ("program", "name"),
    [
        ([sys.executable], "SIGINT"),
        pytest.param([sys.executable], "SIGTERM", marks=pytest.mark.integration),
        pytest.param(
            [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
            "SIGTERM",
            marks=pytest.mark.integration,
        ),
    ],
)
def test_it_saves_without_our_launcher_while_the_workers_get_the_signal_too(work, program, name):
    number = signal.Signals[name]
    run = stopped(work, number, "train.py", "out", 0, program=program)
    assert run.process.returncode in ((128 + number,) if len(program) == 1 else (1, 128 + number))
    assert f"saved step {saved_step(work)} in" in run.err and "To go on" in run.err
    assert "weights" not in run.out and "DataLoader" not in run.err


STOPPED = 128 + signal.SIGUSR1
STOPS_ITSELF = """
import pathlib, signal, sys, time
import torchcrew as tc

def main():
    rank = tc.setup()
    tc.should_stop()
    signal.raise_signal(signal.SIGUSR1)
    if tc.should_stop():
        time.sleep(2 * rank)
        pathlib.Path(f"saved-{rank}").touch()
        exec(sys.argv[1])

try:
    main()
finally:
    tc.cleanup()
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", STOPPED), ("sys.exit()", STOPPED), ("raise SystemExit(3)", 3), ("1 / 0", 1)],
)
def test_without_our_launcher_a_stopped_script_does_not_end_with_0(work, ending, status):
    work.write("train.py", STOPS_ITSELF)
    run = work.start("train.py", ending, program=[sys.executable])
    run.wait()
    assert run.process.returncode == status, run.err
    assert ("ZeroDivisionError" in run.err) == ("Traceback" in run.err) == (status == 1)


DECORATED = """
import signal, sys
import torchcrew as tc

@tc.parallelize(job=tc.job_load())
def train(way):
    saver = tc.Checkpointer("saves", state={})
    for step in range(1, 100_000):
        if way == "autosave":
            saver.autosave(step)
        elif tc.should_stop():
            return
        signal.raise_signal(signal.SIGUSR1)

if __name__ == "__main__":
    train(sys.argv[1])
"""


@pytest.mark.parametrize("way", ["autosave", "should_stop"])
def test_a_script_whose_decorated_function_was_stopped_has_the_signals_status(warm, way):
    done = warm.execute([sys.executable, warm.write("train.py", DECORATED), way])
    assert done.returncode == STOPPED, done.stderr


def test_that_status_does_not_make_torchrun_end_a_rank_that_is_still_saving(work):
    killable = "signal.signal(signal.SIGTERM, signal.SIG_DFL); time.sleep("
    work.write("train.py", STOPS_ITSELF.replace("time.sleep(", killable))
    program = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run = work.start("train.py", "pass", program=program)
    run.wait()
    assert run.process.returncode != 0 and f"exitcode: {STOPPED}" in run.err
    assert {path.name for path in work.folder.glob("saved-*")} == {"saved-0", "saved-1"}


def test_ctrl_c_in_a_long_evaluation_saves_the_step_before_it(warm):
    run = stopped(warm, signal.SIGINT, "run", "train.py", "out", 0, "evaluate")
    assert (run.process.returncode, saved_step(warm)) == (130, 3), run.err


def test_a_closed_terminal_saves(warm):
    warm.write("train.py", TRAIN)
    shell = pexpect.spawn("bash", ["--norc"], cwd=warm.folder, env=warm.environment(), timeout=120)
    shell.sendline(" ".join([*TORCHCREW, "run train.py out 0 slowly"]))
    shell.expect("training")
    shell.ptyproc.fileobj.close()
    wait_for(lambda: "exit status" in (text := warm.run("status").stdout) and "ready" in text, "it")
    assert saved_step(warm) > 3 and "exit status 129" in warm.run("status").stdout
    shell.close(force=True)


def test_the_report_of_a_history_names_the_rank_that_raised(warm):
    warm.write("train.py", TRAIN)
    warm.run("run", "train.py", "out", 0, "crash", status=1)
    why = "ended early: rank 1 raised KeyError: 'val_acc' (train.py, line 33)"
    assert why in warm.run("report", "out").stdout
    assert "rank 1 raised KeyError" in (warm.folder / "out/report.html").read_text()


@pytest.mark.linux
@pytest.mark.parametrize("command", [["plain.py"], ["sh", "plain.sh"]])
def test_the_warning_does_not_kill_a_script_without_a_handler(warm, command):
    warm.write(
        "plain.py",
        """
        import os, time
        print("up")
        while not os.path.exists("enough"): time.sleep(0.02)
        print("done")
        """,
    )
    warm.write("plain.sh", "echo up; until [ -e enough ]; do sleep 0.02; done; echo done")
    run = warm.start("run", *command)
    run.expect("up", 2)
    run.process.send_signal(signal.SIGUSR1)
    run.expect("has no handler")
    (warm.folder / "enough").touch()
    assert (run.wait(), run.out.count("done"), run.err.count("has no handler")) == (0, 2, 1)


@pytest.mark.linux
def test_a_warning_that_comes_before_the_first_call_is_not_lost(warm):
    waiting = 'print("up")\nwhile not os.path.exists("go"): time.sleep(0.02)\nstep = saver'
    warm.write("train.py", TRAIN.replace("step = saver", waiting))
    run = warm.start("run", "train.py", "out", 0, "slowly")
    run.expect("up", 2)
    run.process.send_signal(signal.SIGUSR1)
    run.expect("has no handler")
    (warm.folder / "go").touch()
    assert run.wait() == 128 + signal.SIGUSR1 and saved_step(warm) >= 1


def test_in_a_batch_job_a_rank_outlives_a_warning_that_is_sent_straight_to_it(work):
    work.write(
        "plain.py",
        """
        import signal
        signal.raise_signal(signal.SIGUSR1)
        print(signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL)  # Or Lightning installs nothing.
        """,
    )
    done = work.run("launch", "-n", 1, "plain.py", env={"PBS_JOBID": "1"})
    assert done.stdout == "True\n"
