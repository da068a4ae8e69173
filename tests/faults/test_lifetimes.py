"""Signals, and what is left after them: nothing."""

import ctypes
import os
import signal
import time

import psutil
import pytest

from tests.faults.scripts import script

BROOD = """
    import multiprocessing, os, signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"])
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True)
    if os.environ.get("WITH_LOADER"):
        import torch
        multiprocessing.set_start_method("fork")
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        next(batches)
    print("up", os.getpid())
    time.sleep(600)
"""


def brood(work, *flags, **env):
    work.write("brood.py", BROOD)
    run = work.start("launch", "-n", 2, *flags, "brood.py", env=env)
    run.expect("up ", 2)
    assert len(work.processes()) >= 12
    return run


@pytest.mark.linux
@pytest.mark.parametrize("way", ["fork", pytest.param("exec", marks=pytest.mark.long)])
@pytest.mark.parametrize("layer", ["rank", "template", "hub", "client"])
def test_kill_9_of_any_layer_leaves_nothing(work, layer, way):
    run = (
        brood(work, WITH_LOADER=1)
        if way == "fork"
        else brood(work, "--no-fork", "--shutdown-timeout=1")
    )
    rank = psutil.Process(int(run.out.split()[1]))
    layers = dict(zip(["rank", "template", "hub", "client"], [rank, *rank.parents()], strict=False))
    layers[layer].kill()
    status = run.wait()
    work.assert_nothing_is_left()
    said = {
        "rank": "killed by SIGKILL",
        "template": "template process was killed",
        "hub": "hub was lost",
    }
    assert status
    assert said.get(layer, "") in run.err


@pytest.mark.linux
def test_kill_9_during_the_import_of_torch_leaves_nothing(work):
    from tests.support.commands import wait_for

    work.write("t.py", "")
    for depth in (0, 1):
        run = work.start("launch", "-n", 2, "t.py")
        client = psutil.Process(run.pid)
        wait_for(lambda: len(client.children(recursive=True)) > 1, "the template")  # noqa: B023
        [client, *client.children()][depth].kill()
        run.wait()
        work.assert_nothing_is_left()


@pytest.mark.linux
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"])
def test_a_stopping_signal_ends_ranks_that_ignore_it_and_their_children(work, name):
    run = brood(work, "--no-fork", "--shutdown-timeout", 1)
    os.killpg(run.pid, getattr(signal, name))
    assert run.wait() == 128 + getattr(signal, name)
    assert run.err == f"torchcrew: the run was stopped by {name}\n"
    work.assert_nothing_is_left()


def test_without_a_subreaper_children_that_were_seen_in_time_are_ended(work):
    """As on macOS, which has no prctl."""
    work.write(
        "site/sitecustomize.py",
        "import torchcrew.system.processes as d; d._prctl = lambda option, value: False",
    )
    work.write("brood.py", BROOD.replace('subprocess.run(["sh"', "time.sleep(1.5)  # "))
    env = {"PYTHONPATH": work.folder / "site"}
    run = work.start("launch", "-n", 2, "--no-fork", "brood.py", env=env)
    run.expect("up ", 2)
    run.process.kill()
    work.assert_nothing_is_left()


def test_a_second_ctrl_c_kills_at_once(work):
    code = "import signal, time; signal.signal(2, lambda *_: print('no')); print('up')"
    code += "; time.sleep(600)"
    run = work.start("launch", "--no-fork", "--shutdown-timeout", 600, "python", "-c", code)
    run.expect("up")
    os.killpg(run.pid, signal.SIGINT)
    run.expect("Ctrl-C kills them now")
    os.killpg(run.pid, signal.SIGINT)
    assert (run.wait(), run.out) == (130, "up\nno\n")
    work.assert_nothing_is_left()


def test_ctrl_c_reaches_a_rank_that_waits_in_a_collective(warm):
    job = script(
        warm, "print('up')\nif rank: dist.recv(torch.ones(1), 0)\ndist.recv(torch.ones(1), 1)"
    )
    run = warm.start("run", "--shutdown-timeout", 600, job)
    run.expect("up", 2)
    os.killpg(run.pid, signal.SIGINT)
    assert run.wait() == 130
    assert "Root cause" not in run.err


@pytest.mark.parametrize("own_handler", [False, True])
def test_after_ctrl_c_a_rank_may_wait_for_one_that_saves(warm, own_handler):
    job = script(
        warm,
        f"""
        if {own_handler}: signal.signal(signal.SIGINT, lambda *_: sys.exit() if not rank else None)
        try:
            print("up")
            if not rank: time.sleep(600)
        finally:
            if not rank: time.sleep(4)
            else: print("waiting")
            reduce()
            print("saved")
        """,
    )
    run = warm.start("run", "--shutdown-timeout", 600, job)
    run.expect("up", 2)
    run.expect("waiting")
    time.sleep(1)
    os.killpg(run.pid, signal.SIGINT)
    assert run.wait() == 130
    assert "saved" in run.out


def test_sigterm_gives_the_ranks_time_to_save(warm):
    job = script(
        warm,
        """
        stopping = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        print("up")
        while not stopping.is_set(): time.sleep(0.01)
        time.sleep(1)
        reduce()
        print("saved")
        """,
    )
    run = warm.start("run", job)
    run.expect("up", 2)
    run.process.terminate()
    assert (run.wait(), run.out.count("saved")) == (143, 2)


def test_usr1_and_usr2_go_to_the_ranks_alone_and_start_no_timer(warm):
    job = script(
        warm,
        """
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda n, _: os.write(1, b"got %d in %d\\n" % (n, os.getpid())))
        torch.multiprocessing.set_start_method("fork")
        batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
        next(batches)
        print("up", os.getpid())
        while not os.path.exists("enough"): time.sleep(0.02)
        time.sleep(0.5)
        """,
    )
    run = warm.start("run", "--shutdown-timeout", 0, job)
    run.expect("up", 2)
    pids = run.out.split()[1::2]
    for count, number in enumerate((signal.SIGUSR1, signal.SIGUSR2), 1):
        run.process.send_signal(number)
        run.expect("got", 2 * count)
    (warm.folder / "enough").touch()
    assert run.wait() == 0
    expected = [f"got {n:d} in {pid}" for n in (signal.SIGUSR1, signal.SIGUSR2) for pid in pids]
    assert sorted(run.out.splitlines()[2:]) == sorted(expected)


@pytest.mark.linux
def test_the_file_that_llvms_openmp_makes_for_a_rank_is_removed(warm):
    path = "f'/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}'"
    done = warm.run("run", "-n", 1, "python", "-c", f"import os; print(open({path}, 'a').name)")
    assert not os.path.exists(done.stdout.strip())


@pytest.mark.linux
def test_a_run_that_succeeds_leaves_no_child_behind_either(work):
    work.run("launch", "-n", 2, "sh", "-c", "setsid sleep 600 &")
    work.assert_nothing_is_left()


@pytest.mark.linux
def test_a_rank_that_is_slow_to_die_delays_the_next_attempt_and_is_no_part_of_it(warm):
    warm.write(
        "job.py",
        """
        import ctypes, os, time
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            assert os.path.exists("released"), "the earlier rank still holds its device"
            time.sleep(0.5)
            print("finished")
        elif os.environ["RANK"] == "0":
            ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # Any may trace it.
            print("pid", os.getpid())
            time.sleep(600)
        else:
            while not os.path.exists("held"):
                time.sleep(0.02)
            raise ValueError("one passing fault")
        """,
    )
    run = warm.start("run", "--max-restarts", 1, "--shutdown-timeout", 0.1, "job.py")
    run.expect("pid")
    pid = int(run.out.split()[1])
    # Its parent cannot reap a traced process, just as one whose driver is still freeing a card.
    assert ctypes.CDLL(None).ptrace(0x4206, pid, 0, 0) == 0  # PTRACE_SEIZE
    try:
        (warm.folder / "held").touch()
        run.expect("have yet to exit")
        (warm.folder / "released").touch()
    finally:
        os.kill(pid, signal.SIGKILL)
        while os.WIFSTOPPED(os.waitpid(pid, 0)[1]):
            pass
    assert (run.wait(), run.out.count("finished"), run.err.count("Root cause")) == (0, 2, 1)
