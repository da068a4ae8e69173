"""Start and time the launchers, for the benchmarks that compare them."""

import compileall
import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import psutil

import torchcrew

HERE = Path(__file__).parent
FIVE_STEPS = HERE / "five_steps.py"
TORCHCREW = [Path(sys.executable).with_name("torchcrew")]
ABORTED_AT_EXIT = "terminate called without an active exception"
ENV = {
    **{k: v for k, v in os.environ.items() if k not in ("PYTHONUNBUFFERED", "OMP_NUM_THREADS")},
    "TORCHCREW_DEVICE": "cpu",
}
compileall.compile_dir(Path(torchcrew.__file__).parent, quiet=1)  # As pip does for a wheel.


def ours(ranks, *words):
    return [*TORCHCREW, "launch", "-n", str(ranks), *words]


def torchrun(ranks, *words):
    program = Path(sys.executable).with_name("torchrun")
    return [program, "--standalone", f"--nproc-per-node={ranks}", *words]


def run(argv, status=0, **options):
    done = subprocess.run(
        argv,
        env=ENV,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )
    if done.returncode != status:
        raise SystemExit(f"{argv} ended with status {done.returncode}:\n{done.stderr}")
    return done


def timed(argv):
    return timed_output(argv)[:2]


def timed_output(argv, tries=12):
    """Wall and CPU seconds, the latter of all of its processes, and the output.

    torchrun's turn is repeated if Gloo aborts a rank as Python exits, or if it hangs until a
    `timeout` command ends it.
    """
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), perf_counter()
    try:
        done = run(argv)
    except SystemExit as failure:
        aborted = ABORTED_AT_EXIT in str(failure) and "ChildFailedError" in str(failure)
        hung = argv[0] == "timeout" and "ended with status 124" in str(failure)
        if (aborted or hung) and tries > 1:
            return timed_output(argv, tries - 1)
        raise
    wall, after = perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout


def megabytes(argv, sign=b"holding"):
    """The memory of all of its processes, once it has printed a line that starts with `sign`."""
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, env=ENV, stdout=subprocess.PIPE, **quiet) as launcher:
        assert any(line.startswith(sign) for line in launcher.stdout)
        root = psutil.Process(launcher.pid)
        total = sum(each.memory_full_info().pss for each in [root, *root.children(recursive=True)])
        launcher.terminate()
    return total / 1e6


def interleaved(commands, rounds):
    """The median wall and CPU seconds of each command, which take turns."""
    samples = [[timed(argv) for argv in commands] for _ in range(rounds)]
    return [
        tuple(map(statistics.median, zip(*own, strict=True))) for own in zip(*samples, strict=True)
    ]


def table(heading, *rows):
    lines = (heading, ["---"] * len(heading), *rows)
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
