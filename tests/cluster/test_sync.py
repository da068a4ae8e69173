"""A served job copies the project to the hosts that do not share its folder."""

import os
import shutil

import pytest

from tests.cluster.hosts import HOSTS

TRAIN = """
import os, pathlib, lib.model
files = sorted(str(path) for path in pathlib.Path().rglob("*.*") if path.suffix != ".pyc")
print(os.uname().nodename, lib.model.VALUE, *files)
"""


@pytest.fixture
def project(login, cluster):
    """A repository that only the login host has."""
    login.folder, login.cwd = cluster.scratch("login") / "project", cluster.scratch_path / "project"
    login.write("train.py", TRAIN)
    login.write("lib/model.py", "VALUE = 1")
    login.write("old.txt", "")
    login.write("data/big.bin", "ignored")
    login.write(".gitignore", "data/\n")
    login.execute(["git", "init", "--quiet"])
    yield login
    for host in HOSTS:
        for path in cluster.scratch(host).iterdir():
            shutil.rmtree(path)


def run(project, *words):
    return sorted(project.run("run", *words).stdout.splitlines())


def on_both(text):
    return [f"node1 {text}", f"node2 {text}"]


def sync(project):
    return int(project.python("import torchcrew as tc; print(tc.job_load().sync())").stdout)


@pytest.mark.parametrize(
    "options",
    [
        ["--scheduler=slurm", "--nnodes=2"],
        ["--scheduler=pbs", "--nnodes=2"],
        ["--hosts=node1,node2", "-o", "sync_dir={scratch}"],
    ],
    ids=["slurm", "pbs", "ssh"],
)
def test_each_run_has_the_code_as_it_is_now(project, cluster, options):
    neighbour = cluster.scratch("node2") / "other/old.txt"
    neighbour.parent.mkdir()
    neighbour.touch()
    options = [word.format(scratch=cluster.scratch_path) for word in options]
    project.run("serve", *options, "--no-fork", "train.py")
    assert run(project) == on_both("1 .gitignore lib/model.py old.txt train.py")

    project.write("lib/model.py", "VALUE = 2")
    project.write("new file.txt", "")
    (project.folder / "old.txt").unlink()
    assert run(project) == on_both("2 .gitignore lib/model.py new file.txt train.py")

    project.write("save.sh", "#!/bin/sh\necho weights > result.pt").chmod(0o755)
    run(project, "./save.sh")
    project.run("stop")
    project.assert_nothing_is_left()
    left = {path.name for path in cluster.scratch("node2").rglob("*") if path.is_file()}
    assert left == {"result.pt", "old.txt"} and neighbour.exists()


def test_only_changes_are_sent_and_only_under_the_cap(project, cluster):
    words = ["--scheduler=slurm", "--nnodes=2", "-o", "sync_limit_mb=10", "--no-fork", "train.py"]
    project.run("serve", *words)
    assert (sync(project), sync(project)) == (5, 1)  # Each call writes its own driver.py anew.

    table = os.urandom(5 << 20)
    (project.folder / "old.txt").unlink()
    (project.folder / "old.txt").mkdir()
    (project.folder / "old.txt/table").write_bytes(table)
    assert (sync(project), sync(project)) == (2, 1)
    [copy] = cluster.scratch("node2").glob("torchcrew-*/old.txt/table")
    assert copy.read_bytes() == table

    (project.folder / "weights.pt").write_bytes(table)
    text = project.run("run", status=2).stderr
    assert "over the limit of 10 MB" in text and "weights.pt (5.2 MB)" in text


def test_a_host_that_shares_the_folder_uses_it(project, cluster):
    options = ["--hosts=login,node2", "-o", f"sync_dir={cluster.scratch_path}"]
    project.run("serve", *options, "sh", "-c", 'echo "$RANK $PWD"')
    here, there = run(project)
    assert here == f"0 {project.cwd}" and there.startswith(f"1 {cluster.scratch_path}/torchcrew-")


def test_a_place_for_the_copy_that_does_not_exist_is_named(project):
    options = ["--hosts=node1,node2", "-o", "sync_dir=/no/such/place"]
    text = project.run("serve", *options, "train.py", status=None).stderr
    assert "on node1, node2: cannot make a folder for the code in /no/such/place" in text
    project.assert_nothing_is_left()


def test_a_file_whose_name_cannot_be_sent_is_named(project):
    project.write("caf\udce9.txt", "")
    served = project.run("serve", "--hosts=node1,node2", "--no-fork", "train.py")
    assert "caf\\udce9.txt is not sent to the hosts" in served.stderr + project.run("run").stderr
