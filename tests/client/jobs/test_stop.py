"""`stop` succeeds only when the job has ended, whatever its hub's version or state."""

import json
import shutil
import sys

import psutil
import pytest

import torchcrew as tc
from tests.client.workplace import hub, program
from torchcrew.client.jobs import stop

pytestmark = pytest.mark.linux

# Processes that start with one of these as their sitecustomize are another version of torchcrew.
LATER = "from torchcrew.protocol import frames\nframes.PROTOCOL += 1\n"
# Release 0.1.0's hub hangs up on a frame of another protocol, with no answer.
EARLIER = f"""{LATER}
from torchcrew.protocol.link import Link
received = Link.data_received

def hang_up_on_another(link, data):
    if data[:2] == frames.MAGIC and int.from_bytes(data[2:4], "big") != frames.PROTOCOL:
        link.transport.abort()
    else:
        received(link, data)

Link.data_received = hang_up_on_another
"""
STUBBORN = """
import signal, socket, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
server = socket.create_server(sys.argv[1], family=socket.AF_UNIX)
print("listening")
while True:
    server.accept()[0].close()
"""
SAVER = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), open("saved", "w").close(), sys.exit()))
print("training")
time.sleep(600)
"""


def job_file(work):
    return work.folder / ".torchcrew/job.json"


def edit_job_file(work, **changes):
    job_file(work).write_text(json.dumps({**json.loads(job_file(work).read_text()), **changes}))


def write_job_file(work, **fields):
    """Returns the job's name."""
    record = {"version": 1, "name": work.sockets.name, "host": "localhost", "cwd": "/", "argv": []}
    work.write(job_file(work), json.dumps({**record, "sockets": str(work.sockets), **fields}))
    return record["name"]


@pytest.mark.parametrize("version", [EARLIER, LATER], ids=["hangs-up", "later"])
def test_another_versions_job_is_named_as_such_and_stopped_in_good_order(work, version):
    other = {"PYTHONPATH": work.write("other/sitecustomize.py", version).parent}
    work.write("train.py", SAVER)
    work.run("serve", "--no-fork", "train.py", env=other)
    run = work.start("run", env=other)
    run.expect("training")

    assert "state:  unreachable: it was served by another version" in work.run("status").stdout
    for command, status in (("run", 1), ("logs", 1), ("stacks", 1), ("serve", 2)):
        done = work.run(command, "--job", job_file(work), status=status)
        assert "served by another version of torchcrew" in done.stderr

    process = hub(work)
    assert work.run("stop").stderr == "torchcrew: the job has ended\n"
    assert process not in work.processes()
    assert (work.folder / "saved").exists()
    assert not job_file(work).exists()
    run.wait()
    work.assert_nothing_is_left()


def test_a_hub_whose_socket_was_removed_is_not_taken_for_ended(work):
    work.run("serve", "--no-fork")
    (folder,) = work.sockets.iterdir()
    shutil.rmtree(folder)
    assert "unreachable: its hub runs, but the socket" in work.run("status").stdout
    work.run("stop")
    assert work.processes() == []


@pytest.mark.integration
def test_a_hub_that_was_suspended_is_ended(work):
    work.run("serve", "--no-fork")
    hub(work).suspend()
    work.run("stop")
    assert work.processes() == []


def test_a_hub_that_does_not_exit_is_named_and_its_file_kept(work, monkeypatch):
    path = work.sockets / write_job_file(work, scheduler="local") / "hub"
    path.parent.mkdir()
    stubborn = work.start(path, program=[sys.executable, "-uc", STUBBORN])
    stubborn.expect("listening")
    job = tc.job_load(job_file(work))
    monkeypatch.setattr(stop, "_EXIT_SECONDS", 0.2)
    with pytest.raises(tc.TorchcrewError, match=f"cannot stop the job .* kill -9 {stubborn.pid}$"):
        job.stop()
    monkeypatch.setattr(psutil, "process_iter", list)  # As from outside the job's container.
    with pytest.raises(tc.TorchcrewError, match="still listens, and its process cannot be seen"):
        job.stop()
    monkeypatch.undo()
    assert job_file(work).exists()
    assert stubborn.process.poll() is None


def test_a_job_on_another_host_is_ended_there_or_else_kept(work):
    work.run("serve", "--no-fork", env={"PYTHONPATH": work.write("sitecustomize.py", LATER).parent})
    (work.folder / "sitecustomize.py").unlink()
    edit_job_file(work, host="elsewhere.invalid")
    # Only the exit status of the relay says that there is no hub, and never ssh's words.
    down = {"TORCHCREW_SSH": program(work, "down", "echo no hub listens: no route >&2; exit 255")}
    assert "state:  unreachable" in work.run("status", env=down).stdout
    assert "no route" in work.run("stop", env=down, status=1).stderr
    assert hub(work).is_running()
    kept = job_file(work).read_text()

    up = {"TORCHCREW_SSH": program(work, "up", 'for last; do :; done; exec sh -c "$last"')}
    assert "another version" in work.run("status", env=up).stdout
    work.run("stop", env=up)
    assert work.processes() == []
    job_file(work).write_text(kept)
    assert "state:  ended" in work.run("status", env=up, status=1).stdout


def test_a_batch_job_has_ended_only_when_its_scheduler_says_so(work, monkeypatch):
    # The log is one that the user has named, in which an earlier job has ended.
    log = work.write("log", '{"version": 1, "job": "an earlier", "reason": "it was stopped"}')
    write_job_file(work, scheduler="slurm", job_id="12", log=str(log))
    monkeypatch.setenv("PATH", str(program(work, "squeue", "echo 'RUNNING|a|None'").parent))
    monkeypatch.setattr(stop, "_CANCEL_SECONDS", 0.2)
    job = tc.job_load(job_file(work))

    program(work, "scancel", "echo Access/permission denied >&2; exit 1")
    with pytest.raises(tc.TorchcrewError, match="scancel did not cancel job 12: Access"):
        job.stop()
    program(work, "scancel", "")
    with pytest.raises(tc.TorchcrewError, match="job 12 was cancelled, but is still RUNNING"):
        job.stop()
    assert job_file(work).exists()
    program(work, "squeue", "echo 'CANCELLED|a|None'")
    job.stop()
    assert not job_file(work).exists()
