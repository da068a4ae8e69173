"""Hosts that are killed, are cut off and come back, with real ranks."""

import random
import re
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.commands import Workplace, wait_for

TRAINING = Path(__file__).parents[2] / "benchmarks/elastic_steps.py"
SALLOC = ["salloc", "-Q", "-N2"]
COUNTING = (
    'i=0; until [ -e finish ]; do echo "$RANK $((i += 1))"; sleep 0.1; done; echo $i >$RANK.n'
)
WAITING = 'echo "$(uname -n) of $WORLD_SIZE"; until [ -e finish ]; do sleep 0.1; done'


def signal_all(login, host, number):
    for process in login.processes(host):
        with suppress(psutil.Error):
            process.send_signal(number)


@pytest.mark.parametrize("way", ["srun", "ssh"])
def test_an_agent_dials_again_and_loses_no_output(login, cluster, way):
    inside, options = (SALLOC, []) if way == "srun" else ([], ["--hosts=node1,node2"])
    launch = login.start("launch", *options, "sh", "-c", COUNTING, inside=inside)
    launch.expect("1 5\n")
    cluster.cut("node2")
    if way == "ssh":  # As it ends by itself in a long outage.
        launch.expect("no word from node2")
        for process in login.named("ssh", "login"):
            if "node2" in process.cmdline():
                process.kill()
    else:
        launch.expect("\n0 60\n")
    cluster.mend("node2")
    login.write("finish", "")
    assert launch.wait() == 0, launch.err
    numbers = [int(line[2:]) for line in launch.out.splitlines() if line.startswith("1 ")]
    assert numbers == list(range(1, int(login.read("1.n")) + 1))
    login.assert_nothing_is_left()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_over_ssh_a_spare_takes_over_and_the_lost_host_becomes_the_spare(login, number):
    launch = login.start("launch", "--hosts=node1,node2,login", "--nnodes=2:2", "sh", "-c", WAITING)
    launch.expect("node2 of 2")
    signal_all(login, "node2", number)
    launch.expect("login of 2")
    launch.expect("waiting as a spare: node2")
    login.write("finish", "")
    assert launch.wait() == 0 and launch.out.count("\n") == 4
    login.assert_nothing_is_left()


@pytest.mark.parametrize("way", ["srun", "mpiexec", "pbs_tmrsh"])
def test_in_a_job_the_run_goes_on_without_a_host_that_is_killed(login, way):
    words = ["launch", "--nnodes=1:2", f"--starter={way}", "sh", "waiting.sh"]
    login.write("waiting.sh", f"exec >>log; {WAITING}")
    if way == "pbs_tmrsh":
        submit = [
            "qsub",
            "-V",
            "-Wblock=true",
            "-lselect=2,place=scatter",
            login.job_script(*words),
        ]
        launch = Workplace.start(login, program=login.on("login", submit))
    else:
        launch = login.start(*words, inside=SALLOC)
    wait_for(lambda: "node2 of 2" in login.read("log"), "both hosts")
    for agent in login.named("torchcrew-agent", "node2"):
        agent.kill()
    wait_for(lambda: "node1 of 1" in login.read("log"), "the first host alone")
    login.write("finish", "")
    assert launch.wait() == 0, launch.err
    login.assert_nothing_is_left()


@pytest.mark.long
@pytest.mark.parametrize("way", ["srun", "ssh"])
def test_a_host_that_we_started_is_dropped_ends_its_ranks_and_rejoins(login, cluster, way):
    inside, options = (SALLOC, []) if way == "srun" else ([], ["--hosts=node1,node2"])
    launch = login.start("launch", *options, "--nnodes=1:2", "sh", "-c", WAITING, inside=inside)
    launch.expect("node2 of 2")
    cluster.cut("node2")
    launch.expect("node1 of 1")
    wait_for(lambda: not login.named("sh", "node2"), "the cut host to end its rank", 5)
    cluster.mend("node2")
    launch.expect("node2 of 2", 2)
    login.write("finish", "")
    assert launch.wait() == 0
    login.assert_nothing_is_left()


def join(login, host, *words):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=login:29411", "--nproc-per-node=1"]
    return login.start("launch", *meeting, *words, host=host)


@pytest.mark.long
def test_training_goes_on_after_an_outage_and_ends_when_the_hubs_host_stays_silent(login, cluster):
    hub, other = (
        join(login, host, "--nnodes=2", "--host-timeout=30", TRAINING)
        for host in ("login", "node1")
    )
    hub.expect("step 5 ", timeout=120)
    cluster.cut("node1")
    for each in (hub, other):
        each.expect("no word from")
    steps = hub.out.count("\n")
    cluster.mend("node1")
    hub.expect("\n", steps + 5)
    cluster.cut("login")
    assert other.wait() == hub.wait() == 1 and hub.out.count("resumed") == 1
    assert "hub was lost on login" in other.err and "rank 1 on node1 was lost" in hub.err
    cluster.mend("login")
    login.assert_nothing_is_left()


class Soak:
    """The hub's launcher trains on login, and things happen to those on node1 and node2."""

    def __init__(self, login):
        self.login, self.cluster = login, login.cluster
        self.hub = self._launch("login")
        self.launchers = {"node1": self._launch("node1")}
        self.troubles = {"node2": "kill"}
        self._await_steps()

    def _launch(self, host):
        return join(self.login, host, "--nnodes=1:3", TRAINING)

    def _await_steps(self):
        text, start = f" of {3 - len(self.troubles)} ranks", len(self.hub.out)
        self.hub.expect(text, self.hub.out[:start].count(text) + 3, timeout=120)

    def change(self, host, trouble):
        """Bring the trouble on a sound host, or else end the one that it has."""
        match self.troubles.pop(host, None):
            case "kill":
                self.launchers[host] = self._launch(host)
            case "cut":
                self.cluster.mend(host)
            case "freeze":
                signal_all(self.login, host, signal.SIGCONT)
            case None if trouble == "cut":
                self.cluster.cut(host)
                self.troubles[host] = trouble
            case None:
                signal_all(
                    self.login, host, signal.SIGKILL if trouble == "kill" else signal.SIGSTOP
                )
                self.troubles[host] = trouble
        self._await_steps()

    def finish_and_check(self):
        for host in list(self.troubles):
            self.change(host, None)
        self.login.write("finish", "")
        for each in (self.hub, *self.launchers.values()):
            assert each.wait() == 0, each.err
        self.login.assert_nothing_is_left()
        reached = 0
        for word, step in re.findall(r"^(step|resumed) (\d+)", self.hub.out, re.MULTILINE):
            assert word == "step" or reached - 1 <= int(step) <= reached + 1, self.hub.err
            reached = int(step)
        assert "global batch" not in self.hub.err
        steps, weights = self.hub.out.split()[-2:]
        shutil.rmtree(self.login.folder / "checkpoints")
        (self.login.folder / "finish").unlink()
        alone = self.login.execute([sys.executable, TRAINING, steps]).stdout.split()
        assert float(weights) == pytest.approx(float(alone[-1]), rel=1e-9)


@pytest.mark.timeout(300)
def test_a_run_that_loses_a_host_and_regains_it_has_the_weights_of_one_process(login):
    soak = Soak(login)
    soak.change("node2", None)
    soak.change("node1", "kill")
    soak.finish_and_check()


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("events", [8, 100])
def test_a_seeded_soak_leaves_no_hang_no_orphan_and_no_lost_step(login, events):
    chance, soak = random.Random(events), Soak(login)
    for _ in range(events):
        soak.change(chance.choice(["node1", "node2"]), chance.choice(["kill", "cut", "freeze"]))
    soak.finish_and_check()
