"""Failures under NCCL, where a dead peer goes unnoticed and errors arrive late."""

import ctypes
import json
import os
import re
import signal
import sys
from contextlib import contextmanager

import pytest

from tests.faults import matrix
from tests.gpu.device import STAND_IN
from tests.gpu.scripts import script
from tests.support.commands import TORCHCREW


@pytest.mark.parametrize("case", matrix.CASES, ids=lambda case: case.name)
def test_the_fault_matrix(request, case):
    # A signal must reach a launcher that owns its ranks. The other cases are spared an import.
    place = request.getfixturevalue("work" if case.send else "warm")
    launcher = [*TORCHCREW, "launch" if case.send else "run", "-n", 3]
    # A rank that waits for a dead peer runs no signal handler, and only these two end its wait.
    launcher += ["--stall-after", 5, "--shutdown-timeout", 5]
    words = [sys.executable, matrix.__file__, "--only", case.name, "--json", "result.json"]
    place.execute([*words, "--", *launcher], env={"FAULTY_BACKEND": "nccl"}, timeout=170)
    (result,) = json.loads((place.folder / "result.json").read_text())
    assert (result["problems"], result["ran_on"]) == ([], "nccl cuda"), "\n".join(result["report"])


FAULT = """
    {before}
    if rank == 1:
        {fault}
    dist.all_reduce(x)
    x[0].item()
    """


def fail(warm, fault, *flags, before="", status=1):
    """The report of a run in which rank 1 executes `fault`."""
    job = script(warm, FAULT.format(fault=fault, before=before))
    # After its timeout, the watchdog otherwise waits a minute for a dump of the flight recorder.
    env = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 200}
    said = warm.run("run", *flags, job, status=status, env=env).stderr
    assert "Root cause" in said, said
    return said[said.rindex("Root cause") :]


def test_a_rank_that_runs_out_of_gpu_memory_is_blamed(warm):
    report = fail(warm, "torch.empty(1 << 40, device=x.device)")
    assert re.match(r"Root cause: rank 1 .*OutOfMemoryError", report), report


def test_a_device_side_assert_is_blamed_on_its_rank(warm):
    report = fail(warm, "device.fail_an_assertion(); torch.cuda.synchronize()")
    assert re.match(r"Root cause: rank 1 .*device-side assert", report), report


def test_a_wait_in_item_is_reported_with_the_collective_that_is_late(warm):
    report = fail(warm, "time.sleep(600)", "--stall-timeout", 4, status=124)
    assert re.match(r"Root cause: rank 1 .*has not entered all_reduce #2", report), report


def test_the_watchdogs_timeout_is_blamed_on_the_rank_that_is_late(warm):
    # Only after the start, which may take longer.
    shorten = "import datetime; dist.distributed_c10d._set_pg_timeout(datetime.timedelta(0, 4))"
    report = fail(warm, "time.sleep(600)", before=shorten)
    assert re.match(r"Root cause: rank 1 .*kept the other", report), report


RESTART = """
    import ctypes, os, pathlib, psutil
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
        assert not psutil.pid_exists(int(pathlib.Path("pid").read_text()))
        print(x.tolist())
    elif rank == 0:
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # Any may trace it.
        pathlib.Path("pid").write_text(str(os.getpid()))
        print("waiting")
        dist.all_reduce(x)
        x.tolist()
    else:
        while not os.path.exists("fail"):
            time.sleep(0.02)
        raise ValueError("one passing fault")
    """


@contextmanager
def slow_to_die(run, pid):
    """A card's driver delays an exit by itself. On the stand-ins, tracing the process does."""
    if not STAND_IN:
        yield
        return
    assert ctypes.CDLL(None).ptrace(0x4206, pid, 0, 0) == 0  # PTRACE_SEIZE
    try:
        yield
        run.expect("have yet to exit")
    finally:
        os.kill(pid, signal.SIGKILL)
        while os.WIFSTOPPED(os.waitpid(pid, 0)[1]):
            pass


def test_a_restart_begins_when_the_ranks_have_freed_their_gpus(warm):
    run = warm.start("run", "--max-restarts", 1, "--shutdown-timeout", 1, script(warm, RESTART))
    run.expect("waiting")
    with slow_to_die(run, int((warm.folder / "pid").read_text())):
        (warm.folder / "fail").touch()
    assert (run.wait(), run.out.count("[2.0, 2.0]"), run.err.count("Root cause")) == (0, 2, 1)
