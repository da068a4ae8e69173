"""What watching, failing and restarting cost.

Watching is the CPU time of everything that we add to a running job (the client, the hub, the
fork server, the store and each rank's monitor thread), as a part of one core, over some seconds of
two-rank DDP steps.
A failure is timed from the `raise` to the command's exit, and a restart from the `raise` to the
next attempt's first steps, at four ranks; each is the median of three. Launcher memory is the
peak resident size of the client and the hub, with a reader that pauses after each 64 kB.
It needs Linux.
"""

import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.commands import ENV, HERE, ours, run, table, torchrun

SUBJECTS = HERE / "subjects.py"


def _start(argv):
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(argv, env=ENV, stdout=subprocess.PIPE, **quiet)


def _watcher_seconds(client):
    tasks = []
    for process in [client, *client.children(recursive=True)]:
        threads = sorted(
            Path(f"/proc/{process.pid}/task").iterdir(), key=lambda task: int(task.name)
        )
        is_rank = process.name().startswith("torchcrew-r")
        tasks += threads[1:2] if is_rank else threads  # The probe is a rank's first thread.
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def _watching(steps):
    with _start(ours(2, SUBJECTS, "steady", steps)) as launcher:
        launcher.stdout.readline()
        client = psutil.Process(launcher.pid)
        before, start = _watcher_seconds(client), time.monotonic()
        launcher.stdout.readline()
        return (_watcher_seconds(client) - before) / (time.monotonic() - start)


def _restart(launcher):
    failed, resumed = map(
        float, run(launcher(4, "--max-restarts=1", SUBJECTS, "fail_once")).stdout.split()
    )
    return resumed - failed


def _failure(subject):
    failed = float(run(ours(4, SUBJECTS, subject), status=1).stdout)
    return time.time() - failed


def _peak_megabytes(lines):
    with _start(ours(1, SUBJECTS, "flood", str(lines))) as launcher:
        while not launcher.stdout.read1(1 << 16).endswith(b"flooded\n"):
            time.sleep(0.002)
        client = psutil.Process(launcher.pid)
        statuses = [
            Path(f"/proc/{each.pid}/status").read_text() for each in [client, *client.children()]
        ]
        launcher.terminate()
    return sum(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) / 1e3


def measure(quick: bool = False) -> str:
    steps, turns = ("100", range(1)) if quick else ("1500", range(3))
    samples = [
        (
            _watching(steps),
            _restart(ours),
            _restart(torchrun),
            _failure("fail_once"),
            _failure("fail_among_the_deaf"),
        )
        for _ in turns
    ]
    medians = map(statistics.median, zip(*samples, strict=True))
    share, restart, their_restart, plain, deaf = medians
    small, large = (_peak_megabytes(lines // (20 if quick else 1)) for lines in (10**5, 10**6))
    return table(
        ("what", "torchcrew", "torchrun", "times as fast"),
        (
            "a restart",
            f"{restart:.2f} s",
            f"{their_restart:.2f} s",
            f"{their_restart / restart:.0f}",
        ),
        ("watching", f"{share:.2%} of a core", "", ""),
        ("a plain failure ends the run in", f"{plain:.2f} s", "", ""),
        ("the same, with ranks that ignore SIGTERM", f"{deaf:.1f} s", "", ""),
        ("launcher memory for 20 and 200 MB of output", f"{small:.1f} and {large:.1f} MB", "", ""),
    )


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
