"""A run's course: its start, its failures and restarts, stops, and messages that come too late."""

import signal

import pytest

from tests.hub.state.simulation import BAD_BATCH, PEER_LOST, STOP, Client, Job, fail
from torchcrew.cluster.layout import Layout
from torchcrew.errors import UsageError
from torchcrew.protocol import messages as m


@pytest.fixture
def job():
    return Job(served=True).ready()


def succeed(job):
    for agent in job.agents:
        agent.exit()
    job.finish()


def test_ranks_are_placed_in_order_and_meet_on_the_first_host(job):
    job.client.launch(layout=Layout(total=5))
    assert [agent.answer(m.Prepare, m.Prepared(port=7)).first for agent in job.agents] == [1, 0]
    assert job.client.one(m.Started).counts == [3, 2]
    assert [agent.one(m.Start) for agent in job.agents] == [
        m.Start(0, 3, 5, 0, 2, "10.0.0.0", 7, 0),
        m.Start(3, 2, 5, 1, 2, "10.0.0.0", 7, 0),
    ]
    job.client.send(m.Written(3, 100))
    job.client.send(m.Input(b"y\n"))
    assert [agent.inbox for agent in job.agents] == [[m.Input(b"y\n")], [m.Written(3, 100)]]


@pytest.mark.parametrize("layout", [Layout(hosts=3), Layout(per_host=2, total=3)])
def test_a_layout_that_cannot_be_met_is_bad_usage_and_leaves_the_job_ready(job, layout):
    job.client.launch(layout=layout)
    for agent in job.agents:
        for question in agent.take(m.Prepare):
            agent.send(m.Prepared(token=question.token))
    job.finish()
    assert isinstance(job.client.error(), UsageError)
    succeed(job.start())
    assert job.client.inbox == [m.Ended(0)]


def test_a_host_that_cannot_start_its_ranks_ends_the_run_with_that_error(job):
    job.start(max_restarts=3).agents[1].report(m.Refusal(UsageError("no room for the logs")))
    job.finish()
    assert str(job.client.error()) == "no room for the logs" and not job.client.inbox


def test_a_failed_run_is_restarted_as_often_as_it_may_be(job):
    fail(job.start(max_restarts=1))
    assert job.client.notices() == ["restart 1 of 1"]
    fail(job.prepare())
    reports = [failed.report for failed in job.client.take(m.Failed)]
    assert [(report.attempt, report.rank) for report in reports] == [(0, 1), (1, 1)]
    assert job.client.inbox == [m.Ended(1)]
    assert (job.client.status().runs, job.client.status().last_status) == (1, 1)


def test_a_stop_during_a_restart_starts_no_rank(job):
    fail(job.start(max_restarts=1))
    job.agents[0].prepare()
    job.client.send(m.Signal(signal.SIGINT, stop=True))
    job.agents[1].prepare()
    job.finish()
    assert job.client.one(m.Ended).status == 130
    assert not any(agent.inbox for agent in job.agents)


def test_a_stop_while_a_failure_is_cleared_away_prevents_the_restart(job):
    job.start(max_restarts=1).agents[1].exit(1, BAD_BATCH)
    job.wait(6)
    job.client.send(m.Signal(signal.SIGINT, stop=True))
    job.finish()
    assert job.client.one(m.Failed).report.rank == 1
    assert job.client.inbox == [m.Ended(130)]


def test_a_culprit_that_reports_after_its_victim_is_waited_for(job):
    job.start().agents[0].exit(1, PEER_LOST)
    job.wait(5)
    assert not job.agents[1].inbox
    job.agents[1].exit(1, BAD_BATCH)
    job.finish()
    assert job.client.one(m.Failed).report.rank == 1


def test_a_culprit_that_never_reports_is_inspected_before_it_is_stopped(job):
    job.start().agents[0].exit(1, PEER_LOST)
    job.wait(5.31)
    assert not job.agents[1].take(m.Signal)
    job.agents[0].show(state="exited")
    job.agents[1].show(handling="ValueError: bad batch")
    job.agents[1].exit(-signal.SIGTERM, stopped=True)
    job.finish()
    report = job.client.one(m.Failed).report
    assert (report.rank, report.likely) == (1, True) and "still handling it" in report.text


@pytest.mark.parametrize(("number", "grace"), [(signal.SIGTERM, 30), (signal.SIGPIPE, 5)])
def test_ranks_that_are_stopped_have_their_time(job, number, grace):
    job.start().client.send(m.Signal(number, stop=True))
    job.wait(grace - 0.1)
    assert job.agents[0].take(m.Signal) == [STOP] and not job.agents[0].take(m.Finish)
    job.wait(0.2)
    job.finish()
    assert job.client.inbox == [m.Ended(128 + number)]


@pytest.mark.parametrize(("number", "killed"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_only_ctrl_c_kills_deadlocked_ranks_early(job, number, killed):
    job.start().client.send(m.Signal(number, stop=True))
    while not any(isinstance(each, m.GetSnapshots) for each in job.agents[0].inbox):
        job.wait(0.1)
    job.agents[0].show(waiting=True)
    job.agents[1].show(state="exited")
    assert job.agents[0].take(m.StopWaiting)
    assert bool(job.agents[0].take(m.Finish)) is killed


def test_a_second_ctrl_c_kills_at_once(job):
    job.start()
    for at_once in (False, True):
        job.client.send(m.Signal(signal.SIGINT, stop=True, at_once=at_once))
    job.finish()
    assert job.client.inbox == [m.Ended(130)]


def test_a_signal_that_the_scheduler_sends_to_every_process_reaches_the_ranks_once(job):
    job.start()
    for _ in range(2):
        job.step(m.Signal(signal.SIGUSR1, stop=False))
        for agent in job.agents:
            agent.send(m.Signal(signal.SIGUSR1))
        assert job.agents[0].take(m.Signal) == [m.Signal(signal.SIGUSR1)]
        job.wait(1)


@pytest.mark.parametrize("restart", [True, False], ids=["attempt", "run"])
def test_the_events_of_an_earlier_one_are_ignored(job, restart):
    job.start(max_restarts=int(restart))
    late = job.agents[1]
    earlier = late.attempt
    fail(job)
    job.prepare() if restart else job.start()
    job.client.inbox.clear()
    current, late.attempt = late.attempt, earlier
    late.exit(1, BAD_BATCH)
    for event in (m.Output(1, 1, b"old"), m.Waiting(1, 99), m.Refusal(UsageError("old"))):
        late.report(event)
    job.wait(60)
    assert not job.client.inbox and not late.inbox
    late.attempt = current
    succeed(job)
    assert job.client.inbox == [m.Ended(0)]


def test_the_answer_to_an_abandoned_question_is_not_taken_for_the_next_ones(job):
    job.client.launch()
    abandoned = [agent.one(m.Prepare) for agent in job.agents]
    job.client.send(STOP)
    job.wait(1)
    assert job.client.one(m.Ended).status == 143
    job.client.launch()
    for agent, question in zip(job.agents, abandoned, strict=True):
        agent.send(m.Prepared(token=question.token))
        agent.finish()
    assert not job.client.inbox
    job.prepare()


def test_repeated_messages_count_once(job):
    job.client.launch()
    first, second = job.agents
    question = first.one(m.Prepare)
    first.attempt = question.id
    for _ in range(2):
        first.send(m.Prepared(token=question.token))
    assert not job.client.inbox
    second.prepare()
    for _ in range(2):
        first.exit()
    first.exit(1, BAD_BATCH, gone=False)
    first.report(m.Prompt(0, "t.py:1", "", "(Pdb) ", "reached a breakpoint"))
    job.wait(60)
    assert not first.take(m.Finish | m.Signal) and job.client.status().paused == []
    second.exit()
    job.finish()
    assert job.client.one(m.Ended).status == 0


def test_a_second_client_is_refused_and_cannot_signal_the_run(job):
    other = Client(job.start())
    other.launch()
    assert "the job is busy running t.py" in str(other.error())
    other.send(STOP)
    assert not job.agents[0].inbox


def test_a_run_whose_client_is_killed_gives_way_to_the_next(job):
    job.start().client.disconnect()
    job.client = Client(job)
    job.client.launch()
    job.client.send(m.Attach())  # As it does at a terminal.
    assert job.client.one(m.Done) and not job.client.inbox
    job.finish()
    succeed(job.prepare())
    assert job.client.inbox == [m.Ended(0)]


def test_a_run_that_is_stopped_while_it_waits_for_the_last_never_starts(job):
    job.start().client.disconnect()
    job.client = Client(job)
    job.client.launch()
    job.client.send(m.Signal(signal.SIGINT, stop=True))
    assert job.client.inbox == [m.Ended(130)]
    job.finish()
    assert job.client.status().state == "ready"


def test_a_job_ends_with_its_owner_once_the_ranks_are_dead():
    job = Job().ready().start()
    job.client.disconnect()
    assert job.end_reason is None
    job.finish()
    assert job.end_reason


def test_a_shutdown_lets_the_ranks_save(job):
    Client(job.start()).send(m.Shutdown())
    job.wait(29)
    assert job.client.notices() == ["the job is being stopped"] and job.end_reason is None
    succeed(job)
    assert (job.client.inbox, job.end_reason) == ([m.Ended(143)], "it was stopped")


def test_the_idle_timeout_counts_from_the_end_of_the_last_run():
    job = Job(served=True, idle_timeout=10).ready().start()
    job.wait(500)
    succeed(job)
    job.wait(9.9)
    assert job.client.status().state == "ready" and job.end_reason is None
    job.wait(0.2)
    assert job.end_reason == "it was idle for 10 s"


def test_a_job_that_nobody_has_used_yet_waits_for_its_creator():
    job = Job(served=True, idle_timeout=1).ready()
    job.wait(59.9)
    assert job.end_reason is None
    job.wait(0.2)
    assert job.end_reason == "it was idle for 1 s"
