"""When autosave saves, and that the ranks agree on it without waiting for each other."""

import itertools
import os
import random
import signal
import time
import weakref

import pytest
import torch

import torchcrew as tc
from tests.runtime.bare import by_hand, in_processes
from tests.support.commands import wait_for
from tests.support.ranks import on_ranks
from torchcrew.checkpoint import agreement, autosave
from torchcrew.errors import UsageError


def checkpointer(folder):
    return tc.Checkpointer(folder, keep=None, model=torch.nn.Linear(2, 2))


def saved(folder):
    return sorted(int(path.name[5:13]) for path in folder.glob("step-*"))


def hurry():
    """A save by the clock is always due."""
    autosave.FIRST_SECONDS = autosave.MOST_SECONDS = 0


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(range(1, 11), [4, 8]), ([3, 6, 9, 10, 13], [6, 9, 13]), ([3, 4, 4, 4, 5], [4]), ([5, 6], [])],
)
def test_every_saves_once_at_each_multiple_that_the_step_reaches(tmp_path, steps, expected):
    def train():
        hurry()
        saver = checkpointer(tmp_path)
        for step in steps:
            saver.autosave(step, every=4)

    on_ranks(2, train)
    assert saved(tmp_path) == expected


@pytest.mark.parametrize("every", [0, -1, 2.5, True, "10"])
def test_every_is_a_whole_number(tmp_path, every):
    with pytest.raises(UsageError, match=r"every=.* must be a whole number, at least 1"):
        checkpointer(tmp_path).autosave(1, every=every)


@pytest.mark.parametrize(
    ("step_seconds", "save_seconds", "evaluation"),
    [(2, 0.01, 0), (2, 5, 0), (20, 2, 0), (45, 10, 0), (7, 300, 0), (2, 5, 700), (2, 14, 120)],
)
def test_the_clock_saves_early_then_under_a_hundredth_and_within_half_an_hour(
    tmp_path, step_seconds, save_seconds, evaluation
):
    def five_hours():
        now, starts = 1000.0, []
        time.monotonic = lambda: now

        def save(step, blocking):
            nonlocal now
            starts.append(now - 1000)
            now += save_seconds

        schedule = autosave.Schedule(tmp_path)
        for step in range(int(5 * 3600 / step_seconds)):
            now += step_seconds + (evaluation if step % 400 == 399 else 0)
            schedule.follow(step, None, save)
        return starts

    (starts,) = in_processes([{}], five_hours)
    gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
    assert starts[0] <= 60 and max(gaps) <= 1800 and len(gaps) >= 9
    assert min(gaps) > min(100 * save_seconds, 1400)
    assert max(gaps) <= max(200 * save_seconds, 60) + step_seconds + evaluation


@pytest.mark.parametrize("size", [1, 3])
def test_ranks_at_any_pace_save_at_the_same_calls(tmp_path, size):
    def train():
        hurry()
        agreement._LEAD_LOOKS = 0  # So that many rounds are called off.
        saver, pace, calls = checkpointer(tmp_path), random.Random(tc.get_rank()), []
        save = saver.save
        saver.save = lambda step, blocking: (calls.append(step), save(step, blocking=blocking))
        for step in range(1, 100_000):
            time.sleep(pace.choice([0, 0, 0, 0.002, 0.02]))
            saver.autosave(step)
            if len(calls) == 8:
                return calls

    first, *others = on_ranks(size, train)
    assert all(calls == first for calls in others) and saved(tmp_path) == first


def test_a_rank_makes_all_its_calls_while_another_stands_still(tmp_path):
    def train():
        saver = checkpointer(tmp_path / "run")
        saver.restore()
        for step in range(1, 2001):
            if step in (1, 1001) and tc.get_rank() == 1:
                wait_for((tmp_path / str(step + 999)).exists, "rank 0 to run ahead")
            saver.autosave(step)
            if step % 1000 == 0 and tc.is_main():
                (tmp_path / str(step)).touch()
        return step

    assert on_ranks(2, train) == [2000, 2000]


def test_a_due_save_does_not_wait_for_a_rank_that_is_suspended(tmp_path):
    def train():
        saver, pids = checkpointer(tmp_path), tc.all_gather(os.getpid())
        saver.autosave(1)
        wait_for(lambda: agreement.current_agreement()._joined, "the other rank")
        tc.barrier()
        if tc.is_main():
            os.kill(pids[1], signal.SIGSTOP)
            hurry()
            for step in range(2, 300):
                saver.autosave(step)
                time.sleep(0.005)
            os.kill(pids[1], signal.SIGCONT)

    on_ranks(2, train)
    assert saved(tmp_path) == []


def test_a_loop_may_end_before_the_agreed_call(tmp_path):
    def train():
        tc.setup()
        hurry()
        agreement._LEAD_LOOKS = 10_000
        saver = checkpointer(tmp_path)
        for step in range(1, 6):
            saver.autosave(step)
        wait_for(lambda: agreement.current_agreement()._agreed, "a call to be agreed")
        saver.save(step)
        return saver.restore()

    assert in_processes(by_hand(2), train) == [5, 5]
    assert saved(tmp_path) == [5]


def test_a_rank_that_calls_it_alone_is_told(tmp_path):
    def train():
        tc.setup()
        agreement._ALONE_SECONDS = 0.2
        saver = checkpointer(tmp_path)
        try:
            for step in range(3000 * tc.is_main()):
                saver.autosave(step)
                time.sleep(0.01)
        finally:
            tc.barrier()

    error, nothing = in_processes(by_hand(2), train)
    assert isinstance(error, UsageError) and "Call it on every rank" in str(error)
    assert nothing is None


def test_a_background_save_that_fails_on_one_rank_is_raised_on_all_soon(tmp_path):
    def train():
        from torchcrew.checkpoint import manifest

        def full(*args):
            raise OSError(28, "No space left on device")

        if tc.get_rank() == 1:
            manifest.write_durably = full
        saver = checkpointer(tmp_path)
        with pytest.raises(Exception, match="No space left"):
            for step in range(10_000, 15_000):
                saver.autosave(step, every=10_000)
                time.sleep(0.01)
        return step

    first, second = on_ranks(2, train)
    assert first == second


def stop_at(folders, number, signalled):
    rank = tc.setup()
    savers = [checkpointer(folder) for folder in folders]
    try:
        for step in range(1, 100):
            tc.barrier()  # As a backward pass would.
            for saver in savers:
                if (step, rank, saver) == (5, signalled, savers[-1]):
                    signal.raise_signal(number)
                saver.autosave(step)
    except SystemExit as ending:
        return step, ending.code


@pytest.mark.parametrize(
    ("name", "size"), [("TERM", 3), ("USR1", 2), ("USR2", 1), ("HUP", 2), ("INT", 2)]
)
def test_one_ranks_signal_makes_all_save_at_one_call_and_exit(tmp_path, name, size):
    number = signal.Signals[f"SIG{name}"]
    results = in_processes(by_hand(size), stop_at, [tmp_path], number, size - 1)
    (step,) = saved(tmp_path)
    assert step >= 5 and results == [(step, 128 + number)] * size


def test_two_checkpointers_of_one_loop_both_hold_the_last_step(tmp_path):
    folders = [tmp_path / "generator", tmp_path / "critic"]
    ((step, _),) = in_processes([{}], stop_at, folders, signal.SIGUSR1, 0)
    assert [saved(folder)[-1] for folder in folders] == [step, step]


def test_a_stop_does_not_wait_for_the_checkpointer_of_an_earlier_loop(tmp_path):
    def trials():
        checkpointer(tmp_path / "first").autosave(9)
        signal.raise_signal(signal.SIGUSR1)
        return stop_at([tmp_path / "second"], signal.SIGUSR1, None)

    assert in_processes([{}], trials) == [(1, 128 + signal.SIGUSR1)]
    assert saved(tmp_path / "second") == [1]


def test_an_ignored_sighup_stays_ignored(tmp_path):
    def nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        return stop_at([tmp_path], signal.SIGHUP, 0), tc.should_stop()

    assert in_processes([{}], nohup) == [(None, False)]


@pytest.mark.parametrize("how", ["twice", "after the loop", "sigterm after the loop", "prompt"])
def test_a_script_that_makes_no_more_calls_can_still_be_interrupted(tmp_path, how):
    def interrupt():
        import sys

        from torchcrew.runtime import preemption

        if how == "prompt":
            sys.ps1 = ">>> "
        if how.endswith("after the loop"):
            preemption._CTRL_C_SECONDS = preemption._SIGNAL_SECONDS = 1
        checkpointer(tmp_path).autosave(1)
        outlived = 0
        try:
            for _ in range(2 if how == "twice" else 1):
                signal.raise_signal(signal.SIGTERM if "sigterm" in how else signal.SIGINT)
                outlived += 1
                time.sleep(0.6)
            time.sleep(100)
        except KeyboardInterrupt:
            return outlived

    assert in_processes([{}], interrupt) == [0 if how == "prompt" else 1]


def test_a_script_that_builds_a_checkpointer_for_each_step_keeps_few_of_them(tmp_path):
    def train():
        first, saved, others = autosave.Schedule(tmp_path), [], weakref.WeakSet()
        for step in range(1, 1001):
            others.add(schedule := autosave.Schedule(tmp_path))
            schedule.follow(step, 10_000, None)
            if step % 250 == 0:
                first.follow(step, 500, lambda step, blocking: saved.append(step))
        return saved, len(others)

    ((saved, kept),) = in_processes([{}], train)
    assert saved == [500, 1000] and kept < 100
