"""A run in which no rank waits for another is a likely hang if nothing moves, and only then."""

import os
import subprocess
import time

import pytest

from tests.faults.scripts import HOST, report, script
from torchcrew.system.work import ThreadWork

pytestmark = pytest.mark.linux

# The main thread sleeps throughout, so only the work itself can show that the rank moves.
WORKS = """
import mmap, os, socket, subprocess, sys, threading, time
def until_the_end():
    end = time.monotonic() + 2.5
    return iter(lambda: time.monotonic() < end, False)
def compute():
    for _ in until_the_end(): pass
def write():
    with open("data", "wb", buffering=0) as file:
        for _ in until_the_end(): file.write(b"."); time.sleep(0.2)
def download():
    server = socket.create_server(("127.0.0.1", 0))
    near, far = socket.create_connection(server.getsockname()), server.accept()[0]
    for _ in until_the_end(): far.send(b"."); near.recv(1); time.sleep(0.2)
def request():  # Each time a new connection, which has carried as much as the last.
    server = socket.create_server(("127.0.0.1", 0))
    for _ in until_the_end():
        with socket.create_connection(server.getsockname()) as near, server.accept()[0]:
            near.send(b"."); time.sleep(0.2)
def mapped():
    with open("data", "wb+", buffering=0) as file:
        file.truncate(1 << 24)
        pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); pages.madvise(mmap.MADV_RANDOM)
        for index, _ in enumerate(until_the_end()): pages[index << 17]; time.sleep(0.2)
def wake():
    for _ in until_the_end(): time.sleep(0.2)
work, where = globals()[sys.argv[1]], sys.argv[2]
if where == "main":
    work()
elif where == "thread":
    threading.Thread(target=work).start()
elif where == "child":
    subprocess.run([sys.executable, __file__, sys.argv[1], "main"])
else:
    subprocess.run(f"{sys.executable} {__file__} {sys.argv[1]} main &", shell=True)
    time.sleep(2.5)
"""


def test_ranks_that_all_hang_are_reported_with_their_stacks_and_timed_out(warm):
    job = script(warm, "def read_shard(): threading.Event().wait()\nread_shard()")
    done = warm.run("run", "--stall-after", 0, "--stall-timeout", 1, job, status=124)
    lines = report(done)
    assert lines[0].startswith("Root cause: unknown: a likely hang: nothing has moved on any rank")
    assert lines[1] == "Ranks 0-1 are at:"
    assert any(line.endswith("in read_shard") for line in lines)


def test_a_loader_that_polls_its_hung_workers_does_not_move(warm):
    body = """
        torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.2
        class Shards(list):
            def __getitem__(self, index): time.sleep(600)
        if rank == 0:
            next(iter(torch.utils.data.DataLoader(Shards([1]), num_workers=1)))
        """
    lines = report(warm.run("run", "--stall-timeout", 1, script(warm, body), status=124))
    assert lines[0].startswith(f"Root cause: rank 0 on {HOST} (likely) hangs: nothing has moved")


def test_a_hang_that_ends_is_said_to(warm):
    warm.write("job.py", "import time\nopen('pipe').read()\nfor _ in range(40): time.sleep(0.05)")
    warm.execute(["mkfifo", "pipe"])
    run = warm.start("run", "-n", 1, "--stall-after", 0.5, "job.py")
    run.expect("(likely) hangs")
    (warm.folder / "pipe").write_text("")
    assert run.wait() == 0
    assert "the run is moving again" in run.err


@pytest.mark.parametrize(
    ("work", "where"),
    [
        ("wake", "main"),
        ("request", "thread"),
        ("mapped", "thread"),
        pytest.param("download", "thread", marks=pytest.mark.long),
        pytest.param("compute", "orphan", marks=pytest.mark.long),
        pytest.param("compute", "thread", marks=pytest.mark.long),
        pytest.param("write", "thread", marks=pytest.mark.long),
        pytest.param("compute", "child", marks=pytest.mark.long),
        pytest.param("write", "child", marks=pytest.mark.long),
        pytest.param("download", "child", marks=pytest.mark.long),
    ],
)
def test_work_of_any_kind_is_movement(warm, work, where):
    warm.write("job.py", WORKS)
    assert warm.run("run", "-n", 1, "--stall-timeout", 1, "job.py", work, where).stderr == ""


@pytest.mark.parametrize(
    ("before", "after", "has_worked"),
    [
        pytest.param((b"S", 1.0, 5, 9), (b"R", 1.001, 50, 9), False, id="polls"),
        pytest.param((b"R", 1.0, 5, 9), (b"R", 1.001, 50, 9), False, id="polls on a busy host"),
        pytest.param((b"R", 1.0, 5, 9), (b"R", 1.001, 5, 9), True, id="computes on a busy host"),
        pytest.param((b"D", 1.0, 5, 9), (b"D", 1.001, 50, 9), True, id="slow disk"),
        pytest.param((b"D", 1.0, 5, 9), (b"D", 1.0, 5, 9), False, id="dead disk"),
        pytest.param((b"S", 1.0, 5, None), (b"S", 1.0, 5, None), True, id="another user's"),
        pytest.param((b"Z", 1.0, 5, None), (b"Z", 1.0, 5, None), False, id="zombie"),
    ],
)
def test_work_that_takes_little_cpu_time_is_told_from_polling(before, after, has_worked):
    assert ThreadWork(*after).has_worked_since(ThreadWork(*before), 0.04) == has_worked


def test_a_rank_that_waits_for_its_reader_or_its_user_does_not_hang(warm):
    warm.write("job.py", "print('x' * 4_000_000)\ninput()")
    reader, writer = os.pipe()
    words = "run", "-n", 1, "--stall-timeout", 0.5, "job.py"
    run = warm.start(*words, stdin=subprocess.PIPE, stdout=writer)
    os.close(writer)
    with open(reader) as output:
        output.read(1)
        time.sleep(1.5)
        output.readline()
        time.sleep(1.5)
        run.process.stdin.write(b"\n")
        run.process.stdin.close()
        assert (run.wait(), run.err) == (0, "")
