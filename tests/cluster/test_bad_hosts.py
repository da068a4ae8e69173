"""A launch that cannot start says so at once, and names the host or quotes the scheduler."""

import shutil
import signal

import pytest

from tests.cluster.login import PROBE, hosts_of

BY_SSH = ["--hosts", "node1,node2"]
BY_MPI = [*BY_SSH, "--starter", "mpiexec"]
WAYS = {
    "ssh": ([], BY_SSH, None),
    "srun": (["salloc", "-Q", "-N2"], [], None),
    "openmpi": ([], BY_MPI, None),
    "hydra": ([], BY_MPI, "mpiexec.mpich"),
}
QUICK = 45  # Well under the time for which a silent host is given the benefit of the doubt.


def refusal(login, way, env=None, status=1, hosts=None):
    inside, options, mpiexec = WAYS[way]
    options = [*options, "--hosts", hosts] if hosts else options
    env = {"TORCHCREW_MPIEXEC": mpiexec, **(env or {})}
    done = login.run(
        "launch", *options, *PROBE, inside=inside, env=env, status=status, timeout=QUICK
    )
    assert not done.stdout
    login.assert_nothing_is_left()
    return done.stderr


@pytest.fixture
def on_node2(cluster):
    """Has every Python on node2 run some code first. Returns the environment for that."""
    folder = cluster.scratch("node2") / "site"

    def install(code):
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(code)
        return {"PYTHONPATH": cluster.scratch_path / "site"}

    yield install
    shutil.rmtree(folder)


WITHOUT_TORCHCREW = """
import sys
class Missing:
    def find_spec(self, name, *_):
        if name == "torchcrew":
            raise ModuleNotFoundError("No module named 'torchcrew'")
sys.meta_path.insert(0, Missing())
"""


@pytest.mark.parametrize("way", WAYS)
def test_a_host_without_torchcrew(login, on_node2, way):
    text = refusal(login, way, on_node2(WITHOUT_TORCHCREW))
    assert "cannot start on node2:" in text and "Install torchcrew there" in text


def test_a_host_without_torchcrew_under_pbs_tmrsh(login, on_node2):
    words = ["launch", "--starter", "pbs_tmrsh", *PROBE]
    status, log = login.qsub("2", *words, env=on_node2(WITHOUT_TORCHCREW), timeout=QUICK)
    assert status == 1 and "cannot start on node2:" in log and "the job's own output" in log


@pytest.mark.parametrize("way", ["ssh", "srun"])
def test_a_host_with_another_version(login, on_node2, way):
    env = on_node2("import torchcrew; torchcrew.__version__ = '0.0.7'")
    assert "node2 has torchcrew 0.0.7" in refusal(login, way, env)


def test_a_host_with_another_protocol(login, on_node2):
    env = on_node2("import torchcrew.protocol.frames as frames; frames.PROTOCOL = 99")
    for way in ("ssh", "srun"):
        text = refusal(login, way, env)
        assert "node2" in text and "install the same version" in text


def test_a_host_that_does_not_answer(login, cluster):
    cluster.cut("node2")
    text = refusal(login, "ssh")
    assert "cannot start on node2:" in text and "connect to host node2" in text


@pytest.mark.parametrize("way", ["ssh", "openmpi", "hydra"])
def test_a_name_that_is_no_host(login, way):
    text = refusal(login, way, hosts="node1,node7")
    assert "cannot start on node7:" in text and "Check the host's name" in text


def test_a_host_that_would_ask_for_a_password(login):
    text = refusal(login, "ssh", {"TORCHCREW_SSH": "ssh -oPubkeyAuthentication=no"})
    assert "Permission denied" in text and "without a password prompt" in text


def test_a_login_script_that_talks_does_no_harm(login):
    login.write("ssh", '#!/bin/sh\necho "Welcome!"\nexec ssh "$@"\n').chmod(0o755)
    done = login.run("launch", *BY_SSH, *PROBE, env={"TORCHCREW_SSH": login.folder / "ssh"})
    assert hosts_of(done.stdout) == ["node1", "node2"]


@pytest.mark.parametrize("way", ["ssh", "srun"])
def test_a_folder_that_the_hosts_lack(login, cluster, way):
    login.cwd = cluster.scratch_path / f"only-{way}"
    for host in ("login", "node1"):
        shutil.copytree(login.folder, cluster.scratch(host) / login.cwd.name, dirs_exist_ok=True)
    text = refusal(login, way, status=2)
    assert f"on node2: the working directory {login.cwd} does not exist" in text


@pytest.mark.parametrize(
    ("inside", "options", "env", "message"),
    [
        ("salloc -Q -N2", ["--nnodes=3"], {}, "more than the 2 host(s) of this job (node1, node2)"),
        ("srun -N2 -n4", [], {}, "has started several copies of this launch"),
        ("", ["--hostfile=hosts"], {}, 'hosts, line 2: "node2 slots=two"'),
        ("", ["--hosts=node1:1,node2:1", "-n3"], {}, "-n 3 is more than the 2 slots"),
        ("", [*BY_SSH, "--iface=ib0"], {}, "on node1, node2: --iface ib0"),
        (
            "",
            BY_SSH,
            {"GLOO_SOCKET_IFNAME": "^lo"},
            'on node1, node2: GLOO_SOCKET_IFNAME="^lo" is not an interface here. '
            "Gloo takes exact names",
        ),
        ("", [*BY_SSH, "--master-port=22"], {}, "on node1: cannot listen on port 22"),
    ],
)
def test_requests_that_cannot_be_met(login, inside, options, env, message):
    login.write("hosts", "node1\nnode2 slots=two\n")
    done = login.run("launch", *options, *PROBE, inside=inside.split(), env=env, status=2)
    assert message in done.stderr


@pytest.mark.parametrize("command", ["submit", "serve"])
@pytest.mark.parametrize(
    ("options", "quotation"),
    [
        (["--scheduler=slurm", "-o", "partition=nonesuch"], "invalid partition"),
        (["--scheduler=slurm", "-o", "gpus-per-node=99"], "Requested node configuration"),
        (["--scheduler=pbs", "-o", "queue=nonesuch"], "qsub: Unknown queue"),
        (["--scheduler=pbs", "--nnodes=3"], "violates queue and/or server resource limits"),
    ],
)
def test_a_refused_job(login, command, options, quotation):
    assert quotation in login.run(command, *options, "probe.py", status=1, timeout=QUICK).stderr
    assert {path.name for path in login.folder.glob(".torchcrew/**/[!.]*")} <= {"submitted"}


def test_a_job_that_slurm_would_keep_in_the_queue_for_ever(login):
    words = ["--scheduler=slurm", "--nnodes=3", "probe.py"]
    assert "cannot start as it is" in login.run("serve", *words, status=1, timeout=QUICK).stderr
    login.assert_nothing_is_left()
    assert "at most 2 host(s), not 3" in login.run("submit", *words, status=1).stderr
    login.assert_nothing_is_left()


def test_a_host_that_says_nothing_is_named_while_it_is_awaited(login):
    login.write("ssh", '#!/bin/sh\ncase "$*" in *node2*) exec sleep 600;; esac\nexec ssh "$@"\n')
    launch = login.start("launch", *BY_SSH, *PROBE, env={"TORCHCREW_SSH": "sh ssh"})
    launch.expect("still waiting for node2 to start")
    launch.process.send_signal(signal.SIGINT)
    assert launch.wait() == 130
    login.assert_nothing_is_left()
