"""What holds whatever the order of events, and however many hosts there are."""

import random
import signal
import sys

import pytest

from tests.hub.state.simulation import BAD_BATCH, PEER_LOST, Client, Job
from torchcrew.diagnosis.observations import SafeStep, Snapshot
from torchcrew.protocol import messages as m


class Chaos:
    """Agents that answer late, twice or never, whose ranks do anything, and restless clients."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.job = Job(hosts=3, served=True)
        self.clients = []  # Each has launched one run.
        self.said = []  # What agents have sent, which they may send again at any time.
        self.alive = set()  # Agents that have started ranks, and were not told to kill them.
        self.asked = {agent: [] for agent in self.job.agents}
        for agent in self.job.agents:
            agent.join()

    def act(self):
        weights = {
            self.answer: 40,
            self.rank_event: 12,
            self.repeat: 8,
            self.let_time_pass: 8,
            self.launch: 4,
            self.meddle: 3,
            self.lose_a_host: 0.15,
        }
        [action] = self.random.choices(list(weights), list(weights.values()))
        action(self.random.choice(self.job.agents))
        self.read_orders()

    def read_orders(self):
        for agent in self.job.agents:
            for order in agent.take(m.Message):
                if isinstance(order, m.Prepare | m.Start):
                    assert agent not in self.alive, "two attempts overlap"
                if isinstance(order, m.Prepare):
                    agent.attempt = order.id
                elif isinstance(order, m.Start):
                    self.alive.add(agent)
                elif isinstance(order, m.Finish):
                    self.alive.discard(agent)
                if isinstance(order, m.Question):
                    self.asked[agent].append(order)

    def say(self, agent, message):
        self.said.append((agent, message))
        if agent.connected:
            agent.send(message)

    def answer(self, agent):
        if questions := self.asked[agent]:
            question = questions.pop(self.random.randrange(len(questions)))
            snapshot = Snapshot(rank=agent.index, host=agent.host)
            answers = {
                m.Configure: m.Configured(),
                m.Prepare: m.Prepared(),
                m.GetSnapshots: m.Snapshots([snapshot]),
                m.Finish: m.Done(),
            }
            answer = answers[type(question)]
            answer.token = question.token
            self.say(agent, answer)

    def rank_event(self, agent):
        if agent in self.alive:
            rank, choose = agent.index, self.random.choice
            ending = agent.ending(*choose([(0,), (0,), (-9,), (1, BAD_BATCH), (1, PEER_LOST)]))
            happenings = [
                *(m.RankExited(ending, gone) for gone in (True, True, not ending.status)),
                m.Output(rank, 1, repr(agent.attempt).encode()),
                m.Waiting(rank, 20),
                m.Moving(rank),
                m.Prompt(rank, "t.py:1", "", "(Pdb) ", "raised", "post_mortem"),
                m.Resumed(rank),
                m.Autosaving(rank, {"/runs": 5.0}),
                m.Saved(SafeStep("/runs", 3), final=choose([True, False])),
            ]
            self.say(agent, m.FromAttempt(agent.attempt, choose(happenings)))

    def repeat(self, _):
        if self.said:
            self.say(*self.random.choice(self.said))

    def let_time_pass(self, _):
        self.job.wait(self.random.choice([0.1, 0.5, 6, 25]))

    def launch(self, _):
        self.clients.append(Client(self.job))
        restarts, post_mortem = self.random.randrange(3), self.random.random() < 0.3
        self.clients[-1].launch(max_restarts=restarts, post_mortem=post_mortem, stall_timeout=30)

    def meddle(self, _):
        if clients := [each for each in self.clients if each.connected and not outcomes(each)]:
            client = self.random.choice(clients)
            stop = m.Signal(signal.SIGINT, stop=True, at_once=self.random.random() < 0.5)
            message = self.random.choice([stop, m.Quit(), m.GetSnapshots(), m.Attach(), None])
            client.send(message) if message else client.disconnect()

    def lose_a_host(self, agent):
        if agent.connected:
            agent.disconnect()


def outcomes(client):
    return [message for message in client.inbox if isinstance(message, m.Ended | m.Refusal)]


def check_story(client):
    """One outcome, and before it only the output and reports of the attempt in progress."""
    attempts, sources = [], set()
    for message in client.inbox:
        match message:
            case m.Started():
                attempts.append(message.attempt)
                sources.clear()
            case m.Output():
                sources.add(message.data)
                assert len(sources) == 1 and f"attempt={attempts[-1]}".encode() in message.data
            case m.Failed():
                assert message.report.attempt == attempts[-1]
    assert attempts == list(range(len(attempts))) and len(attempts) <= 3
    assert len(outcomes(client)) == 1 or not client.connected


def test_every_launch_gets_one_outcome_and_a_stopped_job_leaves_no_rank():
    statuses = set()
    for seed in range(150):
        chaos = Chaos(seed)
        for _ in range(400):
            chaos.act()
        chaos.job.step(m.Signal(signal.SIGTERM, stop=True))
        chaos.job.wait(60)  # No agent answers any more.
        chaos.read_orders()
        assert chaos.job.end_reason, seed
        assert not any(agent.connected for agent in chaos.alive), seed
        for client in chaos.clients:
            check_story(client)
            statuses.update(ended.status for ended in client.take(m.Ended))
    assert statuses >= {0, 1, 130, 137, 143}  # Or the test has stopped reaching far.


def lines_run(action):
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)
    return lines


@pytest.mark.parametrize(
    "happen",
    [
        lambda agent: agent.report(m.Output(agent.index, 1, b"a line")),
        lambda agent: agent.job.client.send(m.Written(agent.index, 6)),
        lambda agent: agent.report(m.Waiting(agent.index, 20)),
        lambda agent: agent.exit(1, PEER_LOST),
        lambda agent: agent.show(),
        lambda agent: agent.disconnect(),
    ],
    ids=["output", "credit", "waiting", "exit", "answer", "loss"],
)
def test_an_event_takes_as_many_lines_of_code_with_many_hosts_as_with_few(happen):
    def cost(hosts):
        job = Job(hosts).ready().start()
        job.client.send(m.GetSnapshots())
        for agent in job.agents[1:-1]:
            happen(agent)
        return lines_run(lambda: happen(job.agents[-1]))

    assert cost(200) == cost(4)
