"""The report of a failed run, for scripts that do not import us."""

import json
import re
import sys

import pytest
import torch

from tests.faults.scripts import FAULTY, HOST, WAYS, report, script


@WAYS
@pytest.mark.parametrize(
    ("fault", "status", "what", "where"),
    [
        ("raise", 1, "raised ValueError: the marmalade tensor went sour", "raise_error"),
        ("raise_slow_exit", 1, "raised ValueError: the marmalade tensor went sour", "raise_error"),
        ("before_init", 1, "raised ValueError: the marmalade tensor went sour", "raise_error"),
        ("sigkill", 137, "was killed by SIGKILL", None),
        ("segfault", 139, "was killed by SIGSEGV", "read_null_pointer"),
        ("exit_zero", 1, "exited with status 0 while other ranks still needed it", "main"),
        ("exit_code", 7, "exited with status 7", None),
    ],
)
def test_the_culprit_is_named_with_what_happened_and_where(warm, way, fault, status, what, where):
    env = {"FAULTY_DIR": warm.folder}
    lines = report(warm.run("run", "-n", 3, *way, FAULTY, fault, env=env, status=status))
    assert lines[0] == f"Root cause: rank 1 on {HOST} {what}"
    assert where is None or any(line.endswith(f", in {where}") for line in lines)
    assert len(lines) <= 25
    assert not any("torchcrew" in line.replace(str(FAULTY), "") for line in lines)


@WAYS
@pytest.mark.parametrize("culprit", [0, 3])
def test_the_first_and_the_last_rank_can_be_to_blame(warm, way, culprit):
    job = script(warm, f"if rank == {culprit}: raise KeyError('lr')\nreduce()")
    done = warm.run("run", "-n", 4, *way, "--log-dir", "logs", job, status=1)
    (logs,) = (warm.folder / "logs").iterdir()
    *lines, closing = report(done)
    assert lines == [
        f"Root cause: rank {culprit} on {HOST} raised KeyError: 'lr'",
        '  File "job.py", line 5, in <module>',
        f"    if rank == {culprit}: raise KeyError('lr')",
    ]
    assert closing.startswith("Rank")
    assert closing.endswith(f"Logs: {logs}")
    stored = json.loads((logs / "attempt_0/report.json").read_text())
    assert (stored["version"], stored["rank"], stored["host"]) == (1, culprit, HOST)
    assert stored["endings"][0]["raised"]["type"] == "KeyError"
    assert "Traceback" in (logs / f"attempt_0/{culprit}/stderr.log").read_text()


def test_eight_ranks_that_fail_alike_print_one_traceback(warm):
    job = script(warm, "raise ValueError(f'bad batch on rank {rank}')")
    one = warm.run("run", "-n", 1, job, status=1).stderr.splitlines()
    eight = warm.run("run", "-n", 8, job, status=1).stderr.splitlines()
    assert eight[0] == one[0]
    assert len(eight) <= len(one) + 2
    assert sum("File" in line for line in eight) == 1


def test_ranks_that_catch_every_exception_and_exit_are_told_apart(warm):
    body = """
        def train():
            if rank == 2:
                raise ValueError("bad batch")
            reduce()
        try:
            train()
        except Exception:
            dist.destroy_process_group()
            sys.exit(3)
        """
    lines = report(warm.run("run", "-n", 3, script(warm, body), status=3))
    assert lines[0].endswith(f"rank 2 on {HOST} exited with status 3 after ValueError: bad batch")
    assert lines[-2].strip() == 'raise ValueError("bad batch")'


def test_the_exception_behind_another_has_its_place(warm):
    body = """
        try:
            {}["key"]
        except KeyError as error:
            raise RuntimeError("wrapped") from error
        """
    lines = report(warm.run("run", "-n", 1, script(warm, body), status=1))
    assert "  It followed KeyError: 'key' (job.py, line 6)" in lines


def test_errors_in_the_clean_up_of_victims_and_of_stopped_ranks_are_shown(warm):
    body = """
        def save(*_): raise OSError(f"no space for {'state' if _ else 'weights'}")
        signal.signal(signal.SIGTERM, save if rank == 2 else signal.SIG_IGN)
        pair = dist.new_group([0, 1]); reduce()
        if rank == 0: os._exit(3)
        if rank == 2: time.sleep(600)
        try: reduce(group=pair)
        finally: save()
        """
    lines = report(warm.run("run", "-n", 3, script(warm, body), status=3))
    assert lines[-2:] == [
        "As the run ended, rank 1 raised OSError: no space for weights (job.py, line 5)",
        "As the run ended, rank 2 raised OSError: no space for state (job.py, line 5)",
    ]


def test_an_error_in_the_clean_up_after_a_stall_is_shown(warm):
    body = "signal.signal(signal.SIGTERM, lambda *_: 1 / 0)\ntime.sleep(600)"
    lines = report(warm.run("run", "--stall-timeout", 1, script(warm, body), status=124))
    assert lines[-1].startswith("As the run ended, ranks 0-1 raised ZeroDivisionError")


def test_two_culprits_are_both_named(warm):
    job = script(
        warm, "if rank == 1: raise KeyError('a')\nif rank == 2: raise OSError('b')\nreduce()"
    )
    text = "\n".join(report(warm.run("run", "-n", 4, job, status=1)))
    assert re.match(r"Root cause: rank [12] ", text)
    assert "KeyError: 'a'" in text
    assert "OSError: b" in text


@WAYS
def test_a_loader_workers_error_is_its_ranks(warm, way):
    job = script(
        warm,
        """
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return 1 // (rank - 1)
        for _ in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
            reduce()
        """,
    )
    lines = report(warm.run("run", *way, job, status=1))
    assert lines[0].startswith(f"Root cause: rank 1 on {HOST} raised ZeroDivisionError")
    assert any("in __getitem__" in line for line in lines)
    assert len(lines) <= 25


@WAYS
def test_a_thread_that_died_is_named_when_its_rank_then_hangs(warm, way):
    job = script(
        warm,
        """
        ready = threading.Event()
        threading.Thread(target=lambda: (1 / (rank - 1), ready.set()), name="prefetch").start()
        ready.wait()
        reduce()
        """,
    )
    lines = report(warm.run("run", *way, "--stall-timeout", 1, job, status=124))
    assert lines[0].startswith(f"Root cause: rank 1 on {HOST} has not entered all_reduce")
    assert "  Earlier, its thread prefetch raised ZeroDivisionError: division by zero" in lines


@WAYS
def test_failures_in_atexit(warm, way):
    job = script(warm, "if rank == 1: atexit.register(lambda: 1 / 0)")
    assert "ZeroDivisionError" in warm.run("run", *way, job).stderr  # As python: shown, status 0.
    job = script(warm, "if rank == 1: atexit.register(os.kill, os.getpid(), signal.SIGBUS)")
    done = warm.run("run", *way, job, status=128 + (7 if sys.platform == "linux" else 10))
    assert report(done)[0] == f"Root cause: rank 1 on {HOST} was killed by SIGBUS"


def test_a_rank_that_we_stop_on_its_way_out_is_not_blamed(warm):
    job = script(warm, "if rank == 0: atexit.register(time.sleep, 600)\nelse: time.sleep(1); 1 / 0")
    assert report(warm.run("run", job, status=1))[0].startswith("Root cause: rank 1 ")


def test_tensors_of_different_sizes_are_explained(warm):
    job = script(warm, "dist.all_reduce(torch.ones(1000 if rank else 10))\nreduce()")
    done = warm.run("run", "--stall-timeout", 2, job, status=None)
    assert done.returncode
    assert re.search(r"differ in size|float\[10\]", "\n".join(report(done)))


def test_a_rank_that_keeps_its_peers_past_their_timeout_is_the_likely_cause(warm):
    job = script(
        warm,
        """
        import datetime
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        def slow_download():
            time.sleep(600)
        if rank == 1:
            slow_download()
        reduce(group=group)
        """,
    )
    lines = report(warm.run("run", job, status=1))
    assert lines[0].startswith(
        f"Root cause: rank 1 on {HOST} (likely) kept the other ranks waiting"
    )
    assert any("slow_download" in line for line in lines)


def test_a_program_that_we_cannot_watch_is_read_from_its_traceback(warm):
    job = script(warm, "if rank == 1: raise KeyError('lr')\nreduce()")
    done = warm.run("run", "env", "python", job, status=1)
    assert report(done)[0] == f"Root cause: rank 1 on {HOST} raised KeyError: 'lr'"


def test_the_full_traceback_on_request(warm):
    job = script(warm, "torch.nn.Linear(2, 2)(torch.ones(3))")
    assert "_call_impl" not in warm.run("run", job, status=1).stderr
    assert (
        "_call_impl" in warm.run("run", job, env={"TORCHCREW_FULL_TRACEBACK": 1}, status=1).stderr
    )


def test_a_worker_that_something_else_kills_is_not_said_to_lack_memory(warm):
    body = """
        def die(_): os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1:
            options = dict(num_workers=1, collate_fn=die, multiprocessing_context="fork")
            list(torch.utils.data.DataLoader([0], **options))
        reduce()
    """
    lines = report(warm.run("run", script(warm, body), status=1))
    assert lines[0].startswith(f"Root cause: rank 1 on {HOST} raised RuntimeError: DataLoader")
    assert not any("out of memory" in line for line in lines)


def test_pdb_without_a_terminal_points_to_breakpoint(warm):
    body = """
        if rank == 1:
            import pdb; pdb.set_trace()
        reduce()
    """
    lines = report(warm.run("run", script(warm, body), status=1))
    assert lines[0].startswith(f"Root cause: rank 1 on {HOST} ")
    assert any("breakpoint() gives a prompt" in line for line in lines)


def test_ranks_that_leave_straight_after_a_collective_print_nothing(warm):
    job = script(warm, "")
    assert [warm.run("run", "-n", 8, job).stderr for _ in range(5)] == [""] * 5


def test_the_standard_library_goes_by_its_short_names(warm):
    lines = report(warm.run("run", script(warm, "import json; json.loads('{')"), status=1))
    assert any(line.startswith('  File "json/decoder.py", line ') for line in lines)


def test_a_users_own_pdb_module_is_not_taken_for_the_debugger(warm):
    warm.write("pdb.py", "raise ValueError('bad atom')")
    lines = report(warm.run("run", "-n", 1, "pdb.py", status=1))
    assert lines[0].endswith("ValueError: bad atom")
    assert not any("breakpoint()" in line for line in lines)


def assert_holds(written, released, path="report"):
    """Every key of the released report is still there, with a value of the same type."""
    assert type(written) is type(released), path
    if isinstance(released, dict):
        for key, value in released.items():
            assert_holds(written[key], value, f"{path}.{key}")
    elif isinstance(released, list) and released:
        assert written, path
        for ours, theirs in zip(written, released, strict=False):
            assert_holds(ours, theirs, f"{path}[]")


@pytest.mark.parametrize(("name", "fault"), [("failure", "{}['lr']"), ("stall", "time.sleep(600)")])
def test_report_json_keeps_the_released_shape_and_version(warm, name, fault):
    if name == "stall" and not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"):
        pytest.skip("needs Gloo's flight recorder")
    released = json.loads((FAULTY.parent / f"fixtures/report-0.1.0-{name}.json").read_text())
    # The fixture's other rank has raised too, which takes time on a busy machine.
    survive = "signal.signal(signal.SIGTERM, signal.SIG_IGN); reduce()\n" * (name == "failure")
    job = script(warm, f"{survive}if rank == 1: {fault}\nreduce()")
    done = warm.run(
        "run", "--stall-timeout", 2, "--log-dir", "logs", job, status=released["status"]
    )
    (path,) = warm.folder.glob("logs/*/attempt_0/report.json")
    written = json.loads(path.read_text())
    assert_holds(written, released)
    assert written.keys() == released.keys()
    for key in ("version", "status", "rank", "likely", "attempt"):
        assert written[key] == released[key]
    assert written["text"].splitlines() == report(done)
