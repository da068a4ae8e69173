"""An agent with real ranks, and the tests in the role of its hub, over a link in memory."""

import asyncio
import functools
import os
import signal
import sys
import time
from subprocess import PIPE, Popen

import psutil
import pytest
from msgspec.structs import replace

from torchcrew.agent import agent
from torchcrew.agent.agent import Agent
from torchcrew.agent.main import serve
from torchcrew.agent.template import TemplateProcess
from torchcrew.agent.uplink import Uplink
from torchcrew.cluster.layout import Layout
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol import link as links
from torchcrew.protocol import messages as m
from torchcrew.protocol import session as sessions
from torchcrew.protocol.frames import MAGIC, FrameParser, encode
from torchcrew.protocol.spec import Command, RunSpec, pack
from torchcrew.system.processes import our_python

WINDOW = 1 << 14
SLEEPER = "echo $$; exec sleep 600"


def run_of(script, cwd="/"):
    command, layout = Command("program", "sh", ("-c", script)), Layout(per_host=1)
    return RunSpec(command=command, cwd=cwd, env=pack(os.environ), run_id="x", layout=layout)


class Hub(asyncio.Transport):
    """The transport under an agent's link, which keeps what the agent sends."""

    def __init__(self):
        self.inbox, self.parser = [], FrameParser(m.AgentToHub | m.Ping | m.Ack | m.Bye)
        self.link = links.Link(m.HubToAgent)
        self.link.connection_made(self)
        uplink = Uplink(m.Join(0, "1"), m.HubToAgent, None)
        uplink.attach(self.link)
        self.agent = asyncio.create_task(serve(uplink, {}))

    def write(self, data):
        self.inbox += self.parser.feed(data)

    def is_closing(self):
        return False

    def get_write_buffer_size(self):
        return 0

    def abort(self):
        pass

    close = abort

    def send(self, message):
        self.link.data_received(encode(message))

    def received(self, kind):
        """Those of one kind so far, each with its attempt if it has one."""
        pairs = [
            (each.id, each.event) if isinstance(each, m.FromAttempt) else (None, each)
            for each in self.inbox
        ]
        return [pair for pair in pairs if isinstance(pair[1], kind)]

    async def expect(self, kind, count=1):
        while len(self.received(kind)) < count:
            assert not self.received(m.Crashed)
            await asyncio.sleep(0.01)
        return self.received(kind)[count - 1][1]

    async def ask(self, question):
        count = len(self.received(m.Answer)) + 1
        question.token = count
        self.send(question)
        answer = await self.expect(m.Answer, count)
        assert answer.token == count
        return answer

    async def prepare(self, script, run=1, cwd="/"):
        spec = run_of(script, cwd)
        return await self.ask(m.Prepare(m.AttemptId(run, 0), spec, alone=True, first=False))

    async def start(self, script, run=1):
        assert isinstance(await self.prepare(script, run), m.Prepared)
        self.send(m.Start(0, 1, 1, 0, 1, "127.0.0.1", 1, 0))

    async def start_sleeper(self):
        await self.start(SLEEPER)
        return psutil.Process(int((await self.expect(m.Output)).data))

    def output(self):
        return b"".join(message.data for _, message in self.received(m.Output))


async def converse(conversation):
    hub = Hub()
    await hub.expect(m.Join)
    await asyncio.sleep(0)  # For the agent to begin.
    hub.send(m.Ack(0))
    await hub.ask(m.Configure("node0", "job-0", WINDOW))
    try:
        await asyncio.wait_for(conversation(hub), 60)
    finally:
        hub.send(m.Bye())
        await asyncio.wait([hub.agent])


def with_an_agent(conversation):
    """Runs it in a process of its own, since an agent ends all the children of its process."""

    @functools.wraps(conversation)
    def test(work):
        name = conversation.__name__
        code = f"import asyncio, {__name__} as t; asyncio.run(t.converse(t.{name}.conversation))"
        done = work.execute([sys.executable, "-c", code], cwd=None)
        assert (done.returncode, done.stderr) == (0, "")
        work.assert_nothing_is_left()

    del test.__wrapped__  # Or pytest would look for a fixture named hub.
    test.conversation = conversation
    return test


@with_an_agent
async def test_events_name_their_attempt(hub):
    for run in (1, 2):
        await hub.start(f"echo {run}; exit {run}", run)
        await hub.expect(m.RankExited, run)
        assert await hub.ask(m.Finish()) == m.Done(token=2 * run + 1)
    assert [(id.run, int(each.data)) for id, each in hub.received(m.Output)] == [(1, 1), (2, 2)]
    exits = [(id.run, each.exit.status) for id, each in hub.received(m.RankExited)]
    assert exits == [(1, 1), (2, 2)]


@with_an_agent
async def test_a_silent_hub_ends_the_agent_and_its_ranks(hub):
    rank = await hub.start_sleeper()
    sessions.TICK = 0.001
    await hub.agent
    assert not rank.is_running()


@with_an_agent
async def test_an_agent_that_can_be_replaced_ends_its_ranks_first_and_stays(hub):
    rank = await hub.start_sleeper()
    hub.send(m.Lease(replaceable=True))
    sessions.TICK = 0.1
    assert (await hub.expect(m.Bye)).again
    assert len(hub.received(m.Ack)) < 60
    while rank.is_running():
        await asyncio.sleep(0.01)
    assert not hub.agent.done()
    sessions.TICK = 0.001


@with_an_agent
async def test_a_hub_of_another_version_is_an_error(hub):
    hub.link.data_received(MAGIC + b"\0\1\0\0\0\0")
    with pytest.raises(TorchcrewError, match="install the same version"):
        await hub.agent


def test_a_hub_that_hangs_up_before_the_agent_serves_ends_it():
    async def hang_up_first():
        hub = Hub()
        hub.link.connection_lost(None)
        await asyncio.wait_for(hub.agent, 60)

    with pytest.raises(TorchcrewError, match="the hub"):
        asyncio.run(hang_up_first())


@with_an_agent
async def test_output_waits_for_credit_and_a_signal_does_not(hub):
    await hub.start("exec yes")
    await hub.expect(m.Output)
    await asyncio.sleep(0.3)
    sent = len(hub.output())
    assert WINDOW <= sent <= WINDOW + (1 << 16)
    hub.send(m.Written(0, sent))
    await hub.expect(m.Output, len(hub.received(m.Output)) + 1)
    hub.send(m.Signal(signal.SIGTERM, stop=True))
    ended = (await hub.expect(m.RankExited)).exit
    assert (ended.status, ended.stopped) == (-signal.SIGTERM, True)


@with_an_agent
async def test_orders_for_an_attempt_that_is_over_are_ignored(hub):
    rank = await hub.start_sleeper()
    for _ in range(2):
        assert isinstance(await hub.ask(m.Finish()), m.Done)
    assert not rank.is_running()
    for order in (m.Signal(15), m.Written(0, 9), m.Input(b"x"), m.DebugLine(0, "c"), m.Resize({})):
        hub.send(order)
    assert (await hub.ask(m.GetSnapshots())).snapshots == []
    assert len(hub.received(m.RankExited)) == 1 and not hub.received(m.Crashed)


@with_an_agent
async def test_a_finish_spares_the_attempt_that_is_close_behind_it(hub):
    hub.send(m.Prepare(m.AttemptId(1, 0), run_of("true"), alone=True, first=True))
    hub.send(m.Finish())
    hub.send(m.Prepare(m.AttemptId(2, 0), run_of("true"), alone=True, first=False, token=9))
    assert (await hub.expect(m.Prepared)).token == 9


@with_an_agent
async def test_devices_are_counted_for_a_total_that_comes_with_a_kind_of_device(hub):
    async def four_gpus(*_):
        return m.Devices("cuda", 4)

    Agent._count_devices = four_gpus
    spec = replace(run_of("true"), layout=Layout(per_host="gpu", total=4))
    prepared = await hub.ask(m.Prepare(m.AttemptId(1, 0), spec, alone=True, first=False))
    assert (prepared.accelerator, prepared.accelerators) == ("cuda", 4)


@with_an_agent
async def test_devices_are_counted_again_for_each_run(hub):
    counts = iter([4, 0, 3])

    def count(template, order):
        template.devices = m.Devices("cuda", next(counts))

    TemplateProcess.begin, agent.may_have_accelerators = count, lambda: True
    spec = replace(run_of("true"), layout=Layout(per_host="gpu"), env={"PATH": b"/bin:/usr/bin"})
    for run, expected in enumerate([4, 0, 3]):
        prepared = await hub.ask(m.Prepare(m.AttemptId(run, 0), spec, alone=True, first=False))
        assert prepared.accelerators == expected
        await hub.ask(m.Finish())


@with_an_agent
async def test_a_missing_folder_is_refused_as_bad_usage(hub):
    error = (await hub.prepare("true", cwd="/no/such")).error
    assert isinstance(error, UsageError) and "/no/such does not exist" in str(error)


@with_an_agent
async def test_an_unexpected_exception_goes_to_the_hub_with_its_traceback(hub):
    hub.send(m.Start(0, 1, 1, 0, 1, "127.0.0.1", 1, 0))  # Nothing has been prepared.
    assert "in _start\n" in (await hub.expect(m.Crashed)).traceback


@pytest.mark.linux
@pytest.mark.parametrize(("said", "pause"), [(0, 0), (1, 0), (2, 0), (2, 0.02), (2, 0.3)])
def test_a_hub_that_hangs_up_while_an_agent_starts_leaves_nothing(work, said, pause):
    spec = replace(run_of(""), command=Command("code", "pass"), env=pack(work.environment()))
    messages = [
        m.Configure("node0", "job-0", WINDOW),
        m.Prepare(m.AttemptId(1, 0), spec, alone=True, first=True),
    ]
    program = our_python("agent.main", "stdio", "job", "0")
    agent = Popen(program, env=work.environment(), stdin=PIPE, stdout=PIPE)
    with agent.stdout:
        with agent.stdin:
            agent.stdin.write(b"".join(map(encode, messages[:said])))
            agent.stdin.flush()
            if pause:
                assert agent.stdout.read1()
                time.sleep(pause)
        agent.wait(60)
    work.assert_nothing_is_left()
