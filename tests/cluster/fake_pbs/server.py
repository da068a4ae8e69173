"""The fake's jobs: their records, and the process that runs each on the bed's hosts."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.cluster.hosts import BED

KILL_DELAY = 10


class Job:
    """A folder with a file for each attribute, so that commands need no lock."""

    def __init__(self, home, number):
        self.home, self.number = Path(home), str(number)
        self.id = f"{number}.login"
        self.folder = self.home / "jobs" / self.number

    @classmethod
    def all(cls, home):
        return [cls(home, path.name) for path in Path(home, "jobs").iterdir()]

    @classmethod
    def create(cls, home):
        number = 1
        while True:
            with suppress(FileExistsError):
                Path(home, "jobs", str(number)).mkdir()
                return cls(home, number)
            number += 1

    def __getitem__(self, key):
        path = self.folder / key
        return json.loads(path.read_text()) if path.exists() else None

    def __setitem__(self, key, value):
        draft = self.folder / f".{key}.{os.getpid()}"
        draft.write_text(json.dumps(value))
        draft.replace(self.folder / key)

    @property
    def alive(self):
        return self["state"] not in (None, "F")

    def spawn(self, host, argv):
        """Start a task as the MoM of `host` would: in $HOME, writing to the job's output."""
        hosts = list(dict.fromkeys(self["slots"]))
        env = {
            "PATH": f"{self.home}/bin:/usr/bin:/bin",
            "HOME": str(Path.home()),
            "CLUSTER_DIR": json.loads((self.home / "config.json").read_text())["cluster"],
            **self["variables"],
            "PBS_NODENUM": str(hosts.index(host)),
            "PBS_TASKNUM": f"{os.getpid():08X}",
        }
        if host != hosts[0]:
            del env["PBS_NODEFILE"]
        with open(self["spool"][0], "ab") as output, open(self["spool"][1], "ab") as errors:
            task = subprocess.Popen(
                [BED, "run", host, "--", *argv],
                env=env,
                cwd=Path.home(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
                umask=0o077,
            )
        self[f"session.{task.pid}"] = task.pid
        return task

    def send(self, number):
        """Signal every process in the job's sessions. Returns how many there were."""
        sessions = {self[path.name] for path in self.folder.glob("session.*")}
        count = 0
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) in sessions and process.status() != "zombie":
                    process.send_signal(number)
                    count += 1
        return count


def run(job):
    """See a job through from the queue to its end."""
    while job["blocked"] and job["request"] != "delete":
        time.sleep(0.1)
    if job["request"] != "delete":
        job["status"] = _attempt(job)
    while (job.home / "slow-copy").exists():  # The job is exiting until its output is back.
        time.sleep(0.1)
    for spool, destination in dict(zip(job["spool"], job["destinations"], strict=True)).items():
        if spool != destination and os.path.exists(spool):
            with suppress(OSError):
                Path(destination).write_bytes(Path(spool).read_bytes())
    job["state"] = "F"


def _attempt(job):
    temporary = Path(job["variables"]["TMPDIR"])
    temporary.mkdir(exist_ok=True)
    task = job.spawn(job["slots"][0], job["argv"])
    job["state"] = "R"
    began = time.monotonic()
    while task.poll() is None and not job["request"] and time.monotonic() < began + job["walltime"]:
        time.sleep(0.05)
    overdue = task.poll() is None and not job["request"]
    job["state"] = "E"
    if task.poll() is None:
        job.send(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            task.wait(KILL_DELAY)
    while job.send(signal.SIGKILL):
        time.sleep(0.05)
    for path in job.folder.glob("session.*"):
        path.unlink()
    shutil.rmtree(temporary, ignore_errors=True)
    status = task.wait()
    return -29 if overdue else status if status >= 0 else 256 - status
