"""ssh, Slurm, PBS and MPI as sites and users set them up."""

import sys

import pytest

from tests.cluster.login import PROBE, SLEEPER, facts, hosts_of
from tests.support.commands import Workplace

BOTH = ["node1", "node2"]


def with_ssh_config(login, text):
    login.write("ssh_config", f"{text}\nHost *\nInclude /etc/ssh/ssh_config\n")
    return {"TORCHCREW_SSH": f"ssh -F {login.folder}/ssh_config"}


@pytest.mark.long
def test_a_remote_command_in_the_users_configuration_is_no_obstacle(login):
    env = with_ssh_config(login, "RemoteCommand tmux attach\nRequestTTY force")
    assert hosts_of(login.run("launch", "--hosts=node1,node2", *PROBE, env=env).stdout) == BOTH


@pytest.mark.parametrize(
    ("host", "config"),
    [
        ("login", "Host node*\nProxyCommand ssh -W 127.0.0.1:22 %h"),
        pytest.param(
            "node1", "Host node2\nProxyCommand ssh -W 127.0.0.1:22 %h", marks=pytest.mark.long
        ),
        ("node1", "Host node2\nProxyJump login"),
    ],
    ids=["tunnels", "a tunnel from the first host", "a jump host"],
)
def test_ranks_get_a_real_address_of_the_first_host(login, host, config):
    env = with_ssh_config(login, config)
    found = facts(login.run("launch", "--hosts=node1,node2", *PROBE, host=host, env=env).stdout)
    chosen = [(fact["env"]["MASTER_ADDR"], fact["env"]["GLOO_SOCKET_IFNAME"]) for fact in found]
    assert chosen == [("10.77.0.11", "eth0")] * 2


def test_logins_that_a_busy_jump_host_drops_are_tried_again(login):
    def background(script):
        return Workplace.start(login, program=login.on("login", ["bash", "-c", script]))

    login.execute(["sh", "-c", "sed '/MaxStartups/s/100/2/' /etc/ssh/sshd_config >sshd_config"])
    jump = background("exec /usr/sbin/sshd -De -p2222 -f $PWD/sshd_config -oPidFile=none 2>&1")
    jump.expect("listening")
    port = "/dev/tcp/127.0.0.1/2222"
    others = background(f"exec 3<{port} 4<{port}; head -1 <&4; exec sleep 600")
    others.expect("SSH-")
    env = with_ssh_config(login, "Host node*\nProxyJump localhost:2222")
    launch = login.start("launch", "--hosts=node1,node2", *PROBE, env=env)
    jump.expect("past MaxStartups")
    others.process.kill()
    assert (launch.wait(), hosts_of(launch.out)) == (0, BOTH), launch.err


@pytest.mark.parametrize("name", ["intel", "openmpi5"])
@pytest.mark.parametrize(
    "direct", [[], pytest.param(["--direct"], marks=pytest.mark.long)], ids=["agents", "direct"]
)
def test_other_mpis_put_each_rank_on_its_host(login, cluster, name, direct):
    show = ["sh", "-c", "echo $RANK $(uname -n)"]
    words = ["launch", *direct, "--starter=mpiexec", "--hosts=node2,node1:2", *show]
    done = login.run(*words, env={"TORCHCREW_MPIEXEC": cluster.mpiexec(name)})
    assert sorted(done.stdout.splitlines()) == ["0 node2", "1 node1", "2 node1"]


@pytest.mark.each_slurm
def test_srun_with_the_plugin_for_cray_systems_is_srun(login):
    if (
        "cray_shasta"
        not in (listed := login.execute(["srun", "--mpi=list"])).stdout + listed.stderr
    ):
        pytest.skip("this build of Slurm has no cray_shasta plugin")
    code = (
        "import os; from torchcrew.cluster.launchers import detect; me = detect(os.environ); "
        "print(me.launcher.name, me.rank, me.world_size, 'PALS_RANKID' in os.environ)"
    )
    done = login.execute(["srun", "--mpi=cray_shasta", "-N2", sys.executable, "-c", code])
    assert sorted(done.stdout.splitlines()) == ["srun 0 2 True", "srun 1 2 True"], done.stderr


@pytest.mark.long
def test_a_job_with_a_temporary_folder_of_its_own_is_reached_from_its_host(login):
    setup = f"export TORCHCREW_RUNTIME_DIR={login.sockets}/private"
    words = ["serve", "--scheduler=slurm", "-o", "nodelist=node1", "--setup", setup, "--no-fork"]
    login.run(*words, *SLEEPER, host="node1")
    assert "ready" in login.run("status", host="node1").stdout
    login.run("stop", host="node1")


def test_a_sites_own_chunk_resource_is_refused_with_the_way_to_give_it(login):
    words = ["submit", "--scheduler=pbs", "--wait", "-o", "gpu_model=a100", "true"]
    assert "as in -o select=" in login.run(*words, status=1).stderr
    assert not list(login.folder.glob(".*.status"))
