"""Run the examples as a user would, and read what they leave."""

import os
import subprocess
import sys
from pathlib import Path

import torchcrew as tc

EXAMPLES = Path(__file__).parents[2] / "examples"
PYTHON = [sys.executable]
LAUNCH = [*PYTHON, "-m", "torchcrew", "launch", "-n", "2"]


def command(starter, name, flags=""):
    return [*starter, str(EXAMPLES / name), *flags.split()]


def run(folder, starter, name, flags=""):
    """The example's stdout."""
    done = subprocess.run(
        command(starter, name, flags),
        cwd=folder,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "torchcrew:0:" not in done.stderr, done.stderr  # The checks' warnings begin so.
    return done.stdout


def values(directory, name):
    return list(tc.History.load(directory)[name].values())
