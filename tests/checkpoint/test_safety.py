"""Whatever happens to a save, the last complete checkpoint opens."""

import errno
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading

import pytest

import torchcrew as tc
from tests.checkpoint.objects import Box, Run, names
from tests.support.models import error_of
from tests.support.ranks import on_ranks
from torchcrew.checkpoint import saving


def watch_file_calls(on_call):
    """Call `on_call` before everything that a save does to a file, in any thread."""

    def profile(frame, event, function):
        if event == "c_call" and function.__name__ in FILE_CALLS:
            on_call()

    sys.setprofile(profile)
    threading.setprofile(profile)


FILE_CALLS = {"open", "write", "flush", "fsync", "rename", "replace", "unlink", "rmdir", "mkdir"}


def _save_until_killed(directory, step, blocking, victim, moment):
    run, calls = Run(directory), []

    def count():
        calls.append(None)
        if len(calls) == moment and tc.get_rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    run.save(1)
    watch_file_calls(count)
    run.save(step, blocking)
    for thread in threading.enumerate():
        if thread.name == "torchcrew-checkpoint":
            thread.join()
    return len(calls)


def kill_at_moments(directory, step, blocking, pick):
    counts = on_ranks(2, _save_until_killed, directory / "count", step, blocking, 0, None)
    moments = [(rank, n + 1) for rank, count in enumerate(counts) for n in range(count)]
    survivors = set()
    for victim, moment in dict.fromkeys(pick(moments, counts[0])):
        folder = directory / f"{victim}-{moment}"
        with pytest.raises(tc.RunFailed):
            on_ranks(2, _save_until_killed, folder, step, blocking, victim, moment)
        run = Run(folder)
        survivors.add(run.restore())
        run.save(3)
        assert names(folder) == ["step-00000003"]
    assert survivors == {1, step}


def test_a_kill_at_seeded_moments_of_a_save_loses_nothing(tmp_path):
    def pick(moments, last):
        return [*random.Random(0).sample(moments, 3), (0, 1), (0, last - 3)]

    kill_at_moments(tmp_path, 2, True, pick)


@pytest.mark.integration
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("step", "blocking"), [(2, True), (2, False), (1, True)])
def test_a_kill_at_many_moments_and_all_through_the_renaming_loses_nothing(
    tmp_path, step, blocking
):
    def pick(moments, last):
        ending = [(0, last - back) for back in range(0, 36, 1 if blocking and step == 2 else 3)]
        return {*random.Random(step + blocking).sample(moments, 15), (0, 1), *ending}

    kill_at_moments(tmp_path, step, blocking, pick)


class Fatal:
    def __reduce__(self):
        os._exit(9)


def _die_while_serialising(directory):
    tc.Checkpointer(directory, keep=1, box=Box([Fatal()])).save(2)


def test_a_death_while_serialising_leaves_the_only_checkpoint_whole(tmp_path):
    tc.Checkpointer(tmp_path, box=Box("first")).save(1)
    with pytest.raises(tc.RunFailed):
        on_ranks(1, _die_while_serialising, tmp_path)
    assert tc.Checkpointer(tmp_path, box=(box := Box())).restore() == 1 and box.state == "first"


def _save_without_room(directory, blocking, limit_files):
    run = Run(directory, width=300)
    run.save(1)
    if limit_files and tc.get_rank() == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    if blocking:
        message = error_of(run.save, 2)
    else:
        run.save(2, blocking=False)
        message = error_of(run.save, 3)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    return message, run.restore()


@pytest.mark.parametrize("blocking", [True, False])
def test_a_write_that_fails_on_one_rank_is_raised_on_all(tmp_path, blocking):
    for message, step in on_ranks(2, _save_without_room, tmp_path, blocking, True):
        assert "step 2" in message and "rank 1" in message and os.strerror(errno.EFBIG) in message
        assert step == 1
    assert names(tmp_path) == ["step-00000001"]


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=1100k", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a file system")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.integration
@pytest.mark.parametrize("blocking", [True, False])
def test_a_full_disk_keeps_the_last_checkpoint_and_frees_the_attempt(small_disk, blocking):
    for message, step in on_ranks(2, _save_without_room, small_disk, blocking, False):
        assert os.strerror(errno.ENOSPC) in message and step == 1
    assert names(small_disk) == ["step-00000001"]


def test_a_background_save_returns_before_writing_and_keeps_the_state_of_its_call(
    tmp_path, monkeypatch
):
    go, write = threading.Event(), saving.PendingSave.write
    monkeypatch.setattr(saving.PendingSave, "write", lambda save: go.wait(60) and write(save))
    Run(tmp_path).save(4, blocking=False)
    assert not list(tmp_path.glob("step-*"))
    go.set()
    assert Run(tmp_path).restore() == 4


LAST_SAVE_FAILS = """
import resource, signal, sys, torch, torchcrew as tc

tc.setup()
checkpointer = tc.Checkpointer(sys.argv[1], model=torch.nn.Linear(300, 300))
other = tc.Checkpointer(sys.argv[2], model=torch.nn.Linear(2, 2))
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
checkpointer.save(7, blocking=False)
other.save(8, blocking=False)
tc.cleanup()
"""


@pytest.mark.integration
def test_the_end_of_a_script_waits_for_background_saves_and_fails_if_one_did(tmp_path):
    command = [sys.executable, "-c", LAST_SAVE_FAILS, tmp_path / "large", tmp_path / "small"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert run.returncode == 1 and "Could not save step 7" in run.stderr
    assert names(tmp_path / "small") == ["step-00000008"]


def test_only_our_own_old_checkpoints_are_removed(tmp_path):
    run = Run(tmp_path, keep=2)
    run.save(1)
    shutil.copytree(tmp_path / "step-00000001", tmp_path / "best")
    run.save(2)
    (tmp_path / "step-00000002" / "notes.txt").write_text("keep")
    (tmp_path / "step-00000004").mkdir()
    (tmp_path / "weights.pt").touch()
    for step in 3, 4, 5, 5:
        run.save(step)
    kept = ["step-00000002", "step-00000004", "step-00000004.1", "step-00000005.1"]
    assert names(tmp_path) == ["best", *kept, "weights.pt"]
    assert run.restore() == 5


def test_the_checkpoint_written_last_is_the_newest_and_going_back_is_announced(tmp_path, capsys):
    run = Run(tmp_path, keep=None)
    for step in 5, 9, 2:
        run.save(step)
    assert "already holds step 9" in capsys.readouterr().err
    assert run.restore() == 2 and len(names(tmp_path)) == 3
