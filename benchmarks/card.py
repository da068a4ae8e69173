"""Two ranks on NVIDIA GPUs, against torchrun and torch's DDP. `make test-card` runs this.

The time to the first step runs from the start of the command, or from the `raise` that causes a
restart, until the GPU has finished one step of DDP over NCCL. Each is the median of three turns.
torchrun has no warm start, so its cold one stands beside both of ours.
A launcher's GPU memory is what nvidia-smi shows for its processes other than the ranks. A
container may hide their ids from it, so a served job is also measured between two runs, by the
memory in use on the GPUs. Nothing else may use them meanwhile.
Steps are timed in turns of about 0.1 s. The figure is the median of torch's time divided by ours.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SUBJECTS = Path(__file__).resolve().with_name("card_subjects.py")
TORCHCREW = [sys.executable, "-m", "torchcrew"]
LAUNCHERS = {
    "torchcrew": [*TORCHCREW, "launch", "-n", "2"],
    "torchrun": [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--standalone", "--local-addr=127.0.0.1"),
    ],
}
STEP_TARGET = 0.99


@dataclass
class Figure:
    """One result, as numbers and as a phrase. `meets_target` is None if it has no target."""

    name: str
    text: str
    values: dict
    meets_target: bool | None = None
    is_timed: bool = True


def _run(*argv, **options):
    quiet = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    env = {**os.environ, "BENCHMARK_PID": str(os.getpid())}
    return subprocess.run(argv, env=env, check=True, timeout=180, **quiet, **options).stdout


def _results(*argv, **options):
    """What card_subjects.py reported, among whatever else was printed."""
    lines = _run(*argv, **options).splitlines()
    return [
        json.loads(line.removeprefix("result ")) for line in lines if line.startswith("result ")
    ]


@contextmanager
def _served():
    with tempfile.TemporaryDirectory() as folder:
        _run(*TORCHCREW, "serve", "-n", "2", cwd=folder)
        try:
            yield folder
        finally:
            _run(*TORCHCREW, "stop", cwd=folder)


def _megabytes_in_use():
    query = "--query-gpu=memory.used", "--format=csv,noheader,nounits"
    return sum(map(int, _run("nvidia-smi", *query).split()))


def _cold_and_restarted(launcher):
    began = time.time()
    first, second = _results(*launcher, "--max-restarts=1", SUBJECTS, "fail_once")
    return first["stepped"] - began, second["stepped"] - first["ended"], first["launcher_mb"]


def _warm(folder):
    began = time.time()
    return _results(*TORCHCREW, "run", SUBJECTS, "first_step", cwd=folder)[0]["stepped"] - began


def _beside(name, ours, theirs):
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    text = f"{ours:.2f} s, and {theirs:.2f} s under torchrun"
    return Figure(name, text, {"torchcrew_s": ours, "torchrun_s": theirs})


def start(quick):
    turns = range(1 if quick else 3)
    samples = [[_cold_and_restarted(each) for each in LAUNCHERS.values()] for _ in turns]
    ours, theirs = (list(zip(*own, strict=True)) for own in zip(*samples, strict=True))
    yield _beside("the first step, cold", ours[0], theirs[0])
    yield _beside("the first step after a restart", ours[1], theirs[1])

    name = "GPU memory of the launcher during a run"
    if None in ours[2] + theirs[2]:
        yield Figure(name, "unknown, since nvidia-smi does not show the ranks' ids", {})
    else:
        values = {"torchcrew_mb": max(ours[2]), "torchrun_mb": max(theirs[2])}
        text = "{torchcrew_mb} MB, and {torchrun_mb} MB under torchrun".format(**values)
        yield Figure(name, text, values, values["torchcrew_mb"] == 0, is_timed=False)

    before = _megabytes_in_use()
    with _served() as folder:
        yield _beside("the first step, warm", [_warm(folder) for _ in turns], theirs[0])
        time.sleep(1)  # The driver frees a rank's memory a moment after its exit.
        held = _megabytes_in_use() - before
    name = "GPU memory of a served job between runs"
    yield Figure(name, f"{held} MB", {"torchcrew_mb": held}, held <= 0, is_timed=False)


def steps(quick):
    for result in _results(*LAUNCHERS["torchcrew"], SUBJECTS, "race", *["quick"] * quick):
        pairs = zip(result["torch"], result["torchcrew"], strict=True)
        low, ratio, high = statistics.quantiles([stock / ours for stock, ours in pairs])
        stock_ms = statistics.median(result["torch"]) * 1e3
        text = f"{ratio:.3f} ({low:.2f} to {high:.2f}) times as fast as torch's {stock_ms:.1f} ms"
        values = {"ratio": ratio, "quartiles": [low, high], "torch_ms": stock_ms}
        yield Figure(f"a DDP step of {result['model']}", text, values, ratio >= STEP_TARGET)


MEASUREMENTS = (start, steps)
