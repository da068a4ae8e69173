"""torchcrew doctor and torchcrew test on three real hosts."""

import textwrap

import pytest

from tests.checks.reports import Report
from tests.support.commands import TORCHCREW

IN_A_JOB = ["salloc", "--quiet", "-N2"]


def plant(folder, on, code):
    """The environment in which every Python on that host first runs `code`."""
    (folder / "site").mkdir()
    body = textwrap.indent(textwrap.dedent(code), "    ")
    source = f"import os, sys, time\nif os.uname().nodename == {on!r}:\n{body}"
    (folder / "site/sitecustomize.py").write_text(source)
    return {"PYTHONPATH": folder / "site"}


@pytest.mark.parametrize(
    ("before", "options", "scheduler"),
    [
        (IN_A_JOB, [], "of 2 hosts; hosts are reached by srun"),
        ([], ["--hosts", "node[1-2]"], "ssh"),
    ],
)
def test_healthy_hosts_pass(cluster, tmp_path, before, options, scheduler):
    report = Report(cluster.run([*before, *TORCHCREW, "doctor", "--json", *options], cwd=tmp_path))
    assert report.named("fail") == report.named("warn") == []
    assert [host["hostname"] for host in report["hosts"]] == ["node1", "node2"]
    report.expect("scheduler", "ok", scheduler)
    report.expect("interfaces", "ok", "(10.77.0.12)")
    report.expect("working-directory", "ok", "is shared")
    report.expect("all-reduce", "ok", "2 ranks on 2 hosts agree")
    assert not list(tmp_path.iterdir())


def test_a_pbs_job_is_examined_through_its_mpiexec(cluster, tmp_path):
    (tmp_path / "nodes").write_text("node1\nnode2\n")
    env = {"PBS_JOBID": "5.pbs", "PBS_NODEFILE": tmp_path / "nodes"}
    env["TORCHCREW_MPIEXEC"] = "mpiexec.mpich"
    report = Report(cluster.run([*TORCHCREW, "doctor", "--json"], "node1", env=env, cwd=tmp_path))
    report.expect("scheduler", "ok", "PBS job 5.pbs, of 2 hosts; hosts are reached by Hydra")
    report.expect("all-reduce", "ok", "2 hosts agree")


def test_a_private_folder_a_loopback_setting_and_one_broken_torch(cluster, tmp_path):
    for host in ("login", "node1"):
        (cluster.scratch(host) / "project").mkdir(exist_ok=True)
    env = plant(tmp_path, "node1", "sys.modules['torch'] = None")
    words = " ".join([*TORCHCREW, "doctor --json --hosts node1,node2,login"])
    command = f"cd {cluster.scratch_path}/project && GLOO_SOCKET_IFNAME=lo {words}"
    report = Report(cluster.run(command, env=env))
    report.expect("torch", "fail", "node1: torch cannot be imported", hosts=["node1"])
    report.expect("settings", "fail", "is loopback", "Unset it", ["node1", "node2", "login"])
    report.expect("working-directory", "fail", "does not exist", "serve", ["node2", "node1"])
    assert "node1: " in report.checks["working-directory"]["message"].splitlines()[1]
    assert report.named("fail") == ["torch", "settings", "working-directory"]


def test_a_silent_host_is_named_and_the_others_are_examined(cluster, tmp_path):
    cluster.cut("node2")
    words = [*TORCHCREW, "doctor", "--json", "--hosts", "login,node1,node2"]
    report = Report(cluster.run(words, cwd=tmp_path))
    report.expect("hosts", "fail", "cannot start on node2", "ssh reaches it", ["node2"])
    report.expect("all-reduce", "ok", "2 ranks on 2 hosts agree")


def test_training_in_a_job_points_to_the_host_that_computes_slowly(cluster, tmp_path):
    code = """
        def throttle():
            if "libtorch" in open("/proc/self/maps").read():
                __import__("torch").mm = lambda *_: time.sleep(0.1)

        os.register_at_fork(after_in_child=throttle)
    """
    words = [*IN_A_JOB, *TORCHCREW, "test", "--json", "--nproc-per-node", 2]
    report = Report(cluster.run(words, env=plant(tmp_path, "node2", code), cwd=tmp_path))
    assert report["passed"]
    report.expect("devices", "ok", "node1: ranks 0-1 on cpu\nnode2: ranks 2-3 on cpu")
    report.expect("slow-hosts", "warn", "times as slowly", "--exclude", ["node2"])


def test_training_points_to_the_host_with_a_slow_link(cluster, tmp_path):
    shape = "tc qdisc {} dev eth0 root tbf rate 100mbit burst 256kb latency 400ms"
    if cluster.run(shape.format("add"), "node1").returncode:
        pytest.skip("this kernel cannot limit a link's rate")
    try:
        words = [*TORCHCREW, "test", "--json", "--hosts", "login,node1,node2"]
        report = Report(cluster.run(words, cwd=tmp_path))
    finally:
        cluster.run(shape.format("del"), "node1")
    report.expect("slow-hosts", "warn", "node1: its network carries", "ethtool")
    assert report.checks["slow-hosts"]["message"].count("its network") == 1
