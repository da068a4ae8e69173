"""What the hub makes of the ranks' timings."""

from tests.hub.state.simulation import Client, Job, fail
from torchcrew.diagnosis.observations import Frame
from torchcrew.diagnosis.stragglers import Period, Tally
from torchcrew.protocol import messages as m
from torchcrew.system.resources import Gpu

LOAD = Frame("train.py", 18, "load", "image = read(path)")


def train(job, seconds, slow=None, relative=(), cost=0.4):
    for _ in range(seconds):
        job.wait(1)
        for agent in job.agents:
            extra = cost * (agent.index == slow)
            waited = 0.05 + cost * (slow is not None) - extra
            period = Period(1.0, 10, Tally(waited, [(LOAD, 0.1 + extra)]), Tally())
            gpu, is_relative = f"gpu{agent.index}", agent.index in relative
            agent.report(m.Timing(agent.index, 1.0, waited, {}, period, gpu, is_relative))


def overview(job, answering=()):
    top = Client(job)
    top.send(m.GetOverview())
    for agent in answering:
        usage = m.Usage({agent.index: 100}, {f"gpu{agent.index}": Gpu(7, 80, 0.9)})
        assert agent.answer(m.GetUsage, usage).with_gpus
    job.wait(2)
    return top.one(m.RunOverview).overview


def test_a_straggler_is_reported_once_and_shown_while_it_lasts():
    job = Job(3).ready().start()
    train(job, 100, slow=2)
    [report] = job.client.notices()
    assert report.splitlines() == [
        "Straggler: rank 2 on node2 costs the run 40% of its time, measured over 18 s",
        "Most of its extra time goes to:",
        '  File "train.py", line 18, in load',
        "    image = read(path)",
    ]
    assert overview(job).straggler.rank == 2
    train(job, 25)
    assert overview(job).straggler is None
    train(job, 30, slow=2)
    assert job.client.notices() == []
    train(job, 60, slow=1)
    assert job.client.notices()[0].startswith("Straggler: rank 1 on node1")


def test_a_straggler_is_not_reported_again_after_a_restart():
    job = Job(served=True).ready().start(max_restarts=1)
    train(job, 25, slow=1)
    assert job.client.notices()[0].startswith("Straggler: rank 1")
    fail(job)
    train(job.prepare(), 25, slow=1)
    assert job.client.notices() == ["restart 1 of 1"]
    assert overview(job).straggler.rank == 1


def test_untimed_gpus_wait_for_as_long_as_they_are_busier_than_the_slowest_ranks():
    job = Job(2).ready().start()
    train(job, 25, slow=1, relative={0, 1})
    shown = overview(job)
    assert [each.waiting for each in shown.ranks] == [0.4, 0] and shown.straggler.rank == 1


def test_a_gpus_busy_time_is_not_compared_with_waits():
    job = Job(2).ready().start()
    train(job, 60, slow=1, relative={0})
    assert job.client.notices() == []


def test_only_a_cost_near_the_limit_makes_the_ranks_look_closer_and_seldom():
    job = Job(2).ready().start()
    train(job, 20)
    assert not job.agents[0].take(m.SampleFaster)
    train(job, 100, slow=1, cost=0.07)
    assert [len(agent.take(m.SampleFaster)) for agent in job.agents] == [1, 1]
    assert job.client.notices() == []


def test_a_silent_host_only_lacks_its_memory_and_gpu():
    job = Job(2).ready().start()
    train(job, 5)
    first, second = overview(job, job.agents[:1]).ranks
    assert (first.host, first.memory, first.gpu_memory, first.gpu_load) == ("node0", 100, 7, 0.9)
    assert (second.memory, second.gpu_memory) == (None, None)
    assert (second.steps_per_second, second.waiting) == (10, 0.05)


def test_a_rank_that_stands_still_takes_no_steps():
    job = Job(2).ready().start()
    train(job, 5)
    job.wait(10)
    assert [each.steps_per_second for each in overview(job).ranks] == [0, 0]


def test_an_idle_job_has_no_overview():
    assert overview(Job(served=True).ready()) is None
