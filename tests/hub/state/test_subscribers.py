"""Those who follow a run's log, attach a debugger, ask for stacks or send files."""

import signal

import pytest

from tests.hub.state.simulation import Client, Job
from torchcrew.errors import TorchcrewError
from torchcrew.hub.state import events
from torchcrew.hub.state.subscribers import KEPT_OUTPUT
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode


@pytest.fixture
def job():
    return Job(served=True).ready().start()


def client_that(job, request):
    client = Client(job)
    client.send(request)
    return client


def output(client):
    return b"".join(message.data for message in client.take(m.Output))


def pause(agent, kind="breakpoint"):
    agent.report(m.Prompt(agent.index, "t.py:3", "", "(Pdb) ", "reached a breakpoint", kind))


def test_a_follower_gets_the_past_and_then_the_rest(job):
    job.agents[0].report(m.Output(0, 1, b"a"))
    follower = client_that(job, m.GetLogs(follow=True))
    job.agents[1].report(m.Output(1, 1, b"b"))
    assert follower.one(m.Started) and output(follower) == b"ab" and not follower.inbox
    for agent in job.agents:
        agent.exit()
    job.finish()
    assert follower.inbox == [m.Done()]


def test_a_slow_follower_is_dropped_and_holds_nobody_back(job):
    slow, quick = (client_that(job, m.GetLogs(follow=True)) for _ in range(2))
    for client in (slow, job.client):
        job.step(events.Congested(client.connection))
    job.agents[0].report(m.Output(0, 1, b"a"))
    assert "faster than it is read" in str(slow.error())
    assert [output(client) for client in (slow, quick, job.client)] == [b"", b"a", b"a"]


def test_only_the_end_of_a_long_log_is_kept(job):
    for number in range(100):
        job.agents[0].report(m.Output(0, 1, bytes([number]) * 65536))
    reader = client_that(job, m.GetLogs())
    assert [type(message) for message in reader.inbox[:2]] == [m.Started, m.Notice]
    kept = output(reader)
    assert KEPT_OUTPUT - 2 * 65536 < len(kept) <= KEPT_OUTPUT and kept[-1] == 99


def test_what_every_host_says_is_told_once(job):
    notice = m.Notice(NoticeCode.IMPORT_OUTPUT, {"output": "a warning"})
    for agent in job.agents:
        agent.report(notice)
    assert job.client.inbox == [notice]


def test_ranks_that_pause_together_are_announced_together(job):
    for agent in job.agents:
        pause(agent)
        job.wait(0.15)
    expected = "ranks 0-1 reached a breakpoint at t.py:3. To attach, run: torchcrew debug"
    assert job.client.notices() == [expected]


def test_pdbs_answer_goes_to_the_debugger_that_asked(job):
    pause(job.agents[1])
    asker, other = (client_that(job, m.Attach()) for _ in range(2))
    assert asker.one(m.Prompt) == other.one(m.Prompt)
    asker.send(m.DebugLine(1, "p x"))
    asker.send(m.DebugLine(0, "p x"))  # It is not paused.
    assert [agent.inbox for agent in job.agents] == [[], [m.DebugLine(1, "p x")]]
    job.agents[1].report(m.Prompt(1, "t.py:3", "42\n", "(Pdb) "))
    assert (asker.one(m.Prompt).output, other.one(m.Prompt).output) == ("42\n", "")


@pytest.mark.parametrize(
    ("kind", "sent"),
    [("post_mortem", m.DebugLine(1, "continue")), ("breakpoint", m.Signal(signal.SIGINT, True))],
)
def test_quit_goes_by_the_kind_of_pause_and_not_by_its_words(job, kind, sent):
    pause(job.agents[1], kind)
    client_that(job, m.Quit())
    assert job.agents[1].inbox[0] == sent


def test_stacks_come_for_every_rank_though_a_host_is_silent(job):
    asker = client_that(job, m.GetSnapshots())
    job.agents[0].show()
    job.wait(5)
    assert [each.state for each in asker.one(m.Snapshots).snapshots] == ["running", "unwatched"]


@pytest.mark.parametrize(
    ("answer", "wanted"), [(m.Done(), []), (m.Refusal(TorchcrewError("disk full")), ["a.py"])]
)
def test_a_file_is_sent_again_unless_every_mirror_has_written_it(answer, wanted):
    job = Job(served=True)
    for agent in job.agents:
        agent.join()
    for agent in job.agents:
        agent.answer(m.Configure, m.Configured(mirrored=agent.index == 1))
    (shared, mirror), files = job.agents, m.FileList({"a.py": "1"})
    job.client.send(files)
    assert job.client.one(m.Wanted).paths == ["a.py"] and mirror.one(m.Commit)
    job.client.send(m.FileChunk("a.py", 0o644, b"x", True))
    job.client.send(m.Commit())
    assert mirror.one(m.FileChunk) and not shared.inbox and not job.client.inbox
    mirror.answer(m.Commit, answer)
    assert job.client.one(type(answer))
    job.client.send(files)
    assert job.client.one(m.Wanted).paths == wanted
