"""When a stall is looked at, reported and ended."""

import pytest

from tests.hub.state.simulation import Job
from torchcrew.diagnosis.observations import Frame
from torchcrew.hub.state import events
from torchcrew.protocol import messages as m


def stalled(seconds=20, **options):
    """A job whose rank 0 has just said that it has waited this long."""
    job = Job().ready().start(**options)
    job.agents[0].report(m.Waiting(0, seconds))
    job.began = job.now - seconds
    return job


def next_look(job, **absent):
    """Answer the next request for snapshots, and return how long the stall has lasted."""
    while not any(isinstance(each, m.GetSnapshots) for each in job.agents[0].inbox):
        assert job.now - job.began < 1000
        job.wait(0.1)
    job.agents[0].show(waiting=True)
    job.agents[1].show(**absent)
    return pytest.approx(job.now - job.began, abs=1)


def test_a_stall_is_reported_once_and_looked_at_ever_more_rarely():
    job = stalled()
    assert [next_look(job) for _ in range(3)] == [20, 40, 81]
    headline = job.client.one(m.Stalled).report.text.splitlines()[0]
    assert headline == "Root cause: rank 1 on node1 has not entered all_reduce #7 for 20 s"


def test_a_run_that_moves_again_says_so_and_is_left_alone():
    job = stalled()
    next_look(job)
    job.wait(10)
    job.agents[0].report(m.Moving(0))
    job.wait(1000)
    assert job.client.notices() == ["the run is moving again, after 30 s"]
    assert not job.agents[0].inbox


def test_a_wait_that_ends_before_anyone_looks_goes_unmentioned():
    job = stalled()
    job.agents[0].report(m.Moving(0))
    job.wait(1000)
    assert not job.client.inbox and not job.agents[0].inbox


def test_the_timeout_ends_the_run_on_time():
    job = stalled(stall_timeout=50)
    assert [next_look(job) for _ in range(3)] == [20, 40, 50]
    job.wait(5)
    job.finish()
    assert job.client.one(m.Failed).report.rank == 1
    assert job.client.one(m.Ended).status == 124


def test_the_timeout_counts_from_the_last_work_of_the_awaited_rank():
    job = stalled(stall_timeout=50)
    assert [next_look(job, idle=0) for _ in range(3)] == [20, 40, 81]
    assert job.client.one(m.Stalled).report.rank == 1
    assert [next_look(job, idle=idle) for idle in (30, 50)] == [131, 151]
    job.wait(5)
    job.finish()
    assert job.client.one(m.Ended).status == 124


def test_time_in_the_debugger_does_not_count():
    job = stalled(30, stall_after=0, stall_timeout=30)
    job.agents[1].report(m.Prompt(1, "t.py:3", "", "(Pdb) ", "reached a breakpoint"))
    job.wait(500)
    job.agents[1].report(m.Resumed(1))
    assert next_look(job) == 30 + 500 + 30


def test_a_host_that_does_not_show_its_ranks_delays_the_report_by_seconds():
    job = stalled()
    job.wait(0.2)
    job.agents[0].show(waiting=True)
    job.wait(4.8)
    assert not job.client.inbox
    job.wait(0.2)
    report = job.client.one(m.Stalled).report
    assert (report.rank, report.likely) == (1, True)


def test_a_barrier_is_reported_again_only_for_a_far_longer_wait():
    job = stalled()
    for epoch in range(3):
        next_look(job, stack=(Frame("t.py", epoch, "evaluate"),))
        job.wait(10)
        job.agents[0].report(m.Moving(0))
        job.wait(100)
        job.agents[0].report(m.Waiting(0, 20))
        job.began = job.now - 20
    assert len(job.client.take(m.Stalled)) == 1
    assert [next_look(job) for _ in range(4)] == [20, 40, 81, 162]
    assert "for 161 s" in job.client.one(m.Stalled).report.headline


def test_a_suspension_during_a_wait_does_not_count():
    job = stalled(stall_after=0, stall_timeout=30)
    job.wait(1)
    job.now += 500
    job.step(events.Tick())
    assert next_look(job) == 20 + 1 + 500 + 30


def test_a_run_hangs_only_while_every_live_rank_is_still():
    job = Job(hosts=3).ready().start(stall_timeout=30)
    job.agents[2].exit()
    job.agents[0].report(m.Still((0,), 20))
    job.wait(500)
    assert not job.agents[0].inbox
    job.agents[1].report(m.Still((1,), 20))
    for seconds in (0.2, 10):
        job.wait(seconds)
        for agent, state in zip(job.agents, ("running", "running", "exited"), strict=True):
            agent.show(state=state)
    headline = "Root cause: unknown: a likely hang: nothing has moved on any rank for 20 s"
    assert job.client.one(m.Stalled).report.headline == headline
    job.wait(5)
    job.finish()
    assert job.client.one(m.Ended).status == 124


def test_a_groups_timeout_does_not_end_ranks_that_wait_in_no_group():
    job = Job().ready().start()
    job.agents[0].report(m.Waiting(0, 1, timeout=5))
    job.agents[0].report(m.Moving(0))
    for agent in job.agents:
        agent.report(m.Still((agent.index,), 20))
    job.wait(0.2)
    for agent in job.agents:
        agent.show()
    assert job.client.one(m.Stalled).report.likely
    assert not job.agents[0].inbox
