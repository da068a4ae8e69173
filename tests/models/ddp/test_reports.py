"""The launcher blames the right rank when the others wait in shared memory, not in Gloo."""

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


def launch(warm, fault, *options, script=SCRIPT, ranks=3):
    script = warm.write("train.py", script)
    run = warm.run(
        "run", "-n", ranks, *options, script, fault, env={"TORCHCREW_DEVICE": "cpu"}, status=None
    )
    assert "Root cause: " in run.stderr, run.stderr
    return run.returncode, run.stderr[run.stderr.index("Root cause: ") :]


def assert_blames_rank_1(report, ending):
    headline = report.splitlines()[0]
    assert headline.startswith("Root cause: rank 1 on ") and ending in headline, report
    assert "likely" not in headline and " also " not in report, report


def test_a_rank_that_raises_is_blamed_and_not_its_victims(warm):
    status, report = launch(warm, "raise")
    assert_blames_rank_1(report, "raised ValueError: bad batch")
    assert status == 1


def test_a_killed_rank_is_blamed_and_leaves_no_file(warm):
    status, report = launch(warm, "kill")
    assert_blames_rank_1(report, "was killed by SIGKILL")
    assert status == 128 + 9
    held = (warm.folder / "held.txt").read_text().splitlines()
    assert held or sys.platform != "linux"
    assert [path for path in held if Path(path).exists()] == []


def test_a_killed_rank_is_blamed_when_two_swap_their_gradients_over_gloo(warm):
    script = SCRIPT.replace("bucket_config=tc.BucketConfig(enabled=False)", "shared_memory=False")
    script = script.replace('assert model.get_overlap_stats()["transport"] == "shared memory"', "")
    status, report = launch(warm, "kill", script=script, ranks=2)
    assert_blames_rank_1(report, "was killed by SIGKILL")
    assert status == 128 + 9


def test_a_hanging_rank_is_named_with_the_reduction_that_it_has_not_entered(warm):
    status, report = launch(warm, "hang", "--stall-timeout", 2)
    assert_blames_rank_1(report, "has not entered all_reduce #")
    assert "in misbehave" in report and "Ranks 0, 2 wait in all_reduce #" in report, report
    assert status == 124
