"""Stall reports, and torchcrew stacks."""

import os
import re
import signal
import time

import pytest
import torch

from tests.faults.scripts import FAULTY, HOST, WAYS, report, script

# Before 2.8, torch's flight recorder does not cover Gloo, and reports come from stacks alone.
RECORDED = hasattr(torch._C._distributed_c10d, "_dump_fr_trace")
needs_recorder = pytest.mark.skipif(not RECORDED, reason="needs Gloo's flight recorder")


def stalled(place, *command, ranks=3, **options):
    done = place.run("run", "-n", ranks, "--stall-timeout", 1, *command, status=124, **options)
    return report(done)


@WAYS
@needs_recorder
@pytest.mark.parametrize(
    ("fault", "headline", "detail"),
    [
        ("hang", r"has not entered all_reduce #\d+ for \d+ s", "in wait_for_lost_shard"),
        (
            "skip_collective",
            r"called barrier #\d+ where ranks 0, 2 called all_reduce",
            "Rank 1 waits",
        ),
        ("uneven_batches", r"called barrier #\d+ where ranks 0, 2 called all_reduce", "backward()"),
    ],
)
def test_the_hangs_of_the_matrix(warm, way, fault, headline, detail):
    done = warm.run(
        "run", "-n", 3, *way, "--stall-timeout", 8 if way else 2, FAULTY, fault,
        env={"FAULTY_DIR": warm.folder}, status=124,
    )  # fmt: skip
    lines = report(done)
    assert re.match(f"Root cause: rank 1 on {HOST} {headline}", lines[0])
    assert detail in "\n".join(lines)
    assert len(lines) <= 25


@pytest.mark.parametrize(
    ("body", "culprit", "headline", "detail"),
    [
        pytest.param(
            "pair = dist.new_group([1, 2])\nif rank == 1: reduce(group=pair)\n"
            "if rank == 2: time.sleep(600)\ndist.barrier()",
            2, "has not entered all_reduce", "Rank 0 waits in barrier", id="subgroup",
        ),
        pytest.param(
            "if rank == 0: dist.recv(torch.ones(1), 2)\ntime.sleep(600)",
            2, "has not answered a recv", "Rank 0 waits in recv from rank 2", id="recv",
        ),
        pytest.param(
            "import ctypes\nif rank == 2: ctypes.PyDLL(None).system(b'sleep 600')\nreduce()",
            2, "has not entered all_reduce", "Rank 2 holds the GIL at", id="GIL",
        ),
        pytest.param(
            "if rank == 0: os.kill(os.getpid(), signal.SIGSTOP)\nreduce()",
            0, "has not entered all_reduce", "Rank 0 is stopped", id="stopped",
        ),
        pytest.param(
            "x = torch.ones(4)\ndist.broadcast(x, 0) if rank == 1 else dist.all_reduce(x)",
            1, "broadcast", "all_reduce", id="different operations",
        ),
    ],
)  # fmt: skip
def test_the_awaited_rank_is_found(warm, body, culprit, headline, detail):
    lines = stalled(warm, script(warm, body))
    assert lines[0].startswith(f"Root cause: rank {culprit} on {HOST} ")
    assert headline in lines[0]
    assert detail in "\n".join(lines)


def test_a_rank_that_hangs_in_its_clean_up_shows_what_it_raised(warm):
    body = """
        try:
            assert rank == 0, "bad batch"
            dist.recv(torch.ones(1), 1)
        finally:
            time.sleep(600)
        """
    lines = stalled(warm, script(warm, body), ranks=2)
    assert "  While handling AssertionError: bad batch" in lines


def test_a_rank_that_never_reaches_ddp(warm):
    body = """
        if rank == 1:
            time.sleep(600)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        """
    assert f"rank 1 on {HOST} has not entered" in stalled(warm, script(warm, body), ranks=2)[0]


def test_stacks_does_not_kill_a_rank_that_has_replaced_itself(warm):
    code = "import os; os.execlp('sh', 'sh', '-c', 'echo ready; sleep 600')"
    run = warm.start("run", "-n", 1, "python", "-c", code)
    run.expect("ready")
    assert "Rank 0 shows no Python stack" in warm.run("stacks").stdout
    run.process.terminate()
    assert run.wait() == 143


def test_a_rank_that_never_joins(warm):
    warm.write(
        "late.py",
        """
        import os, time, torch.distributed as dist
        def download():
            time.sleep(600)
        if os.environ["RANK"] == "2":
            download()
        dist.init_process_group("gloo")
        """,
    )
    lines = stalled(warm, "late.py")
    assert lines[0].startswith(f"Root cause: rank 2 on {HOST} has not entered init_process_group")
    assert any(line.endswith("in download") for line in lines)


@needs_recorder
def test_evaluating_on_rank_zero_alone_through_ddp(warm):
    job = script(
        warm,
        """
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        model(torch.ones(3, 2)).sum().backward()
        if rank == 0:
            model.eval()
            model(torch.ones(3, 2))
        dist.barrier()
        """,
    )
    text = "\n".join(stalled(warm, job))
    assert text.startswith("Root cause: rank 0 ")
    assert "model(torch.ones(3, 2))" in text
    assert "Ranks 1-2 wait in barrier" in text


def test_a_long_step_on_all_ranks_and_rank_zero_first_are_no_stall(warm):
    job = script(
        warm,
        """
        import torchcrew as tc
        for _ in range(50): time.sleep(0.05)
        reduce()
        with tc.rank_zero_first():
            time.sleep(2.5 if rank == 0 else 0)
        """,
    )
    assert warm.run("run", "--stall-after", 1, job).stderr == ""


def test_a_slow_rank_is_reported_once_for_each_place_and_the_run_goes_on(warm):
    job = script(
        warm,
        """
        def wait_for(name):
            while rank == 1 and not os.path.exists(name): time.sleep(0.02)
        wait_for("seen")
        reduce()
        for _ in range(20): time.sleep(0.05)
        reduce()
        threading.Timer(2, lambda: open("again", "w")).start()
        wait_for("again")
        reduce()
        print("done")
        """,
    )
    run = warm.start("run", "--stall-after", 1, job)
    run.expect("Root cause: rank 1")
    (warm.folder / "seen").touch()
    assert (run.wait(), run.out) == (0, "done\n" * 2)
    assert run.err.count("Root cause") == run.err.count("the run is moving again") == 1


@pytest.mark.parametrize(
    "work",
    [
        "while time.time() < end: pass",
        pytest.param("while time.time() < end: sum(range(10**8))", marks=pytest.mark.long),
        pytest.param("os.system('timeout 4 yes > /dev/null')", marks=pytest.mark.long),
        pytest.param(
            "while time.time() < end: open('out', 'a').write('x'); time.sleep(0.1)",
            marks=pytest.mark.long,
        ),
    ],
)
def test_the_timeout_spares_a_rank_that_works_while_the_others_wait(warm, work):
    job = script(
        warm, f"end = time.time() + 4 * rank\nif rank:\n    {work}\nreduce()\nprint('done')"
    )
    assert warm.run("run", "--stall-timeout", 1, job).stdout == "done\n" * 2


def test_the_timeout_ends_a_rank_that_only_polls(warm):
    job = script(warm, "while rank and not os.path.exists('never'): time.sleep(0.05)\nreduce()")
    assert stalled(warm, job, ranks=2)[0].startswith(f"Root cause: rank 1 on {HOST} has not")


def test_the_timeout_does_not_repeat_a_report_that_still_stands(warm):
    job = script(warm, "if rank == 1: time.sleep(600)\nreduce()")
    done = warm.run("run", "--stall-after", 1, "--stall-timeout", 4, job, status=124)
    assert done.stderr.count("time.sleep(600)") == 1
    assert done.stderr.splitlines()[-2].startswith(f"Root cause: rank 1 on {HOST} has not entered")


def test_stacks_groups_the_ranks_and_takes_a_choice_of_run(warm):
    job = script(warm, "print('up')\ndef load(): time.sleep(600)\nif rank == 2: load()\nreduce()")
    warm.start("run", "-n", 4, job).expect("up", 4)
    text = warm.run("stacks").stdout
    assert text.count("File") <= 5
    assert re.search(r"Ranks 0-1, 3 wait in all_reduce.*\nRank 2 is at:.*in load", text, re.DOTALL)

    other = warm.start(
        "launch", "--no-fork", "python", "-c", "print('up'); import time; time.sleep(600)"
    )
    other.expect("up")
    heading, *rows = warm.run("stacks", status=2).stderr.splitlines()
    assert "several runs are live" in heading
    (name,) = [row.split()[0] for row in rows if " 1 rank on " in row]
    assert "Rank 0 is at:" in warm.run("stacks", name).stdout


def test_stacks_without_a_run(work):
    assert "no run of yours is live" in work.run("stacks", status=1).stderr


# PyDLL keeps the GIL during a call, as torch.save does while it waits for a GPU. Like that wait,
# and unlike sleep(), system() is not cut short by the signal that asks for the stack.
HOLD_THE_GIL = (
    "import ctypes; hold_the_gil = lambda s: ctypes.PyDLL(None).system(b'sleep %d' % s)\n"
)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch to serve Gloo's recorder")
def test_a_rank_that_holds_the_gil_while_it_waits_is_reported_and_timed_out(warm):
    body = "time.sleep(600 * rank)\nreduce(async_op=True)\nhold_the_gil(600)"
    lines = stalled(warm, script(warm, HOLD_THE_GIL + body), ranks=2)
    assert lines[0].startswith(f"Root cause: rank 1 on {HOST} has not entered all_reduce #2")
    waiting = lines.index("Rank 0 waits in all_reduce #2 of float[4] with the GIL held at:")
    assert lines[waiting + 2].strip() == "hold_the_gil(600)"


def test_ranks_that_only_hold_the_gil_are_no_stall(warm):
    work = b"for i in $(seq 60); do sleep 0.1; done"
    job = script(warm, f"import ctypes\nctypes.PyDLL(None).system({work})\nreduce()")
    assert warm.run("run", "--stall-timeout", 2, job).stderr == ""


def test_a_suspended_run_is_no_stall(warm):
    body = """
        print("pid", os.getpid())
        while rank == 1 and not os.path.exists("resumed"):
            time.sleep(0.05)
        reduce()
        """
    run = warm.start("run", "--stall-timeout", 4, script(warm, body))
    run.expect("pid", 2)
    pids = [int(line.split()[1]) for line in run.out.splitlines()]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(6)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    time.sleep(1)
    (warm.folder / "resumed").touch()
    assert (run.wait(), run.err) == (0, "")


@needs_recorder
@pytest.mark.parametrize("then", [pytest.param("pass", marks=pytest.mark.long), "time.sleep(600)"])
def test_an_idle_rank_is_no_stall_while_the_others_work_together(warm, then):
    body = f"""
        pair = dist.new_group([0, 1])
        for _ in range(40 * (rank < 2)):
            reduce(group=pair); time.sleep(0.1)
        if rank == 1:
            print("trained"); {then}
        dist.barrier()
        """
    words = "run", "-n", 3, "--stall-timeout", 2, script(warm, body)
    done = warm.run(*words, status=0 if then == "pass" else 124)
    assert done.stdout == "trained\n"
    assert then == "pass" or report(done)[0].startswith("Root cause: rank 1 ")


def test_a_pending_call_is_no_stall_while_later_ones_complete(warm):
    body = """
        side = dist.new_group()
        if rank == 0:
            work = dist.all_reduce(torch.ones(1), group=side, async_op=True)
        for _ in range(40):
            reduce()
            time.sleep(0.1)
        if rank == 1:
            work = dist.all_reduce(torch.ones(1), group=side, async_op=True)
        work.wait()
        """
    assert warm.run("run", "--stall-timeout", 2, script(warm, body)).stderr == ""


@pytest.mark.parametrize(
    "wait", ["work = dist.irecv(x, 1); work.wait()", "dist.irecv(x, 1).wait()"]
)
def test_a_wait_for_an_irecv(warm, wait):
    job = script(warm, f"x = torch.ones(1)\nif rank == 0: {wait}\ntime.sleep(600)")
    assert stalled(warm, job, ranks=2)[0].startswith(f"Root cause: rank 1 on {HOST} has not")


def test_a_line_that_only_mentions_a_wait_is_none(warm):
    body = """
        work = dist.all_reduce(torch.ones(1), async_op=True)
        work.wait(); time.sleep(600)
        """
    assert "a likely hang" in stalled(warm, script(warm, body), ranks=2)[0]


def test_a_lifted_timeout_is_enforced_before_a_stall_report_is_due(warm):
    warm.write(
        "job.py",
        """
        import datetime, time, torch.distributed as dist
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=3))
        time.sleep(600 * dist.get_rank())
        dist.barrier()
        """,
    )
    done = warm.run("run", "--post-mortem", "--stall-after", 600, "job.py", status=124)
    assert report(done)[0].startswith(f"Root cause: rank 1 on {HOST} has not entered barrier")
    assert "the process group's timeout of 3 s has passed" in done.stderr
