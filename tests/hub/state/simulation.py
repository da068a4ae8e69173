"""A hub's state machine on a fake clock, with the tests in the roles of clients and agents."""

import itertools
import signal
from collections import defaultdict

from torchcrew import __version__
from torchcrew.cluster.hosts import Host
from torchcrew.cluster.layout import Layout
from torchcrew.diagnosis.observations import Call, Category, Raised, RankExit, Snapshot
from torchcrew.hub.state import events
from torchcrew.hub.state.hub import HubState
from torchcrew.protocol import messages as m
from torchcrew.protocol.frames import FrameParser, encode
from torchcrew.protocol.spec import Command, HubConfig, RunSpec

BAD_BATCH = Raised("ValueError", "bad batch")
PEER_LOST = Raised(
    "RuntimeError", "Connection closed by peer [10.0.0.1]:4242", category=Category.CONNECTION_LOST
)


class Peer:
    """The far end of one connection. `inbox` has what the hub has sent, as its link decodes it."""

    def __init__(self, job, incoming):
        self.job, self.connection = job, next(job.connections)
        self.inbox, self.connected = [], True
        self.parser = FrameParser(incoming)
        job.peers[self.connection] = self

    def take(self, kind):
        """Remove and return the messages of one kind."""
        taken = [message for message in self.inbox if isinstance(message, kind)]
        self.inbox = [message for message in self.inbox if not isinstance(message, kind)]
        return taken

    def one(self, kind):
        [message] = self.take(kind)
        return message

    def disconnect(self, reason="its connection closed"):
        self.connected = False
        self.job.step(events.Disconnected(self.connection, reason, self.job.now))


class Client(Peer):
    def __init__(self, job):
        super().__init__(job, m.HubToClient)

    def send(self, message):
        self.job.step(events.FromClient(self.connection, message))

    def launch(self, **options):
        options = {"layout": Layout(per_host=1), **options}
        spec = RunSpec(command=Command("script", "t.py"), cwd="/", env={}, run_id="x", **options)
        self.send(m.RunRequest(spec))

    def notices(self):
        return [notice.text for notice in self.take(m.Notice)]

    def error(self):
        return self.one(m.Refusal).error

    def status(self):
        self.send(m.GetStatus())
        return self.one(m.HubStatus)


class Agent(Peer):
    """The agent of one host. Unless a test asks for more, its index is also its one rank."""

    def __init__(self, job, index):
        super().__init__(job, m.HubToAgent)
        self.index, self.host, self.attempt = index, f"node{index}", None

    def send(self, message):
        self.job.step(events.FromAgent(self.connection, message))

    def answer(self, kind, answer):
        question = self.one(kind)
        answer.token = question.token
        self.send(answer)
        return question

    def join(self, version=__version__):
        self.send(m.Join(self.index, version, f"10.0.0.{self.index}", "10.0.0.99"))

    def prepare(self):
        self.attempt = self.answer(m.Prepare, m.Prepared(port=29500)).id

    def report(self, event):
        self.send(m.FromAttempt(self.attempt, event))

    def ending(self, status=0, raised=None, **more):
        now = self.job.now
        return RankExit(
            rank=self.index, host=self.host, time=now, status=status, raised=raised, **more
        )

    def exit(self, *how, gone=True, **more):
        self.report(m.RankExited(self.ending(*how, **more), gone))

    def show(self, *, waiting=False, **more):
        """Answer the request for snapshots."""
        calls = (Call("world", "all_reduce", 7, waited=3.0),) if waiting else ()
        snapshot = Snapshot(rank=self.index, host=self.host, calls=calls, **more)
        self.answer(m.GetSnapshots, m.Snapshots([snapshot]))

    def finish(self):
        self.take(m.StopWaiting)
        self.answer(m.Finish, m.Done())


class Job:
    """A job whose agents have yet to join. Unless it is served, `client` is its owner."""

    def __init__(self, hosts=2, **config):
        self.now, self.connections, self.peers = 1000.0, itertools.count(), {}
        self.effects = defaultdict(list)  # By class, all but Send.
        self.client = Client(self)
        self.agents = [Agent(self, index) for index in range(hosts)]
        hosts = tuple(Host(agent.host) for agent in self.agents)
        config = HubConfig(**{"name": "job", "hosts": hosts, "starter": "srun", **config})
        owner = None if config.served else self.client.connection
        self.state = HubState(config, {}, owner, self.now)
        self.step(events.Tick())

    @property
    def end_reason(self):
        [reason] = [end.reason for end in self.effects[events.End]] or [None]
        return reason

    @property
    def phase(self):
        return self.state.run.attempt.phase

    def step(self, event):
        for effect in self.state.step(event, self.now):
            if isinstance(effect, events.Send):
                frames = b"".join(map(encode, effect.messages))
                for peer in map(self.peers.get, effect.connections):
                    peer.inbox += peer.parser.feed(frames)
            else:
                self.effects[type(effect)].append(effect)
                if isinstance(effect, events.Close):
                    self.peers[effect.connection].connected = False
        assert self.state.wake_at > self.now

    def wait(self, seconds):
        until = self.now + seconds
        while self.state.wake_at <= until:
            self.now = self.state.wake_at
            self.step(events.Tick())
        self.now = until

    def ready(self):
        for agent in self.agents:
            agent.join()
        for agent in self.agents:
            agent.answer(m.Configure, m.Configured())
        return self

    def start(self, **options):
        """Launch a run, and take it to where its ranks have started."""
        self.client.launch(**options)
        return self.prepare()

    def prepare(self):
        for agent in self.agents:
            agent.prepare()
        for agent in self.agents:
            agent.one(m.Start)
        self.client.one(m.Started)
        return self

    def finish(self):
        for agent in self.agents:
            if agent.connected:
                agent.finish()


STOP = m.Signal(signal.SIGTERM, stop=True)


def fail(job):
    """Rank 1 raises, and rank 0 is stopped."""
    job.agents[1].exit(1, BAD_BATCH)
    job.wait(0.3)
    assert [agent.one(m.Signal) for agent in job.agents] == [STOP, STOP]
    job.agents[0].exit(-signal.SIGTERM, stopped=True)
    job.finish()
