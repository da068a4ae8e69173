import re
import signal
import subprocess

import pexpect
import pytest
from safetensors.torch import load_file

from tests.examples.running import LAUNCH, PYTHON, command, run, values
from tests.metrics.reading import stored_means, stored_rows

TORCHRUN = [*PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("starter", "ranks"),
    [
        pytest.param(PYTHON, 1, id="python"),
        pytest.param(LAUNCH, 2, id="launch"),
        pytest.param(
            [*TORCHRUN, "--nproc-per-node=2"], 2, id="torchrun", marks=pytest.mark.integration
        ),
    ],
)
def test_the_same_file_learns_under_every_starter(tmp_path, starter, ranks):
    output = run(tmp_path, starter, "digits.py", "--epochs 2 --width 16")
    assert output.count("Held-out accuracy") == 1
    assert values(tmp_path / "runs/digits", "val/accuracy")[-1] > 0.85
    assert stored_rows(tmp_path / "runs/digits")[0]["metrics"]["train/loss"]["ranks"] == ranks


@pytest.mark.integration
def test_the_demo_reaches_95_percent_ends_with_a_plot_and_can_be_run_again(tmp_path):
    program, *words = command(LAUNCH, "digits.py")
    with pexpect.spawn(program, words, cwd=tmp_path, encoding="utf-8", timeout=170) as terminal:
        screen = re.sub(r"\x1b\[[\d;]*m", "", terminal.read())
    assert terminal.exitstatus == 0, screen
    assert re.search(r"epoch 1: +\d+%\|", screen), "no progress bar"
    assert re.search(r"[⠁-⣿].*└.*Report: runs/digits/report.html\s*$", screen, re.DOTALL)
    directory = tmp_path / "runs/digits"
    first = values(directory, "val/accuracy")
    assert first[-1] >= 0.95
    assert load_file(directory / "weights.safetensors")["0.weight"].shape == (32, 1, 3, 3)

    run(tmp_path, LAUNCH, "digits.py", "--epochs 1")
    assert values(directory, "val/accuracy") == pytest.approx(first[:1], abs=0.02)
    assert values(directory / "earlier/1", "val/accuracy") == first


@pytest.mark.integration
def test_a_stopped_run_resumes_on_another_number_of_ranks(tmp_path):
    words = command(LAUNCH, "digits.py", "--epochs 10000 --width 16")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, cwd=tmp_path, **pipes) as launcher:
        try:
            assert launcher.stdout.readline().startswith("epoch  1")
            launcher.send_signal(signal.SIGUSR1)
            errors = launcher.communicate()[1]
        finally:
            launcher.terminate()
    assert launcher.returncode == 128 + signal.SIGUSR1
    step = int(re.search(r"saved step (\d+) .* after SIGUSR1", errors)[1])
    done = step // 23 + 1

    output = run(tmp_path, PYTHON, "digits.py", f"--epochs {done + 1} --width 16 --batch-size 64")
    assert f"after step {step}" in output
    steps, losses = zip(*stored_means(tmp_path / "runs/digits", "train/loss"), strict=True)
    assert steps == tuple(range(23 * (done + 1)))
    assert max(losses[23 * done :]) < losses[0] / 2
