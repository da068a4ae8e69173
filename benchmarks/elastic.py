"""Hosts that go and come, against torchrun.

Each of the test bed's three hosts runs one launcher with `--nnodes 2:3`, and one rank of
`benchmarks/elastic_steps.py`, which saves and resumes. A time runs from the event to the first
training step at the new size. A killed host has all its processes killed, a host that is cut off
has its packets dropped, and a new host starts its launcher. The last includes the import of torch,
which is shown beside it. Both get `last_call_timeout=1`. torchrun also gets `--max-restarts 9` and
`TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1`, without which a new host hung its rendezvous, and is given
up after a minute. Each is measured once, on hosts that share this machine's cores.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.commands import ENV, HERE, TORCHCREW, table
from tests.cluster.hosts import Cluster

LIMIT = 60
TORCHRUN = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "torchrun", "--max-restarts=9"]
EVENTS = {"kill": "a killed host", "cut": "a host cut off", "new": "a new host"}


class _Run:
    def __init__(self, cluster, launcher, folder):
        self._cluster, self._folder = cluster, Path(folder)
        self._argv = [*launcher, "--nnodes=2:3", "--nproc-per-node=1", "--rdzv-backend=c10d"]
        self._argv += ["--rdzv-endpoint=login:29400", "--rdzv-conf=last_call_timeout=1"]
        self._started = {}

    def start(self, host):
        with open(self._folder / "log", "a") as log:
            self._started[host] = psutil.Popen(
                self._cluster.command([*self._argv, HERE / "elastic_steps.py"], host),
                env={**ENV, **self._cluster.environment(), "XDG_STATE_HOME": str(self._folder)},
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.DEVNULL,
            )

    def kill(self, host):
        launcher = self._started.pop(host)
        with suppress(psutil.Error):
            for process in [launcher, *launcher.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.kill()
        launcher.wait()

    def close(self):
        for host in list(self._started):
            self.kill(host)

    def first_step(self, ranks, since, limit):
        """The seconds from `since` to a step of this many ranks, or None if none comes in time."""
        while time.time() < since + limit:
            times = re.findall(rf"of {ranks} ranks at (.*)\n", (self._folder / "log").read_text())
            if later := [each for each in map(float, times) if each > since]:
                return later[0] - since
            time.sleep(0.2)
        return None


def _recovery(cluster, launcher, event):
    hosts = ["login", "node1", "node2"][: 2 if event == "new" else 3]
    with ExitStack() as stack:
        run = _Run(cluster, launcher, stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(cluster.mend, "node2")
        stack.callback(run.close)
        for host in hosts:
            run.start(host)
        if run.first_step(len(hosts), time.time(), 180) is None:
            raise SystemExit(f"{launcher} did not start to train")
        time.sleep(2)
        began = time.time()
        {"kill": run.kill, "cut": cluster.cut, "new": run.start}[event]("node2")
        seconds = run.first_step(5 - len(hosts), began, LIMIT)
    return f"over {LIMIT} s" if seconds is None else f"{seconds:.1f} s"


def _import_seconds():
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, torch._dynamo; os._exit(0)"], check=True)
    return time.perf_counter() - began


def measure(quick: bool = False) -> str:
    os.environ.setdefault("CLUSTER_DIR", "/mnt/cluster-bench")
    cluster = Cluster()
    cluster.bed("up")
    try:
        names = {**EVENTS, "new": f"{EVENTS['new']} (the import takes {_import_seconds():.1f} s)"}
        rows = [
            (
                name,
                _recovery(cluster, [*TORCHCREW, "launch"], event),
                "" if quick else _recovery(cluster, TORCHRUN, event),
            )
            for event, name in names.items()
        ]
    finally:
        cluster.bed("down")
    return table(("to the next step after", "torchcrew", "torchrun"), *rows)


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
