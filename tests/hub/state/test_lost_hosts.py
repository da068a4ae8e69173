"""A host that is lost, or whose agent crashes, in each phase of a job."""

import signal

import pytest

from tests.hub.state.simulation import BAD_BATCH, PEER_LOST, Job
from torchcrew.hub.state import events
from torchcrew.hub.state.attempt import AttemptPhase
from torchcrew.protocol import messages as m

SILENT = "it has been silent for 15 s"


def in_phase(phase):
    """A job of three hosts, whose rank 0 has failed unless the phase is RUNNING."""
    job = Job(hosts=3).ready().start(max_restarts=1, post_mortem=phase is AttemptPhase.POST_MORTEM)
    first = job.agents[0]
    if phase is AttemptPhase.POST_MORTEM:
        first.report(m.Prompt(0, "t.py:1", "", "(Pdb) ", "raised", "post_mortem"))
    if phase is AttemptPhase.SAVING:
        first.report(m.Autosaving(0, {"/runs": 5.0}))
    if phase is not AttemptPhase.RUNNING:
        is_victim = phase in (AttemptPhase.AWAITING_CULPRIT, AttemptPhase.INSPECTING)
        first.exit(1, PEER_LOST if is_victim else BAD_BATCH, gone=False)
    while job.phase is not phase:
        job.wait(0.1)
    return job


def test_while_others_join():
    job = Job()
    job.client.launch()
    job.agents[0].join()
    job.agents[0].disconnect(SILENT)
    assert str(job.client.error()) == f"node0 was lost while the others were starting: {SILENT}"


def test_while_it_is_configured():
    job = Job()
    job.client.launch()
    for agent in job.agents:
        agent.join()
    job.agents[1].disconnect(SILENT)
    job.agents[0].answer(m.Configure, m.Configured())
    job.finish()
    assert str(job.client.error()) == f"node1 was lost: {SILENT}"


def test_between_runs():
    job = Job(served=True).ready()
    job.agents[1].disconnect(SILENT)
    assert job.end_reason == f"node1 was lost, since {SILENT}"
    job.client.launch()
    assert str(job.client.error()) == f"the job is ending: {job.end_reason}"


def test_while_it_prepares():
    job = Job().ready()
    job.client.launch()
    job.agents[1].disconnect(SILENT)
    job.agents[0].prepare()
    assert job.end_reason is None  # The other host has yet to let go of its port.
    job.finish()
    assert str(job.client.error()) == f"node1 was lost: {SILENT}"
    assert job.end_reason and not job.agents[0].take(m.Start)


def test_after_it_has_prepared():
    job = Job().ready()
    job.client.launch()
    job.agents[1].prepare()
    job.agents[1].disconnect(SILENT)
    job.agents[0].prepare()
    job.wait(30)
    assert job.client.one(m.Failed).report.text.startswith("Root cause: rank 1 on node1 was lost")


@pytest.mark.parametrize("phase", AttemptPhase)
def test_during_an_attempt_it_ends_the_run_and_the_job_with_no_restart(phase):
    job = in_phase(phase)
    job.agents[2].disconnect(SILENT)
    if phase is AttemptPhase.POST_MORTEM:
        job.agents[0].report(m.Resumed(0))
    job.wait(13)
    assert job.phase is AttemptPhase.KILLING and job.end_reason is None
    job.finish()
    report = job.client.one(m.Failed).report
    assert report.rank == 2 and SILENT in report.text
    assert job.client.one(m.Ended).status == 1
    assert job.end_reason == f"node2 was lost, since {SILENT}"
    assert not job.agents[0].take(m.Prepare)


def test_after_its_ranks_have_succeeded_the_run_does_too():
    job = Job().ready().start()
    job.agents[1].exit()
    job.agents[1].disconnect()
    job.agents[0].exit()
    job.finish()
    assert job.client.inbox == [m.Ended(0)]


def test_while_the_run_is_being_stopped_nobody_is_blamed():
    job = Job().ready().start()
    job.client.send(m.Signal(signal.SIGINT, stop=True))
    job.agents[1].disconnect()
    job.agents[0].exit(-signal.SIGINT, stopped=True)
    job.finish()
    assert job.client.inbox == [m.Ended(130)]


def test_a_host_that_does_not_confirm_the_kill_is_not_awaited_for_ever():
    job = Job().ready().start()
    for agent in job.agents:
        agent.exit()
    job.agents[0].finish()
    job.wait(19.9)
    assert not job.client.inbox
    job.wait(0.1)
    assert job.client.inbox == [m.Ended(0)]


@pytest.mark.parametrize("phase", AttemptPhase)
def test_an_agent_that_crashes_ends_the_run_at_once_with_its_traceback(phase):
    job = in_phase(phase)
    job.agents[2].send(m.Crashed("Traceback ...\nAttributeError: x\n"))
    assert not job.agents[2].connected
    job.finish()
    expected = "a bug in torchcrew's agent on node2:\nTraceback ...\nAttributeError: x"
    assert str(job.client.error()) == expected
    assert job.end_reason == "of a bug in torchcrew" and not job.client.take(m.Failed)


def test_an_agent_that_crashes_while_it_prepares():
    job = Job().ready()
    job.client.launch()
    job.agents[0].send(m.Crashed("AttributeError: x"))
    job.finish()
    assert str(job.client.error()).endswith("AttributeError: x")


def test_a_crash_between_runs_goes_to_the_jobs_log():
    job = Job(served=True).ready()
    job.agents[0].send(m.Crashed("AttributeError: x"))
    [log] = job.effects[events.Log]
    assert log.text.endswith("AttributeError: x") and job.end_reason == "of a bug in torchcrew"
