"""A thousand hosts, simulated.

A real hub process takes a TLS connection from each agent. The agents are simulated, all in one
other process: each speaks the real protocol for eight ranks, and starts none. So these figures
are the hub's share of a large job, and say nothing of srun, the network or torch's own start.

A start lasts from the client's request until it has a line of output from every host. In the
failure, the last rank raises and every other rank reports a lost connection with its traceback;
it lasts until the client has the report that names the culprit. Each time is the median of five
runs. CPU time is for one whole run, and memory is the largest resident size after any of them.
"""

import asyncio
import os
import resource
import signal
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter, time
from unittest.mock import patch

import msgspec
import psutil

from benchmarks.commands import HERE, table
from torchcrew import __version__
from torchcrew.agent.uplink import Uplink
from torchcrew.client.hub import OwnHub, request
from torchcrew.client.hub_start import new_name
from torchcrew.cluster.hosts import Host
from torchcrew.cluster.layout import Layout
from torchcrew.diagnosis.observations import Category, Frame, Raised, RankExit
from torchcrew.protocol import messages as m
from torchcrew.protocol.keys import make_keys, tls_context
from torchcrew.protocol.link import Link
from torchcrew.protocol.spec import Command, HubConfig, JoinToken, RunSpec, pack

RANKS = 8
STACK = tuple(Frame("train.py", line, "step", "loss.backward()") for line in range(8))
LOST = Raised(
    "RuntimeError",
    "Connection closed by peer [10.0.0.1]:4242",
    text="traceback\n" * 150,
    category=Category.CONNECTION_LOST,
)


class SimulatedAgent:
    def __init__(self, link, host):
        self._link, self._host = link, host
        self._attempt = self._start = None
        link.on_message = self._on_message

    def _on_message(self, message):
        match message:
            case m.Configure():
                self._link.send(m.Configured(token=message.token))
            case m.Prepare():
                self._attempt = message.id
                self._link.send(m.Prepared(port=1, token=message.token))
            case m.Start():
                self._start = message
                self._report(m.Output(message.first_rank, 1, b"up\n"))
            case m.Signal(number=signal.SIGUSR1):
                self._fail()
            case m.GetSnapshots():
                self._link.send(m.Snapshots([], token=message.token))
            case m.Finish():
                self._link.send(m.Done(token=message.token))

    def _report(self, event):
        self._link.send(m.FromAttempt(self._attempt, event))

    def _fail(self):
        start = self._start
        for rank in range(start.first_rank, start.first_rank + start.count):
            raised = Raised("ValueError", "bad batch") if rank == start.world_size - 1 else LOST
            ending = RankExit(
                rank=rank, host=self._host, time=time(), status=1, raised=raised, stack=STACK
            )
            for gone in (False, True):
                self._report(m.RankExited(ending, gone))


async def _simulate_agents():
    """In srun's place."""
    token = msgspec.json.decode(os.environ["TORCHCREW_JOIN_TOKEN"], type=JoinToken)
    context, loop = tls_context(token.keys, server=False), asyncio.get_running_loop()

    async def live(index, host):
        _, link = await loop.create_connection(
            lambda: Link(m.HubToAgent), "127.0.0.1", token.port, ssl=context
        )
        uplink = Uplink(m.Join(index, __version__, "127.0.0.1", "127.0.0.1"), m.HubToAgent, None)
        SimulatedAgent(uplink, host)
        uplink.attach(link)
        await uplink.ended

    await asyncio.gather(*(live(index, host) for index, host in enumerate(token.hosts)))


def _one_run(channel, spec, agents):
    began, hosts_up = perf_counter(), 0
    channel.send(m.RunRequest(spec))
    while hosts_up < agents:
        hosts_up += isinstance(channel.receive(), m.Output)
    started = perf_counter()
    report = request(channel, m.Signal(signal.SIGUSR1), m.Failed, 120).report
    reported = perf_counter()
    assert report.rank == agents * RANKS - 1, report.text
    while not isinstance(channel.receive(), m.Ended):
        pass
    return started - began, reported - started


def _job(agents, rounds):
    """The seconds to start and to report, and the hub's CPU seconds for a run and megabytes."""
    hosts = tuple(Host(f"node{index:04}") for index in range(agents))
    hub = OwnHub(HubConfig(name=new_name(), hosts=hosts, starter="srun", keys=make_keys()))
    spec = RunSpec(
        command=Command("script", "train.py"),
        cwd="/",
        env=pack(os.environ),
        run_id="scale",
        layout=Layout(per_host=RANKS),
    )
    try:
        request(hub.channel, m.RunRequest(spec, warm_only=True), m.Ended, 120)
        process, times, sizes = psutil.Process(hub.process.pid), [], []
        before = sum(process.cpu_times()[:2])
        for _ in range(rounds):
            times.append(_one_run(hub.channel, spec, agents))
            sizes.append(process.memory_info().rss / 1e6)
        cpu = (sum(process.cpu_times()[:2]) - before) / rounds
    finally:
        hub.close()
    return (*map(statistics.median, zip(*times, strict=True)), cpu, max(sizes))


def measure(quick: bool = False) -> str:
    with tempfile.TemporaryDirectory() as folder:
        srun = Path(folder, "srun")
        agents = f"exec '{sys.executable}' -m benchmarks.scale --agents"
        srun.write_text(f"#!/bin/sh\ncd '{HERE.parent}' && {agents}\n")
        srun.chmod(0o755)
        with patch.dict(os.environ, PATH=f"{folder}:{os.environ['PATH']}"):
            few, many = (_job(count, 1 if quick else 5) for count in (100, 1000))
    return table(
        ("agents (ranks)", "start a run", "report a failure", "the hub's CPU time", "its memory"),
        *(
            (name, f"{start:.3f} s", f"{report:.3f} s", f"{cpu:.2f} s", f"{size:.0f} MB")
            for name, (start, report, cpu, size) in (("100 (800)", few), ("1,000 (8,000)", many))
        ),
        ("growth (linear is 10)", *(f"{b / a:.1f}" for a, b in zip(few, many, strict=True))),
    )


if __name__ == "__main__":
    if "--agents" in sys.argv:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, most), most))
        asyncio.run(_simulate_agents())
    else:
        print(measure(quick="--quick" in sys.argv))
