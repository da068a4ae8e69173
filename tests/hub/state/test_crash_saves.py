"""The hub's part in a save at a failure."""

import signal

import pytest

from tests.hub.state.simulation import BAD_BATCH, Job
from torchcrew.diagnosis.observations import SafeStep
from torchcrew.protocol import messages as m


@pytest.fixture
def job():
    job = Job().ready().start()
    for agent in job.agents:
        agent.report(m.Autosaving(agent.index, {"/runs": 30.0}))
    job.agents[0].report(m.Saved(SafeStep("/runs", 10)))
    return job


def last_line(job):
    job.wait(6)
    job.finish()
    return job.client.one(m.Failed).report.text.splitlines()[-1]


def test_the_ranks_are_stopped_only_once_they_have_saved(job):
    first, second = job.agents
    second.exit(1, BAD_BATCH, gone=False)
    assert first.one(m.SaveLastCall).gone == ()
    job.wait(20)
    second.exit(1, BAD_BATCH)
    assert first.one(m.SaveLastCall).gone == (1,) and not first.take(m.Signal)
    first.report(m.Saved(SafeStep("/runs", 17, at_failure=True, lost=(1,)), final=True))
    assert first.one(m.Signal).stop
    assert last_line(job) == (
        "The run is safe at step 17, saved at the failure in /runs. "
        "A resume is inexact: the random state of rank 1 is lost."
    )


def test_ranks_that_never_answer_are_stopped_at_the_deadline(job):
    job.agents[1].exit(3)
    job.wait(33)
    assert last_line(job) == (
        "The run is safe at step 10, in /runs. "
        "No later step could be saved: the ranks did not finish saving in time."
    )
    assert job.client.one(m.Ended).status == 3


def test_without_survivors_the_last_regular_checkpoint_is_named(job):
    for agent in job.agents:
        agent.exit(-signal.SIGKILL)
    assert last_line(job) == (
        "The run is safe at step 10, in /runs. "
        "No later step could be saved: no rank was left to save."
    )


def test_a_checkpointer_that_the_script_has_dropped_is_not_waited_for(job):
    job.agents[1].exit(1, BAD_BATCH, gone=False)
    for agent in job.agents:
        agent.report(m.Autosaving(agent.index, {}))
    job.wait(0.5)
    assert job.agents[0].one(m.Signal).stop
    assert last_line(job) == (
        "The run is safe at step 10, in /runs. No later step could be saved: the script no longer "
        "held its Checkpointer."
    )
