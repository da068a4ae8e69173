"""What another user of the machine can do with a job of ours: nothing."""

import json
import os
import pwd
import stat
import subprocess
import sys
import tempfile

import pytest

from tests.support.commands import Workplace

# It changes user after its imports, since the interpreter may lie where only root can read.
AS_ANOTHER_USER = """
import json, os, socket, sys

uid, hub, *files = sys.argv[1:]
os.setgroups([])
os.setgid(int(uid))
os.setuid(int(uid))

def outcome(action):
    try:
        action()
    except OSError as error:
        return type(error).__name__
    return "allowed"

outcomes = {file: outcome(lambda: open(file, "rb").close()) for file in files}
outcomes[hub] = outcome(lambda: socket.socket(socket.AF_UNIX).connect(hub))
print(json.dumps(outcomes))
"""
SECRET = "s3cret-t0ken"


@pytest.fixture(scope="module")
def place():
    """A job served with the most generous umask, from a folder that everyone can read."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        place = Workplace(folder)
        place.sockets.rmdir()  # So that torchcrew makes it.
        place.write("train.py", "import time\nprint('asleep')\ntime.sleep(600)").chmod(0o644)
        try:
            place.execute(["git", "init", "--quiet"])
            place.run("serve", "--no-fork", "train.py", env={"TOKEN": SECRET}, umask=0)
            place.run("serve", "--no-fork", "--job", "beside.json", umask=0)
            place.start("run", env={"TOKEN": SECRET}).expect("asleep")
            yield place
        finally:
            place.close()


def job_files(place):
    found = [*place.folder.glob(".torchcrew/*"), *place.folder.glob("*.*")]
    return [each for each in found if each.suffix in (".json", ".log")]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_another_user_can_neither_connect_to_the_hub_nor_read_its_files(place):
    taken = {user.pw_uid for user in pwd.getpwall()}
    uid = next(number for number in range(61000, 62000) if number not in taken)
    name = json.loads((place.folder / ".torchcrew/job.json").read_text())["name"]
    hub, script = place.sockets / name / "hub", place.folder / "train.py"
    assert hub.is_socket()
    done = place.execute(
        [sys.executable, "-c", AS_ANOTHER_USER, uid, hub, script, *job_files(place)]
    )
    refused = dict.fromkeys(map(str, [hub, *job_files(place)]), "PermissionError")
    assert json.loads(done.stdout) == {str(script): "allowed", **refused}


def test_files_and_folders_are_private_whatever_the_umask(place):
    assert [stat.S_IMODE(each.stat().st_mode) for each in job_files(place)] == [0o600] * 4
    for folder in (place.sockets, *place.sockets.iterdir(), place.folder / ".torchcrew"):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_git_ignores_the_jobs_folder(place):
    listing = subprocess.check_output(["git", "status", "--short", "-uall"], cwd=place.folder)
    assert b"train.py" in listing
    assert b".torchcrew" not in listing


def test_the_environment_is_neither_stored_nor_shown_in_the_process_list(place):
    assert not any(SECRET in each.read_text() for each in job_files(place))
    assert not any(SECRET in " ".join(each.cmdline()) for each in place.processes())


@pytest.mark.linux
def test_the_only_port_is_that_of_a_runs_store_on_loopback(place):
    hubs = [each for each in place.processes() if each.name() == "torchcrew-hub"]
    idle, running = sorted([c.laddr.ip for c in hub.net_connections("inet")] for hub in hubs)
    assert idle == []
    assert running in ([], ["127.0.0.1"])


def test_a_socket_folder_that_others_can_open_is_refused(work):
    work.sockets.chmod(0o755)
    assert "it is not yours alone" in work.run("serve", status=1).stderr
    work.assert_nothing_is_left()
    assert not (work.folder / ".torchcrew/job.json").exists()
