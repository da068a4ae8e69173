"""The ranks' output and input."""

import os
import shlex
import signal
import subprocess
import sys

import pexpect
import pytest

from tests.support.commands import BOTH_WAYS, TORCHCREW, wait_for

BOTH_STREAMS = (
    "import os, sys; r = os.environ['RANK']; print('out', r); print('err', r, file=sys.stderr)"
)


def on_terminal(place, *words):
    argv = [*TORCHCREW, *map(str, words)]
    return pexpect.spawn(
        argv[0],
        argv[1:],
        cwd=place.folder,
        env=place.environment(),
        timeout=60,
        dimensions=(30, 90),
    )


@BOTH_WAYS
def test_lines_stay_whole_beside_a_progress_bar_and_nothing_is_lost(warm, way):
    warm.write(
        "noise.py",
        r"""
        import os, sys, time
        if os.environ["RANK"] == "0":
            for step in range(300):
                sys.stderr.write("\r%d" % step)
                print("zero", step, "z" * 50)
        else:
            for step in range(300):
                print("one", step, "o" * 10_000)
            os.write(1, b"bad \xff\xfe bytes\n")
            sys.stdout.write("no newline")
        """,
    )
    done = warm.run("run", *way, "noise.py", text=False)
    lines = done.stdout.split(b"\n")
    assert [x for x in lines if x[:4] == b"zero"] == [
        b"zero %d " % i + b"z" * 50 for i in range(300)
    ]
    assert [x for x in lines if x[:3] == b"one"] == [
        b"one %d " % i + b"o" * 10_000 for i in range(300)
    ]
    assert (len(lines), lines[-1]) == (602, b"no newline")
    assert b"bad \xff\xfe bytes" in lines
    assert done.stderr == b"".join(b"\r%d" % step for step in range(300))


def test_a_terminal_gets_colours_its_size_and_bars_as_they_move(warm):
    warm.write(
        "bar.py",
        r"""
        import os, sys, time, tqdm
        if os.environ["RANK"] == "0":
            print("\x1b[31mred\x1b[0m", sys.stdout.isatty(), tuple(os.get_terminal_size(1)))
            for step in tqdm.trange(2, mininterval=0):
                while step and not os.path.exists("seen"):
                    time.sleep(0.02)
            print("hello", input("name? "))
        """,
    )
    child = on_terminal(warm, "run", "bar.py")
    child.expect_exact(b"\x1b[31mred\x1b[0m True (90, 30)\r\n")
    child.expect_exact("1/2")
    (warm.folder / "seen").touch()
    child.expect_exact("name? ")
    child.sendline("Ada")
    child.expect_exact("hello Ada")
    child.expect(pexpect.EOF)
    assert child.wait() == 0


def test_rank_zero_of_a_launch_reads_the_terminal_itself(work):
    code = "import sys; print(sys.stdin.isatty(), input('name? '))"
    child = on_terminal(work, "launch", "--no-fork", "python", "-c", code)
    child.expect_exact("name? ")
    child.sendline("Ada")
    child.expect_exact("True Ada")
    child.expect(pexpect.EOF)
    assert child.wait() == 0


@pytest.mark.parametrize(
    "command", [["run"], ["launch", "-n", 2, "--no-fork"]], ids=["run", "launch"]
)
def test_rank_zero_alone_reads_stdin(warm, command):
    code = "import os, sys; print(os.environ['RANK'], len(sys.stdin.read()))"
    done = warm.run(*command, "python", "-c", code, input="x" * 300_000)
    assert sorted(done.stdout.splitlines()) == ["0 300000", "1 0"]


def test_a_reader_that_leaves_ends_the_run_quietly(work):
    launch = [*TORCHCREW, "launch", "-n2", "--no-fork", "python", "-c", "while 1: print('y')"]
    done = work.execute(["bash", "-c", f"{shlex.join(launch)} | head -2; echo ${{PIPESTATUS[0]}}"])
    assert (done.stdout, done.stderr) == ("y\ny\n141\n", "")
    work.assert_nothing_is_left()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("code", ["print('y')", "while 1: print('y')"])
def test_a_full_disk_under_stdout_ends_the_run_as_an_error(warm, code):
    run = shlex.join([*TORCHCREW, "run", "python", "-c", code])
    done = warm.execute(["bash", "-c", f"{run} > /dev/full"])
    assert done.returncode == 1
    assert "cannot write output" in done.stderr and "No space left" in done.stderr


def test_a_reader_that_is_stuck_delays_no_stop_and_holds_the_ranks_back(work):
    work.write(
        "flood.py",
        "import sys\nfor i in range(10**9): print('x' * 999); open('count', 'a').write('.')",
    )
    argv = [*TORCHCREW, "launch", "--no-fork", "flood.py"]
    with subprocess.Popen(
        argv, cwd=work.folder, env=work.environment(), stdout=subprocess.PIPE
    ) as run:
        count, sizes = work.folder / "count", []
        wait_for(count.exists, "the first line")
        wait_for(
            lambda: sizes.append(count.stat().st_size) or sizes[-20:] == sizes[-1:] * 20, "a halt"
        )
        assert sizes[-1] < 5000
        run.send_signal(signal.SIGTERM)
        assert run.wait(30) == 143
    work.assert_nothing_is_left()


def test_prefix_and_filter(warm):
    done = warm.run("run", "--prefix", "python", "-c", BOTH_STREAMS)
    assert sorted(done.stdout.splitlines()) == ["[0] out 0", "[1] out 1"]
    done = warm.run("run", "--local-ranks-filter", 1, "python", "-c", BOTH_STREAMS)
    assert (done.stdout, done.stderr) == ("out 1\n", "err 1\n")


@pytest.mark.parametrize(
    ("flags", "out", "err"),
    [
        ([], ["out 0", "out 1"], ["err 0", "err 1"]),
        (["--redirects", 3], [], []),
        (["-r", "0:1,1:2"], ["out 1"], ["err 0"]),
        (["--tee", 1], ["[default0]:out 0", "[default1]:out 1"], ["err 0", "err 1"]),
    ],
)
def test_logs_keep_every_stream_whatever_the_console_shows(warm, flags, out, err):
    done = warm.run("run", "--log-dir", "logs", *flags, "python", "-c", BOTH_STREAMS)
    assert (sorted(done.stdout.splitlines()), sorted(done.stderr.splitlines())) == (out, err)
    logs = {
        path.relative_to(path.parents[2]).as_posix(): path.read_text()
        for path in warm.folder.rglob("*.log")
    }
    assert logs == {
        f"attempt_0/{rank}/std{name}.log": f"{name} {rank}\n"
        for rank in (0, 1)
        for name in ("out", "err")
    }


def test_redirects_without_a_folder_say_where_the_logs_are(warm):
    done = warm.run("run", "-r", 3, "python", "-c", BOTH_STREAMS, env={"TMPDIR": warm.folder})
    (folder,) = warm.folder.glob("torchcrew_*")
    assert done.stderr == f"torchcrew: logs go to {folder}\n"
    assert folder.stat().st_mode & 0o777 == 0o700
    assert (folder / "attempt_0/1/stdout.log").read_text() == "out 1\n"


def test_a_hidden_ranks_last_words_are_in_the_report(warm):
    code = "import os\nif os.environ['RANK'] == '1': os.write(2, b'disk on fire'); os._exit(3)"
    done = warm.run("run", "--local-ranks-filter", 0, sys.executable, "-c", code, status=3)
    assert "| disk on fire" in done.stderr


def test_closed_standard_streams_are_as_good_as_empty_ones(warm):
    code = "import sys; print('lost'); sys.exit(len(sys.stdin.read()) + 3)"
    closing = ["sh", "-c", 'exec "$@" <&- >&-', "sh"]
    done = warm.execute([*closing, *TORCHCREW, "run", "python", "-c", code], timeout=60)
    assert done.returncode == 3, done.stderr
