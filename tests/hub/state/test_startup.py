"""A job's start, and what is said of the hosts that do not come."""

import subprocess
import sys

import pytest

from tests.hub.state.simulation import Agent, Job
from torchcrew.errors import UsageError
from torchcrew.hub.state import events
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import HostStartError
from torchcrew.schedulers import mpi

BOTH = ["node0", "node1"]


@pytest.fixture
def job():
    """Its client has asked for a run, and only the first of two agents has joined."""
    job = Job()
    job.client.launch()
    job.agents[0].join()
    return job


def refusal(job):
    job.wait(1)
    return job.client.error()


def test_a_run_waits_for_every_host_and_then_the_token_is_revoked(job):
    assert job.client.status().state == "starting"
    assert not job.agents[0].inbox and not job.effects[events.RevokeToken]
    job.agents[1].join()
    assert len(job.effects[events.RevokeToken]) == 1
    names = [agent.answer(m.Configure, m.Configured()).name for agent in job.agents]
    assert names == ["job-0", "job-1"]
    assert job.prepare().client.status().state == "running"


def test_a_host_that_never_comes_is_named_once_and_then_given_up(job):
    job.wait(14.9)
    assert not job.client.inbox
    job.wait(120)
    assert job.client.notices() == ["still waiting for node1 to start"]
    assert not job.client.inbox
    job.wait(0.1)
    assert str(refusal(job)) == "cannot start on node1: no answer in 120 s"


def test_hosts_that_keep_arriving_are_waited_for():
    job = Job(hosts=5)
    job.client.launch()
    for agent in job.agents:
        job.wait(100)
        agent.join()
    assert not job.client.take(m.Refusal)
    assert all(agent.take(m.Configure) for agent in job.agents)


@pytest.mark.parametrize(
    ("output", "hint"),
    [
        ("ssh: Could not resolve hostname node1: Name or service not known", "Check the host's"),
        ("me@node1: Permission denied (publickey,password).", "ssh must work without a password"),
        ("Host key verification failed.", "Connect once with ssh"),
        ("ModuleNotFoundError: No module named 'torchcrew'", "Install torchcrew there"),
    ],
)
def test_a_starter_that_fails_gives_its_output_and_a_hint_as_values(job, output, hint):
    job.step(events.StarterOutput(["node1"], f"Welcome!\n{output}\n"))
    job.step(events.StarterFailed(["node1"], "ssh exited with status 255"))
    error = refusal(job)
    assert isinstance(error, HostStartError)
    assert (error.hosts, error.output) == (("node1",), (output,))
    assert error.hint.startswith(hint)
    first = "cannot start on node1: ssh exited with status 255"
    assert str(error) == f"{first}\n  {output}\n{error.hint}"


# As printed by OpenSSH 9, Slurm 22.05, Open MPI 4.1 and MPICH 4.0, with our names put in.
RECORDED = {
    "ssh, no server": (
        "ssh: connect to host node1 port 1: Connection refused\r\n",
        "Check the host's name",
    ),
    "ssh, no key": ("root@node1: Permission denied (publickey).\r\n", "ssh must work without"),
    "ssh, an unknown host key": (
        "No ED25519 host key is known for node1 and you have requested strict checking.\r\n"
        "Host key verification failed.\r\n",
        "Connect once with ssh",
    ),
    "ssh, no Python": (
        f"bash: line 1: {sys.executable}: No such file or directory\n",
        "Every host needs this Python",
    ),
    "srun, no Python": (
        f"slurmstepd-node1: error: execve(): {sys.executable}: No such file or directory\n"
        "srun: error: node1: task 1: Exited with exit code 2\n",
        "Every host needs this Python",
    ),
    "srun, no torchcrew": (
        "Traceback (most recent call last):\n"
        "srun: error: node1: task 1: Exited with exit code 1\n"
        '  File "<string>", line 1, in <module>\n'
        "ModuleNotFoundError: No module named 'torchcrew'\n",
        "Install torchcrew there",
    ),
    "MPICH, no Python": (f"sh: 1: {sys.executable}: not found\n", "Every host needs this Python"),
    "Open MPI, no ssh server": (
        "ssh: connect to host node1 port 1: Connection refused\r\n"
        f"{'-' * 74}\n"
        "ORTE was unable to reliably start one or more daemons.\n"
        "This usually is caused by:\n\n"
        "* not finding the required libraries and/or binaries on\n",
        "Check the host's name",
    ),
}


@pytest.mark.parametrize("case", RECORDED)
def test_what_the_real_starters_print_gives_its_hint_and_no_advice_of_theirs(job, case):
    output, hint = RECORDED[case]
    job.step(events.StarterOutput(BOTH, output))
    job.step(events.StarterFailed(BOTH, "it exited"))
    error = refusal(job)
    assert error.hosts == ("node1",) and error.hint.startswith(hint)
    assert 1 <= len(error.output) <= 2 and set(error.output) <= set(output.splitlines())


def test_a_failed_task_ends_the_wait_for_an_srun_that_goes_on(job):
    job.step(events.StarterOutput(BOTH, "srun: error: node1: task 1: Exi"))
    job.step(events.StarterOutput(BOTH, "ted with exit code 1\n"))
    job.wait(0.4)
    job.step(events.StarterOutput(BOTH, "its last line\n"))
    job.wait(0.1)
    error = refusal(job)
    assert (error.hosts, error.reason) == (("node1",), "a task failed")
    assert error.output[-1] == "its last line"


def test_the_line_that_mpiexecs_tasks_print_is_taken_for_a_failure(job):
    task = ["sh", "-c", mpi._REPORT_FAILURE, "sh", "false"]
    printed = subprocess.run(task, capture_output=True, text=True, timeout=30).stderr
    job.step(events.StarterOutput(BOTH, printed))
    job.wait(0.5)
    assert refusal(job).reason == "a task failed"


def test_a_starter_that_ends_after_all_have_joined_does_no_harm():
    job = Job().ready()
    job.step(events.StarterFailed(BOTH, "srun was killed"))
    assert job.start().client.inbox == [] and job.end_reason is None


def test_another_version_is_refused(job):
    job.agents[1].join(version="0.0.7")
    assert str(refusal(job)).startswith("node1 has torchcrew 0.0.7, and this host has")


@pytest.mark.parametrize("index", [0, 2, -1])
def test_an_agent_without_a_place_is_turned_away(job, index):
    stranger = Agent(job, index)
    stranger.join()
    assert not stranger.connected
    assert "two agents claim the same host" in str(refusal(job))


def test_a_repeated_join_does_no_harm(job):
    job.ready().prepare()
    assert job.agents[0].connected and not job.client.inbox


def test_hosts_that_refuse_alike_are_named_together():
    job = Job(hosts=3).ready()
    job.client.launch()
    job.agents[1].prepare()
    for agent in job.agents[::2]:
        agent.answer(m.Prepare, m.Refusal(UsageError("no such folder", "make it")))
    job.finish()
    error = job.client.error()
    assert isinstance(error, UsageError)
    assert (error.cause, error.remedy) == ("on node0, node2: no such folder", "make it")


def test_a_served_job_that_cannot_start_stays_a_moment_to_say_why():
    job = Job(served=True)
    job.step(events.NoStarter("mpiexec is not on PATH"))
    job.wait(9)
    job.client.launch()
    assert (str(job.client.error()), job.end_reason) == ("mpiexec is not on PATH", None)
    job.wait(1)
    assert job.end_reason == "it could not start: mpiexec is not on PATH"
