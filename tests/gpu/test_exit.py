"""A rank's exit, while its GPU still has work queued."""

import os
import signal
import time

import pytest

from tests.gpu.scripts import script
from tests.support import native

LAST_STEP = """
    device.keep_busy(1 + rank)
    dist.all_reduce(x)
    if rank == 0:
        torch.save(x, "weights.pt")
        print(torch.load("weights.pt").tolist())
    """


@pytest.mark.parametrize("way", [[], ["--no-fork"]], ids=["fork", "exec"])
def test_rank_zero_saves_after_the_others_have_ended(warm, way):
    done = warm.run("run", *way, "--stall-timeout", 30, script(warm, LAST_STEP))
    assert done.stdout == "[4.0, 4.0]\n"
    assert "queued work" not in done.stderr and "Root cause" not in done.stderr


def test_work_that_does_not_finish_is_dropped_at_the_deadline(warm):
    body = """
        import os, psutil
        pid = torch.tensor(os.getpid()).to(gpu)
        dist.broadcast(pid, 1)
        process = psutil.Process(pid.item())
        if rank == 1:
            dist.all_reduce(x)
        else:
            process.wait(100)
        """
    done = warm.run("run", "--shutdown-timeout", 4, "--stall-after", 2, script(warm, body))
    assert "rank 1 has ended, and its device has not finished its queued work in 4 s" in done.stderr
    assert "Root cause" not in done.stderr


def test_a_rank_that_has_failed_does_not_wait_for_its_device(warm):
    body = """
        class Finalized:
            def __del__(self):
                print("finalized")
        dist.all_reduce(x)
        x.tolist()
        if rank == 1:
            last = Finalized()
            dist.all_reduce(x)
            raise ValueError("bad batch")
        time.sleep(600)
        """
    done = warm.run("run", "--shutdown-timeout", 600, script(warm, body), status=1)
    assert done.stdout == "finalized\n"  # It reached the end of its exit before it was killed.
    assert "raised ValueError: bad batch" in done.stderr


@pytest.mark.parametrize("code", ["", "torch.cuda.init()", "torch.ones(1).to(f'cuda:{count - 1}')"])
def test_the_exit_starts_no_device_that_the_script_has_not_used(warm, code):
    warm.write(
        "job.py",
        f"""
        import torch
        def show_contexts():
            gpus = range(count if torch.cuda.is_initialized() else 0)
            print([gpu for gpu in gpus if torch._C._cuda_hasPrimaryContext(gpu)])
        class Finalized:
            def __del__(self):
                show_contexts()
        last, count = Finalized(), torch.cuda.device_count()
        assert count
        {code}
        show_contexts()
        """,
    )
    before, after = warm.run("run", "-n", 1, "job.py").stdout.splitlines()
    assert after == before


@pytest.mark.parametrize(
    ("wait", "closes_files"),
    [
        ("time.sleep(600)", True),
        ("with contextlib.suppress(KeyboardInterrupt): time.sleep(600)", True),
        ("torch.save(x, 'weights.pt')", False),
    ],
    ids=["interrupted", "caught", "gil"],
)
def test_ctrl_c_ends_a_rank_whose_last_collective_nobody_makes(warm, wait, closes_files):
    body = f"""
        import contextlib
        log = open(f"log{{rank}}", "w")
        log.write("whole")
        if rank == 0:
            dist.all_reduce(x)
        print("up")
        time.sleep(600 * rank)
        {wait}
        """
    run = warm.start("run", "--shutdown-timeout", 600, script(warm, body))
    run.expect("up", 2)
    time.sleep(1)
    os.killpg(run.pid, signal.SIGINT)
    assert run.wait() == 130
    assert not closes_files or (warm.folder / "log0").read_text() == "whole"


def test_a_failed_rank_of_setup_closes_its_files_without_waiting_for_its_device(warm):
    body = """
        import time, torch, torch.distributed as dist, torchcrew
        from tests.gpu import device
        rank = torchcrew.setup()
        device.assert_cuda_and_nccl(torchcrew.get_device())
        device.run_ahead()
        x = torch.ones(2).to(torchcrew.get_device())
        dist.all_reduce(x)
        x.tolist()
        time.sleep(600 * rank)
        log = open("log", "w")
        log.write("whole")
        dist.all_reduce(x)
        raise ValueError("bad batch")
        """
    warm.run("run", warm.write("job.py", body).name, status=1)
    assert (warm.folder / "log").read_text() == "whole"


@pytest.mark.parametrize(
    ("last_call", "saved"), [("", "[4.0, 4.0]\n"), ("if rank == 1: ", "")], ids=["saves", "stuck"]
)
def test_after_sigterm_a_rank_that_exits_with_a_status_does_its_part(warm, last_call, saved):
    body = f"""
        import signal, sys
        log = open(f"log{{rank}}", "w")
        log.write("whole")
        stops = []
        signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
        print("up", file=sys.stderr)
        while not stops:
            time.sleep(0.01)
        device.keep_busy(1 + 2 * rank)
        {last_call}dist.all_reduce(x)
        if rank == 0 and {bool(saved)}:
            torch.save(x, "weights.pt")
            print(torch.load("weights.pt").tolist())
        sys.exit(143)
        """
    run = warm.start("run", "--shutdown-timeout", 600, script(warm, body))
    run.expect("up", 2)
    run.process.terminate()
    assert (run.wait(), run.out) == (143, saved)
    assert (warm.folder / "log1").read_text() == "whole"


def test_a_rank_that_fails_the_run_with_a_status_closes_its_files(warm):
    body = """
        time.sleep(600 * rank)
        log = open("log", "w")
        log.write("whole")
        dist.all_reduce(x)
        raise SystemExit(3)
        """
    warm.run("run", script(warm, body), status=3)
    assert (warm.folder / "log").read_text() == "whole"


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("time.sleep(600 * rank); 1 / 0", 1)])
def test_a_native_library_writes_what_it_holds(warm, ending, status):
    native.build(warm.folder)
    body = f"{native.USE}\ndist.all_reduce(x)\nx.tolist()\n{ending}"
    warm.run("run", script(warm, body), status=status)
    assert (warm.folder / "written0").read_text() == native.WHOLE
