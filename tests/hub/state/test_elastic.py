"""Hosts that come and go: launchers that join, spares, growth and outages."""

import random
import signal

import pytest

from tests.hub.state.simulation import BAD_BATCH, PEER_LOST, Job, Peer
from torchcrew import __version__
from torchcrew.cluster.host_shares import HostShare
from torchcrew.cluster.layout import Layout
from torchcrew.diagnosis.observations import Raised, RankExit, SafeStep
from torchcrew.hub.state import events
from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import EDITABLE, Rendezvous

CODE = f"{EDITABLE}the code"
ECC = Raised("RuntimeError", "CUDA error: uncorrectable ECC error encountered")


class Host(Peer):
    """A launcher, or with an `index` an agent that the hub has started. It has one rank."""

    def __init__(
        self, job, name, *, index=None, rank=None, version=__version__, is_warm=True, **identity
    ):
        super().__init__(job, m.HubToAgent | m.HubToClient)
        self.name, self.is_warm, self.silence = name, is_warm, 0
        self.start = self.attempt = None
        job.hosts.append(self)
        launcher = m.LauncherInfo(name, rank, "", {}, Layout(per_host=1), **identity)
        self.send(m.Join(index or 0, version, launcher=launcher if index is None else None))

    def send(self, message):
        self.job.step(events.FromAgent(self.connection, message))

    def report(self, event):
        self.send(m.FromAttempt(self.attempt, event))

    def exit(self, status=0, raised=None, **more):
        rank, self.start = self.start.first_rank, None
        ending = RankExit(rank=rank, host=self.name, status=status, raised=raised, **more)
        self.report(m.RankExited(ending))

    def obey(self):
        """Returns whether there was an order."""
        kinds = m.Configure | m.Start | m.Signal | m.Finish | m.GetSnapshots
        orders = self.take(kinds | m.Prepare if self.is_warm else kinds)
        for order in orders:
            match order:
                case m.Configure():
                    self.send(m.Configured(token=order.token))
                case m.Prepare():
                    self.attempt = order.id
                    self.send(m.Prepared(token=order.token))
                case m.Start():
                    assert not self.start, "two attempts overlap"
                    self.start = order
                case m.Signal() if self.start:
                    self.exit(-order.number, stopped=True)
                case m.GetSnapshots():
                    self.send(m.Snapshots([], token=order.token))
                case m.Finish():
                    self.start = None
                    self.send(m.Done(token=order.token))
        return bool(orders)

    def cut(self):
        self.silence = 1

    def mend(self):
        self.silence = 0
        self.job.step(events.Silent(self.connection, 0))


class Run(Job):
    """A run whose hosts do as they are told, whenever time passes."""

    def __init__(self, least, most, *, started=0, starter="srun", expected=(), **options):
        self.hosts = []
        meeting = Rendezvous(host="a", port=1, expected=expected)
        config = {"starter": starter, "min_hosts": least} if started else {"rendezvous": meeting}
        held = tuple(HostShare(f"node{index}") for index in range(started))
        super().__init__(started, host_shares=held, **config)
        self.client.launch(layout=Layout(most, 1), min_hosts=least, **options)

    def join(self, names):
        hosts = [Host(self, name) for name in names]
        self.live(4)
        return hosts

    def live(self, seconds=1):
        for _ in range(seconds):
            for _ in range(5):
                while sum(
                    each.obey() for each in self.hosts if each.connected and not each.silence
                ):
                    pass
                self.wait(0.2)
            for host in self.hosts:
                if host.connected and host.silence:
                    self.step(events.Silent(host.connection, host.silence))
                    host.silence += 1

    @property
    def training(self):
        hosts = [each for each in self.hosts if each.connected and each.start]
        return "".join(each.name for each in sorted(hosts, key=lambda each: each.start.first_rank))

    def said(self):
        return "\n".join(self.client.notices())


def test_launchers_are_ranked_as_they_say_and_an_absent_one_is_named():
    run = Run(None, 3)
    a, c = Host(run, "a", rank=0), Host(run, "c", rank=2)
    run.live(16)
    assert "has a, c; missing: node rank 1" in run.said() and c.take(m.Notice)
    b = Host(run, "b", rank=1)
    run.live()
    assert run.training == "abc"
    for host in (a, b, c):
        host.exit()
    run.live()
    assert [host.one(m.Ended).status for host in (a, b, c)] == [0, 0, 0] and run.end_reason


def test_a_host_that_never_comes_ends_the_wait_on_every_host():
    run = Run(None, 3, expected=("a", "b.site", "c"))
    hosts = run.join("ab")
    run.wait(600)
    run.live()
    for host in hosts:
        assert "missing: c; no more came in 600 s" in str(host.one(m.Refusal).error)


@pytest.mark.parametrize(
    ("misfit", "reason"), [({"version": "0.0.7"}, "torchcrew 0.0.7"), ({"rank": 0}, "node rank 0")]
)
def test_a_misfit_is_turned_away_and_disturbs_nobody(misfit, reason):
    run = Run(1, 2)
    Host(run, "a", rank=0)
    run.live(4)
    stranger = Host(run, "b", **misfit)
    run.live()
    assert reason in str(stranger.one(m.Refusal).error) and not stranger.connected
    assert run.training == "a" and len(run.client.take(m.Started)) == 1


def test_a_run_shrinks_and_grows_with_no_restart_allowed_and_a_cold_host_holds_nobody_up():
    run = Run(1, 3)
    _, b, _ = run.join("abc")
    b.disconnect()
    run.live()
    assert run.training == "ac" and run.client.one(m.Failed).report.host == "b"
    d = Host(run, "d", is_warm=False)
    run.live(30)
    assert run.training == "ac" and len(run.client.take(m.Started)) == 2
    d.is_warm = True
    run.live()
    assert run.training == "acd" and d.start.attempt == 2 and not run.client.take(m.Failed)
    assert "the run goes on with d: 3 ranks on 3 hosts" in run.said()


def test_a_spare_displaces_nobody_and_ends_with_the_run():
    run = Run(2, 2)
    a, b, _ = run.join("abc")
    d, e = run.join("de")
    e.disconnect()
    run.live()
    assert run.training == "ab" and len(run.client.take(m.Started)) == 1
    b.disconnect()
    run.live()
    assert run.training == "ac" and not d.take(m.Ended)
    a.exit(3)
    run.live(2)
    assert d.one(m.Ended).status == 3


def test_a_host_that_is_back_before_its_spare_has_taken_over_is_named_as_the_spare():
    run = Run(2, 2)
    _, b, _ = run.join("abc")
    assert "waiting as a spare: c" in run.said()
    b.disconnect()
    returned = Host(run, "b")
    while returned.obey():
        pass
    run.live()
    assert run.training == "ac" and run.said().count("waiting as a spare: b") == 1


@pytest.mark.parametrize(("autosaves", "attempts"), [(False, 3), (True, 2)])
def test_a_scripts_error_spends_no_spare_and_ends_the_run_when_it_repeats(autosaves, attempts):
    run = Run(2, 2, max_restarts=9)
    a, b, _ = run.join("abc")
    while not run.end_reason:
        assert run.training == "ab"
        if autosaves:
            a.report(m.Saved(SafeStep("/runs", 5), final=True))
        b.exit(1, BAD_BATCH)
        run.live(2)
    assert len(run.client.take(m.Failed)) == attempts and "no progress" in run.said()


def test_the_same_error_after_progress_uses_every_restart():
    run = Run(2, 2, max_restarts=4)
    a, b = run.join("ab")
    for step in range(5):
        a.report(m.Saved(SafeStep("/runs", step), final=True))
        b.exit(1, BAD_BATCH)
        run.live(2)
    assert run.end_reason and "restart 4 of 4" in run.said()


def test_a_broken_device_spends_a_spare_and_its_host_is_not_grown_onto():
    run = Run(2, 3)
    _, b, _ = run.join("abc")
    b.exit(1, ECC)
    run.live(10)
    assert run.training == "ac" and "b is set aside" in run.said()


def test_a_run_that_needs_a_silent_host_names_it_and_goes_on_when_it_returns():
    run = Run(None, 2)
    a, b = run.join("ab")
    a.report(m.Waiting(0, 1.0))
    b.cut()
    run.live(14)
    assert not run.said()
    run.live(200)
    assert run.said().startswith("no word from b for 15 s") and not run.client.take(m.Stalled)
    b.mend()
    assert run.said() == "the connection to b is back" and run.training == "ab"
    b.cut()
    run.live(302)
    assert "silent for 300 s" in run.client.one(m.Failed).report.text and run.end_reason


@pytest.mark.parametrize(("timeout", "seconds"), [(None, 8), (30, 30)])
def test_a_silent_host_that_can_be_spared_has_a_short_lease(timeout, seconds):
    run = Run(1, 2, host_timeout=timeout)
    a, b = run.join("ab")
    lease = b.take(m.Lease)[-1]
    assert lease.replaceable and lease.seconds() == seconds
    b.cut()
    a.exit(1, PEER_LOST)
    run.live(seconds - 1)
    assert b.connected
    run.live(2)
    assert run.training == "a" and run.effects[events.Close] == [events.Close(b.connection, True)]


def test_below_its_least_a_run_waits_for_a_replacement_and_then_ends():
    run = Run(2, 2)
    _, b = run.join("ab")
    b.disconnect()
    run.live(100)
    assert not run.training and "missing: b" in run.said()
    [c] = run.join("c")
    assert run.training == "ac" and "spare" not in run.said()
    c.disconnect()
    run.live(302)
    assert "missing: c" in str(run.client.error())


def test_a_signal_to_one_launcher_stops_a_fixed_run_and_only_leaves_an_elastic_one():
    for least, training in ((None, ""), (1, "a")):
        run = Run(least, 2)
        _, b = run.join("ab")
        b.send(m.Signal(signal.SIGTERM, stop=True))
        run.live()
        assert b.one(m.Ended).status == 143 and run.training == training
        assert not run.client.take(m.Failed)


@pytest.mark.parametrize("saves", [False, True])
def test_a_host_whose_ranks_have_the_signal_before_its_launcher_only_leaves(saves):
    run = Run(1, 2)
    a, b = run.join("ab")
    b.exit(0 if saves else -signal.SIGTERM, stop_signal=signal.SIGTERM * saves)
    b.send(m.Signal(signal.SIGTERM, stop=True))
    if saves:
        a.exit(0, stop_signal=signal.SIGTERM)
    run.live(2)
    assert run.training == "a" and b.one(m.Ended) == m.Ended(143, left=True)


@pytest.mark.parametrize("starter", ["srun", "ssh"])
def test_a_signal_to_an_agent_stops_an_elastic_job_only_if_too_few_can_be_had(starter):
    run = Run(2, 3, started=3, starter=starter)
    _, b, c = (Host(run, name, index=index) for index, name in enumerate("abc"))
    run.live()
    b.send(m.Signal(signal.SIGTERM, stop=True))
    run.live()
    assert run.training == "ac" and not b.connected and not run.client.take(m.Failed)
    c.send(m.Signal(signal.SIGTERM, stop=True))
    run.live()
    if starter == "ssh":
        Host(run, "b", index=1)
        run.live()
        assert run.training == "ab"
    else:
        assert run.client.one(m.Ended).status == 143


def test_a_run_of_fixed_size_in_an_elastic_job_takes_hosts_that_are_left():
    run = Run(1, 3, started=3)
    a, b, c = (Host(run, name, index=index) for index, name in enumerate("abc"))
    run.live()
    a.disconnect()
    run.live()
    b.exit()
    c.exit()
    run.live()
    run.client.launch(layout=Layout(2, 1))
    run.live()
    assert run.training == "bc"


@pytest.mark.parametrize("difference", [{"command": "lr=2"}, {CODE: "another"}])
def test_a_second_job_that_starts_on_the_port_at_the_same_moment_is_turned_away(difference):
    run = Run(None, 2)
    Host(run, "a", traits={"command": "lr=1", CODE: "first"})
    other, _ = Host(run, "x", traits=difference), Host(run, "b")
    run.live()
    assert run.training == "ab" and "an --rdzv-id" in str(other.one(m.Refusal).error)
    late = Host(run, "c", traits=difference)
    run.live()
    assert late.connected == (CODE in difference)  # It has been edited meanwhile.


@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.parametrize("name", ["USER", "SLURM_JOB_ID"])
def test_the_same_command_of_another_user_or_job_is_turned_away(name, rank):
    run = Run(None, 2)
    Host(run, "a", rank=rank and 0, traits={name: "1"})
    other = Host(run, "x", rank=rank, traits={name: "2"})
    Host(run, "b", rank=rank)  # As when ssh has started it from the job.
    run.live()
    assert run.training == "ab" and f"another {name}" in str(other.one(m.Refusal).error)


def test_another_runs_host_does_not_take_the_node_rank_of_the_right_one():
    run = Run(None, 2)
    Host(run, "a", rank=0, traits={"command": "lr=1", "USER": "ada"})
    other = Host(run, "x", rank=1, traits={"command": "lr=2"})
    run.live()
    assert run.training == "" and "has another command than" in str(other.one(m.Refusal).error)
    Host(run, "b", rank=1, traits={"command": "lr=1"})
    run.live()
    assert run.training == "ab"


def test_a_misfit_does_not_displace_a_silent_host():
    run = Run(None, 2)
    _, b = Host(run, "a", rank=0), Host(run, "b", rank=1)
    run.live()
    b.cut()
    run.live(3)
    Host(run, "c", rank=1, version="0.0.7")
    b.mend()
    run.live()
    assert run.training == "ab" and not run.client.take(m.Failed)


def test_hosts_that_we_start_need_not_all_come_and_may_come_late():
    run = Run(1, 3, started=3, starter="ssh")
    Host(run, "a", index=0)
    run.step(events.StarterFailed(["node1"], "ssh exited with status 255"))
    run.live(17)
    assert run.training == "a" and "cannot start on node1" in run.said()
    Host(run, "c", index=2)
    Host(run, "b", index=1)
    run.live()
    assert run.training == "abc"


def test_a_host_that_srun_cannot_start_again_is_not_waited_for():
    run = Run(2, 2, started=3)
    _, b, c = (Host(run, name, index=index) for index, name in enumerate("abc"))
    run.live()
    assert run.said() == "waiting as a spare: node2"  # And so it is not called idle.
    b.disconnect()
    run.live()
    assert run.training == "ac"
    c.disconnect()
    run.live()
    assert run.client.one(m.Ended).status == 1


@pytest.mark.parametrize("seed", range(10))
def test_after_any_kills_cuts_and_returns_the_run_trains_on_as_many_hosts_as_it_may(seed):
    chance, run = random.Random(seed), Run(2, 4)
    run.join("a")
    for _ in range(100):
        others = [host for host in run.hosts[1:] if host.connected]
        action = chance.choice(["disconnect", "cut", "mend", "come", "come", "leave"])
        if action == "come" or not others:
            Host(run, "x")
        elif action == "leave":
            chance.choice(others).send(m.Signal(signal.SIGTERM, stop=True))
        else:
            getattr(chance.choice(others), action)()
        run.live(chance.choice([0, 0, 1, 10]))
    for host in run.hosts:
        host.mend()
    run.join("y")
    run.live(30)
    hosts = [host for host in run.hosts if host.connected]
    starts = {each.start.attempt for each in hosts if each.start}
    assert len(run.training) == min(4, len(hosts)) and len(starts) == 1
