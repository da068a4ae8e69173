"""The job file's format, and what is said about one that cannot be used."""

import json
import os
import shutil
from pathlib import Path

import pytest

import torchcrew as tc
from torchcrew.client.jobs import job, job_file
from torchcrew.client.options.launch import LaunchOptions

VERSION_1 = Path(__file__).parent / "fixtures/job-version1.json"  # By hand, with every field.
RELEASED = VERSION_1.with_name("job-release-0.1.0.json")  # By that release's serve.


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(VERSION_1, tmp_path / "job.json"))


def test_a_stored_file_of_version_1_is_read_and_written_unchanged(path):
    record = job_file.read(str(path))
    assert (record.name, record.cwd) == ("0123456789", "/home/ada/project")
    job_file.write(str(path), record)
    assert json.loads(path.read_text()) == json.loads(VERSION_1.read_text())
    assert (path.stat().st_mode & 0o777, os.listdir(path.parent)) == (0o600, ["job.json"])


def test_a_file_that_the_release_wrote_opens_whole_and_plans_the_same_run(path):
    path.write_text(RELEASED.read_text().replace("/tmp/project", str(path.parent)))
    stored = json.loads(path.read_text())
    job_file.write(str(path), job_file.read(str(path)))
    assert json.loads(path.read_text()) == stored

    (path.parent / "train.py").touch()
    _, spec = job.plan_run(job.load(path), LaunchOptions(dry_run=True), {})
    assert (spec.command.target, spec.command.args) == ("train.py", ("--lr", "0.1"))
    assert (spec.cwd, spec.env["NCCL_DEBUG"]) == (str(path.parent), b"INFO")
    assert (spec.layout.hosts, spec.layout.per_host, spec.max_restarts) == (1, 2, 2)
    assert (spec.preload, spec.fork, spec.logs.tee) == (("numpy",), False, {-1: 3})
    assert (spec.role, spec.run_id) == ("", stored["name"])


def test_fields_that_a_later_release_adds_are_ignored(path):
    path.write_text(json.dumps({**json.loads(path.read_text()), "colour": "red"}))
    assert job_file.read(str(path)).scheduler == "local"


def test_a_write_that_fails_keeps_the_earlier_file(path, monkeypatch):
    def no_space(_):
        raise OSError(28, "No space left on device")

    record = job_file.read(str(path))
    record.name = "another"
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(tc.TorchcrewError, match=r"cannot write the job file .*: No space left"):
        job_file.write(str(path), record)
    assert (path.read_bytes(), os.listdir(path.parent)) == (VERSION_1.read_bytes(), ["job.json"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is damaged"),
        (VERSION_1.read_bytes()[:100], "is damaged"),
        (b"\x80\x04\x95\x05\x00\x00\x00\x00\x00\x00\x00}\x94.", "is damaged"),
        (b"[]", "is damaged"),
        (b'{"version": 1}', "is damaged.*missing required field"),
        (b'{"version": "1"}', "is damaged"),
        (VERSION_1.read_bytes().replace(b'"version": 1', b'"version": 0'), "is damaged"),
        (b'{"version": 2, "name": {}}', "has format 2, and this torchcrew reads up to 1; upgrade"),
    ],
    ids=["empty", "torn", "pickle", "list", "incomplete", "text", "zero", "newer"],
)
def test_a_bad_file_is_named_and_never_overwritten(path, content, message):
    path.write_bytes(content)
    for call in (lambda: tc.job_load(path), lambda: tc.serve([], state_path=path)):
        with pytest.raises(tc.TorchcrewError, match=f"{path} {message}"):
            call()
    assert (path.read_bytes(), os.listdir(path.parent)) == (content, ["job.json"])


def test_a_folder_or_a_path_that_cannot_be_written_is_named(path):
    with pytest.raises(tc.TorchcrewError, match=r"cannot read the job file .*: Is a directory"):
        tc.job_load(path.parent)
    with pytest.raises(tc.TorchcrewError, match=f"cannot write the job file {path}/job.json"):
        tc.serve([], state_path=path / "job.json")


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_another_users_file_is_refused(path):
    os.chown(path, 61000, 61000)
    with pytest.raises(tc.TorchcrewError, match="belongs to another user"):
        tc.job_load(path)


@pytest.mark.parametrize("command", ["run", "status", "logs", "stop"])
def test_without_a_file_each_command_says_how_to_get_one(work, command):
    assert work.run(command, status=2, env={"XDG_STATE_HOME": work.folder}).stderr == (
        f"torchcrew: there is no job file {work.folder}/.torchcrew/job.json; "
        "start one with torchcrew serve. A launch, or a job from torchcrew submit, has none: "
        "torchcrew runs lists those\n"
    )


def test_stopping_an_old_job_spares_the_file_of_its_successor(path):
    old = job_file.read(str(path))
    old.name, old.project, old.log = "older", None, ""
    job_file.remove(str(path), old)
    assert path.exists()


def test_git_is_told_to_ignore_our_folders_and_never_the_users(tmp_path):
    for name in (".torchcrew", "configs"):
        (tmp_path / name).mkdir()
    for name in (".torchcrew", "configs", "new"):
        job_file.make_ignored_folder(str(tmp_path / name))
    assert {each.parent.name for each in tmp_path.glob("*/.gitignore")} == {".torchcrew", "new"}
