"""A thousand launchers, simulated.

One real `torchcrew launch` runs the hub. The other launchers are simulated, all in one process:
each dials the endpoint and speaks the real protocol for eight ranks, and starts none. So these
figures are the hub's share, and say nothing of a network or of torch's own start.

Joining lasts from the first dial until every launcher has its order to start. Forming again lasts
from the end of one launcher's connection until all the others have their next order. It includes
the hub's wait for that launcher to dial again. Each time is the median of three runs.
"""

import asyncio
import socket
import statistics
import subprocess
import sys
import tempfile
from time import perf_counter

from benchmarks.commands import ENV, TORCHCREW, table
from benchmarks.scale import RANKS
from torchcrew import __version__
from torchcrew.agent.uplink import Uplink
from torchcrew.cluster.layout import Layout
from torchcrew.diagnosis.observations import RankExit
from torchcrew.hub.endpoint import Endpoint
from torchcrew.hub.server import allow_descriptors
from torchcrew.hub.state.launchers import shared_settings
from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import Command, Rendezvous, RunSpec

KEY, JOB = "a key for the benchmark", "benchmark"


class SimulatedLauncher:
    def __init__(self, index, settings, on_start):
        launcher = m.LauncherInfo(f"node{index:04}", None, JOB, settings, Layout(per_host=RANKS))
        join = m.Join(0, __version__, "127.0.0.1", launcher=launcher)
        self.uplink = Uplink(join, m.HubToLauncher, None)
        self.uplink.on_message = self._on_message
        self._on_start, self._host = on_start, launcher.host

    def _on_message(self, message):
        send = self.uplink.send
        match message:
            case m.Prepare():
                self._attempt = message.id
                send(m.Prepared(port=1, token=message.token))
            case m.Start():
                self._ranks = range(message.first_rank, message.first_rank + message.count)
                self._on_start()
            case m.Signal():
                for rank in self._ranks:
                    ending = RankExit(rank=rank, host=self._host, status=-15, stopped=True)
                    send(m.FromAttempt(self._attempt, m.RankExited(ending)))
            case m.Finish():
                send(m.Done(token=message.token))


async def _simulate(count, port, key):
    """The seconds to join and to form again."""
    endpoint = Endpoint(Rendezvous(host="127.0.0.1", port=port, is_host=False, job_id=JOB, key=key))
    (await endpoint.find_hub(print)).close()
    spec = RunSpec(
        command=Command("program"),
        cwd="",
        env={},
        run_id="",
        layout=Layout(count),
        min_hosts=count - 1,
    )
    starts = asyncio.Queue()

    async def join(index):
        launcher = SimulatedLauncher(index, shared_settings(spec), lambda: starts.put_nowait(None))
        launcher.uplink.attach(await endpoint.find_hub(print))
        return launcher

    async def started(others, since):
        for _ in range(others):
            await asyncio.wait_for(starts.get(), 120)
        return perf_counter() - since

    await asyncio.sleep(1)  # For the hub's own template.
    began = perf_counter()
    launchers = await asyncio.gather(*map(join, range(1, count)))
    joined = await started(count - 1, began)
    await asyncio.sleep(0.5)
    lost, began = launchers.pop().uplink.session, perf_counter()
    lost.link.transport.abort()
    formed = await started(count - 2, began)
    for launcher in launchers:
        launcher.uplink.close()
    return joined, formed


def _once(count, key):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv = [*TORCHCREW, "launch", f"--nnodes={count - 1}:{count}", "--nproc-per-node=1"]
    argv += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-id={JOB}"]
    argv += ["sleep", "600"]
    with tempfile.TemporaryDirectory() as folder:
        env = {**ENV, "XDG_STATE_HOME": folder, "TORCHCREW_KEY": key}
        with subprocess.Popen(
            argv, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as hub:
            try:
                return asyncio.run(_simulate(count, port, key))
            finally:
                hub.terminate()


def measure(quick: bool = False) -> str:
    allow_descriptors(4096)
    rows = []
    for name, count, key in (
        ("100", 100, ""),
        ("1,000", 1000, ""),
        ("1,000, with a key", 1000, KEY),
    ):
        times = [_once(count, key) for _ in range(1 if quick else 3)]
        rows.append(
            (name, *(f"{statistics.median(each):.2f} s" for each in zip(*times, strict=True)))
        )
    return table(("launchers", "join", "form again after a loss"), *rows)


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
