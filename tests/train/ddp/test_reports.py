"""The launcher blames the right rank when the others wait in shared memory, not in Gloo."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import os, signal, sys, time
import psutil, torch
import torchcrew as tc

def note_files():
    paths = [each.path for each in psutil.Process().open_files()]
    if psutil.LINUX:
        with open("/proc/self/maps") as maps:
            paths += [line.split(maxsplit=5)[5].strip() for line in maps if " rw-s " in line]
    return set(paths)

def misbehave(gradient):
    if sys.argv[1] == "raise":
        raise ValueError("bad batch")
    if sys.argv[1] == "kill":
        with open("held.txt", "w") as file:
            file.write("\\n".join(held))
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(170)

tc.setup(device="cpu")
before = note_files()
layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
model = tc.wrap_model(layers, bucket_config=tc.BucketConfig(enabled=False))
assert model.get_overlap_stats()["transport"] == "shared memory"
for step in range(3):
    if step == 2 and tc.get_rank() == 1:
        held = note_files() - before
        # In the middle of backward, while the reduction threads are at work.
        layers[1].bias.register_hook(misbehave)
    model(torch.ones(4)).sum().backward()
"""


def launch(folder, fault, *options):
    (folder / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torchcrew", "launch", "-n", "3", *options, "train.py", fault]
    env = {**os.environ, "TORCHCREW_DEVICE": "cpu"}
    run = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=150)
    assert "Root cause: " in run.stderr, run.stderr
    return run.returncode, run.stderr[run.stderr.rindex("Root cause: ") :]


def assert_blames_rank_1(report, ending):
    headline = report.splitlines()[0]
    assert headline.startswith("Root cause: rank 1 on ") and ending in headline, report
    assert "likely" not in headline and " also " not in report, report


def test_a_rank_that_raises_is_blamed_and_not_its_victims(tmp_path):
    status, report = launch(tmp_path, "raise")
    assert_blames_rank_1(report, "raised ValueError: bad batch")
    assert status == 1


def test_a_killed_rank_is_blamed_and_leaves_no_file(tmp_path):
    status, report = launch(tmp_path, "kill")
    assert_blames_rank_1(report, "was killed by SIGKILL")
    assert status == 128 + 9
    held = (tmp_path / "held.txt").read_text().splitlines()
    assert held or sys.platform != "linux"
    assert [path for path in held if Path(path).exists()] == []


def test_a_hanging_rank_is_named_with_the_reduction_that_it_has_not_entered(tmp_path):
    status, report = launch(tmp_path, "hang", "--stall-after", "2", "--stall-timeout", "4")
    assert_blames_rank_1(report, "has not entered all_reduce #")
    assert "in misbehave" in report and "Ranks 0, 2 wait in all_reduce #" in report, report
    assert status == 124
