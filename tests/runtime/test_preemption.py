import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import DataLoader

import torchcrew as tc
from tests.runtime.bare import Died, by_hand, in_processes
from torchcrew.errors import UsageError
from torchcrew.runtime import activity

SIGNALS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]


def train(number, signalled):
    rank = tc.setup()
    answers = []
    for step in range(6):
        if step == 3 and rank == signalled:
            signal.raise_signal(number)
        answers.append(tc.should_stop())
    return answers.index(True), answers[-1], activity.stop_signal


@pytest.mark.parametrize(("number", "size"), [*zip(SIGNALS, (1, 2, 3), strict=True)])
def test_one_ranks_signal_stops_all_at_the_same_call(number, size):
    assert in_processes(by_hand(size), train, number, size - 1) == [(3, True, number)] * size


@pytest.mark.parametrize("signalled", [0, 4])
def test_the_signal_may_reach_the_first_rank_or_the_last(signalled):
    results = in_processes(by_hand(5), train, signal.SIGUSR1, signalled)
    assert results == [(3, True, signal.SIGUSR1)] * 5


def test_a_dead_rank_raises_on_the_others():
    def crash():
        rank = tc.setup()
        tc.should_stop()
        if rank == 2:
            os._exit(5)
        tc.should_stop()

    first, second, third = in_processes(by_hand(3), crash)
    for error in first, second:
        assert isinstance(error, RuntimeError) and "lost its connection to rank" in str(error)
    assert third == Died(5)


def test_earlier_handlers_still_run():
    def chained():
        seen = []
        signal.signal(signal.SIGUSR1, lambda number, frame: seen.append(number))
        tc.should_stop()
        signal.raise_signal(signal.SIGUSR1)
        return tc.should_stop(), seen

    assert in_processes([{}], chained) == [(True, [signal.SIGUSR1])]


@pytest.mark.parametrize(
    ("number", "armed"),
    [(signal.SIGUSR1, False), (signal.SIGUSR2, True), (signal.SIGTERM, True)],
)
def test_loader_workers_outlive_a_signal_to_the_whole_job(number, armed, tmp_path):
    if number == signal.SIGTERM and not hasattr(signal, "sigwaitinfo"):
        pytest.skip("this system cannot tell who sent a signal")

    def load():
        tc.setup()
        if armed:
            signal.signal(number, lambda *_: (tmp_path / str(os.getpid())).touch())
            tc.should_stop()
        batches = iter(DataLoader(range(40), num_workers=1, multiprocessing_context="fork"))
        next(batches)
        tc.should_stop()
        (worker,) = multiprocessing.active_children()
        os.system(f"kill -{int(number)} {worker.pid} {os.getpid()}")
        rest = len(list(batches))
        return (
            rest,
            tc.should_stop(),
            {int(file.name) for file in tmp_path.iterdir()} - {os.getpid()},
        )

    assert in_processes([{}], load) == [(39, True, set())]


@pytest.mark.parametrize("sigwaitinfo", [True, False])
def test_a_rank_can_still_terminate_its_own_children(sigwaitinfo):
    def terminate():
        if not sigwaitinfo:
            vars(signal).pop("sigwaitinfo", None)
        tc.should_stop()
        context = multiprocessing.get_context("fork")
        context.Process(target=time.sleep, args=(100,), daemon=True).start()
        batches = iter(DataLoader(range(40), num_workers=1, multiprocessing_context=context))
        next(batches)
        children = multiprocessing.active_children()
        for child in children:
            child.terminate()
            child.join(30)
        return [child.is_alive() for child in children], tc.should_stop()

    assert in_processes([{}], terminate) == [([False, False], False)]


def test_the_first_call_belongs_in_the_main_thread():
    def threaded():
        with ThreadPoolExecutor() as pool:
            error = pool.submit(tc.should_stop).exception()
            return error, tc.should_stop(), pool.submit(tc.should_stop).result()

    ((error, *later),) = in_processes([{}], threaded)
    assert isinstance(error, UsageError) and "main thread" in str(error)
    assert later == [False, False]
