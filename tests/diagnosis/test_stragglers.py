"""From a rank's samples to the verdict, on simulated runs whose ranks meet after each step."""

import bisect
import random
import sys
from types import SimpleNamespace

import pytest

from torchcrew.diagnosis.overview import Overview, RankFigures
from torchcrew.diagnosis.stragglers import KEPT_PERIODS, find_straggler, moving_part
from torchcrew.rank.device_waits import DeviceWaits
from torchcrew.rank.pace import FAST_RATE, RATE, Pace
from torchcrew.rank.sampler import instant
from torchcrew.torch_private import recorder

START = 1_800_000_000
LOAD, FORWARD = ("/t/train.py", 18, "load"), ("/t/train.py", 30, "forward")
NO_DEVICE = SimpleNamespace(name="", uuid="", is_timed=False, can_be_asked=False, find=lambda: None)


def simulate(delay, *, ranks=4, step=0.1, seconds=60, seed=0, batch=None, close=()):
    """Each rank's timings. `delay(rank, step, time)` is added to its loading.

    Meanwhile it awaits `batch(step)` of a loader's workers. It looks closer in `close` seconds.
    """
    chance, now, number = random.Random(seed), 0.0, 0
    began, doing, ends = [[] for _ in range(ranks)], [[] for _ in range(ranks)], []
    while now < seconds + 1:
        number, arrivals = number + 1, []
        for rank in range(ranks):
            loaded = now + 0.1 * step + delay(rank, number, now)
            arrivals.append(loaded + 0.8 * step * chance.uniform(0.95, 1.05))
            began[rank] += [now, loaded, arrivals[-1]]
            doing[rank] += [LOAD, FORWARD, None]
        ends.append(now := max(arrivals) + 0.1 * step)
    rates = [FAST_RATE if second in close else RATE for second in range(seconds)]
    return [_timings(*own, ends, rates, seed, batch) for own in zip(began, doing, strict=True)]


def _timings(began, doing, ends, rates, seed, batch):
    start = START + 1000 * seed
    pace, timings, ended = Pace(0, "/t", NO_DEVICE, start), [], 0
    slots = [(at * rate + n, rate) for at, rate in enumerate(rates, start) for n in range(rate)]
    for slot, rate in slots:
        now, pace.rate = instant(slot, rate), rate
        while start + ends[ended] <= now:
            pace.updates.append((start + ends[ended], 1))
            ended += 1
        place = doing[bisect.bisect(began, now - start) - 1]
        awaited = batch(ended) if batch and place == LOAD else None
        pace.on_sample(range(slot, slot + 1), now, place, awaited)
        if slot % rate == 0:
            timings.append(pace.timing(now))
            if timings[-1].period:
                timings[-1].period.end = now
    return timings


def first_verdict(timings):
    """The second at which a straggler is first found, and the straggler."""
    periods = {rank: [] for rank in range(len(timings))}
    for second, latest in enumerate(zip(*timings, strict=True)):
        for rank, timing in enumerate(latest):
            periods[rank] = [*periods[rank], *filter(None, [timing.period])][-KEPT_PERIODS:]
        if found := find_straggler(periods):
            return second, found
    return None, None


def late(*slow, by=0.05):
    return lambda rank, step, time: by * (rank in slow)


@pytest.mark.parametrize("step", [0.005, 0.02, 0.04, 0.1, 1.0])
@pytest.mark.parametrize("cost", [0.11, 0.4])
@pytest.mark.parametrize(("ranks", "slow"), [(2, 0), (4, 2)])
def test_a_lasting_straggler_is_named_in_time_with_its_cost_and_line(step, cost, ranks, slow):
    delay = late(slow, by=step * cost / (1 - cost))
    second, found = first_verdict(simulate(delay, ranks=ranks, step=step, seconds=30))
    assert second < 30 and found.rank == slow and found.alike == ()
    assert found.share == pytest.approx(cost, abs=0.05)
    assert (found.place.file, found.place.line, found.place.function) == ("train.py", 18, "load")


def test_a_rank_that_slows_down_later_is_named_within_30_s_of_that():
    timings = simulate(lambda rank, step, time: 0.03 * (rank == 1 and time > 70), seconds=100)
    second, found = first_verdict(timings)
    assert 80 < second < 100 and found.rank == 1


def test_a_slow_host_is_named_by_its_worst_rank_and_the_others():
    _, found = first_verdict(simulate(late(4, 5, 6, 7), ranks=8, seconds=30))
    assert sorted([found.rank, *found.alike]) == [4, 5, 6, 7]
    assert found.describe("node2")[-1].endswith(
        f"slow too, so mending rank {found.rank} alone gains less"
    )


def test_a_loader_whose_workers_fall_behind_at_every_eighth_step_is_a_straggler():
    _, found = first_verdict(simulate(lambda rank, step, _: 0.4 * (rank == 3 and step % 8 == 0)))
    assert (found.rank, found.place.line) == (3, 18)


@pytest.mark.parametrize(
    ("batch", "is_reported"),
    [
        pytest.param(lambda step: (7, step), True, id="training"),
        pytest.param(lambda step: (7, 0), False, id="evaluation"),
    ],
)
def test_rank_0_is_a_straggler_if_it_awaits_the_workers_of_its_training(batch, is_reported):
    timings = simulate(lambda rank, step, _: 0.4 * (rank == 0 and step % 8 == 0), batch=batch)
    second, found = first_verdict(timings)
    assert (found and (found.rank, second < 30)) == ((0, True) if is_reported else None)


def test_a_second_slow_rank_is_named_although_it_is_less_slow():
    _, found = first_verdict(simulate(lambda rank, *_: (0, 0.1, 0.06, 0)[rank], seconds=30))
    assert (found.rank, found.alike) == (1, (2,))


@pytest.mark.parametrize("seed", range(3))
def test_noise_does_not_lift_a_small_cost_to_a_reported_one(seed):
    timings = simulate(late(1, by=0.0064), ranks=2, seconds=120, seed=seed, close=range(10, 40))
    assert first_verdict(timings) == (None, None)


@pytest.mark.parametrize(("updates", "steps"), [("GD", 1), ("GDDD", 3), ("DDDG", 3)])
def test_only_the_busiest_optimizer_counts_however_slow_the_steps(updates, steps):
    pace, periods = Pace(0, "/t", NO_DEVICE, START), []
    for second, optimizer in enumerate(updates * 12):
        pace.updates.append((START + second, ord(optimizer)))
        periods.append(pace.timing(START + second + 0.5).period)
    last = filter(None, periods[-10 * len(updates) :])
    assert sum(period.steps for period in last) == 10 * steps


@pytest.mark.parametrize("has_own_cpus", [False, True])
def test_a_rank_that_waits_for_a_cpu_is_to_blame_only_if_the_others_use_other_cpus(has_own_cpus):
    timings = simulate(late(1), seconds=30)
    for period in filter(None, (timing.period for timing in timings[1])):
        period.queued, period.cpus = 0.05 * period.steps, has_own_cpus
    assert (first_verdict(timings)[1] is not None) == has_own_cpus


def test_evaluations_on_rank_0_do_not_hide_a_straggler():
    def delay(rank, step, time):
        return 0.05 if rank == 1 else 2.0 * (step % 20 == 0)

    assert first_verdict(simulate(delay, ranks=2))[1].rank == 1


def moving(ranks, every, seed):
    def delay(rank, step, time):
        return 0.1 * (rank == random.Random(f"{seed} {step // every}").randrange(ranks))

    return delay


@pytest.mark.parametrize(
    "delay",
    [
        pytest.param(late(), id="balanced"),
        pytest.param(late(1, by=0.003), id="3%"),
        pytest.param(lambda rank, step, time: 0.2 * (rank == 2 and time < 13), id="warm-up"),
        pytest.param(lambda rank, step, time: 40.0 * (rank == 2 and step == 2), id="compilation"),
        pytest.param(lambda rank, step, time: 0.5 * (rank == 0 and step % 5 == 0), id="evaluation"),
        pytest.param(lambda rank, step, time: 3.0 * (rank == 0 and step % 50 == 0), id="save"),
        pytest.param(lambda rank, step, time: 0.1 * (rank == time // 10 % 4), id="in turns"),
    ],
)
def test_an_innocent_run_has_no_straggler(delay):
    assert first_verdict(simulate(delay, seconds=120)) == (None, None)


@pytest.mark.parametrize(
    ("ranks", "every", "seconds", "seed"), [(16, 1, 120, 0), (2, 5, 600, 3), (4, 10, 600, 1)]
)
def test_delays_of_random_ranks_blame_no_one(ranks, every, seconds, seed):
    timings = simulate(moving(ranks, every, seed), ranks=ranks, seconds=seconds, seed=seed)
    assert first_verdict(timings) == (None, None)


def _moving_part(delay):
    timings = simulate(delay, seconds=30)
    return moving_part([{k: v for each in own for k, v in each.waits.items()} for own in timings])


def test_moving_delays_are_told_from_the_transfer_and_from_a_straggler():
    assert _moving_part(moving(4, 1, 0)) > 0.6
    assert _moving_part(late()) < 0.3
    assert _moving_part(late(2)) < 0.1


def test_a_thousand_ranks_fit_on_a_screen_with_the_worst_of_them():
    ranks = [RankFigures(r, f"node{r // 8}", 9.8, 0.4 + r / 1e4, 2**30 + r) for r in range(1000)]
    ranks[617] = RankFigures(617, "node77", 9.8, 0.02, 2**32)
    lines = Overview(ranks).lines(24)
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert [line.split() for line in lines[:4]] == [
        ["rank", "host", "steps/s", "waiting", "memory"],
        ["least", "9.8", "2%", "1.0", "GiB"],
        ["median", "9.8", "45%", "1.0", "GiB"],
        ["most", "9.8", "50%", "4.0", "GiB"],
    ]
    assert lines[6].split()[:2] == ["617", "node77"]


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_gpu_that_is_early_at_every_bucket_has_waited_once(monkeypatch, has_optimizer):
    entries = [
        recorder.Entry(
            profiling_name="nccl:all_reduce",
            process_group=("0", "default_pg"),
            pg_id=0,
            is_p2p=False,
            collective_seq_id=number,
            p2p_seq_id=0,
            state="completed",
            retired=True,
            time_created_ns=(START * 10 + number) * 10**8,
            record_id=number,
            duration_ms=20.0,
            thread_name="pt_autograd_0",
            input_sizes=[[2500 if number % 10 else 100]],
        )
        for number in range(50)
    ]
    monkeypatch.setenv("TORCH_NCCL_ENABLE_TIMING", "1")
    monkeypatch.setattr(recorder, "progress_marks", lambda: [len(entries)])
    monkeypatch.setattr(recorder, "timed_entries", lambda path: entries)
    monkeypatch.setitem(sys.modules, "torch.cuda", SimpleNamespace(graph=None))
    device = DeviceWaits("")
    device.name = "cuda:0"
    ends = [START + step + 0.95 for step in range(5)] * has_optimizer
    assert device.read(ends, START + 5) == {0: 0.02, 10: 0.02, 20: 0.02, 30: 0.02}
