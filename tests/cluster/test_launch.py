"""torchcrew launch finds the hosts of the job around it, or takes those that it is given."""

import os
import shutil
import sys

import pytest

from tests.cluster.login import PROBE, SLEEPER, facts, hosts_of

AWKWARD = ["a b", "it's", '"$HOME"', ":", "-mca", "--n", "two\nlines!", "back\\slash", "", "é"]
VALUE = "it's a, b\n$x `y` é"
BOTH = ["node1", "node2"]
UNEVEN = ["node1", "node1", "node2"]


def pbs_site(login, starter):
    """The environment of a PBS site on which `starter` is the best there is."""
    if starter in ("pals", "hydra"):
        programs = login.folder / "programs"
        programs.mkdir()
        target = login.pbs.mpiexec if starter == "pals" else shutil.which("mpiexec.mpich")
        login.write("programs/mpiexec", f'#!/bin/sh\nexec {target} "$@"\n').chmod(0o755)
    elif starter == "ssh":
        login.write("programs/mpiexec", "#!/bin/sh\necho some other program\n").chmod(0o755)
    if starter not in ("pals", "pbs_tmrsh"):
        (login.pbs.home / "bin/pbs_tmrsh").unlink()
    return {"PATH": f"{login.folder}/programs:{login.pbs.env['PATH']}"}


def assert_carried(login, output, hosts):
    assert hosts_of(output) == hosts, output
    for fact in facts(output):
        env = fact["env"]
        assert (fact["argv"], fact["cwd"], env["MINE"]) == (AWKWARD, str(login.cwd), VALUE)
        assert (fact["python"], fact["cpus"]) == (sys.executable, len(os.sched_getaffinity(0)))
        assert int(env["LOCAL_WORLD_SIZE"]) == hosts.count(fact["host"])
        assert (env["WORLD_SIZE"], env["MASTER_ADDR"]) == (str(len(hosts)), "10.77.0.11")
        assert env["GLOO_SOCKET_IFNAME"] == "eth0"
        assert env.get("SLURMD_NODENAME", fact["host"]) == fact["host"]
        assert not {"TORCHCREW_JOIN_TOKEN", "PMI_RANK", "OMPI_COMM_WORLD_SIZE"} & env.keys()
        assert "PRIVATE KEY" not in str(env)
    login.assert_nothing_is_left()
    assert not login.socket_folders()


def test_an_sbatch_script_needs_no_flags(login):
    status, log = login.sbatch("-N2 -n3", "launch", *PROBE, *AWKWARD, env={"MINE": VALUE})
    assert status == 0, log
    assert_carried(login, log, UNEVEN)


def test_a_salloc_shell_needs_no_flags_and_each_host_keeps_its_own_gpus(login):
    salloc = ["salloc", "-Q", "-N2", "--gpus=4"]
    env = {"MINE": VALUE, "CUDA_VISIBLE_DEVICES": "7"}
    output = login.run("launch", *PROBE, *AWKWARD, inside=salloc, env=env).stdout
    assert_carried(login, output, BOTH)
    assert [fact["env"]["CUDA_VISIBLE_DEVICES"] for fact in facts(output)] == ["0,1,2", "0"]


@pytest.mark.parametrize(
    ("starter", "shown"),
    [
        ("pals", "--cpu-bind none"),
        ("openmpi", "--bind-to none"),
        ("hydra", " -bind-to none"),
        ("pbs_tmrsh", "pbs_tmrsh node2"),
        ("ssh", "ssh -T"),
    ],
)
def test_a_pbs_job_needs_no_flags(login, starter, shown):
    env = {**pbs_site(login, starter), "MINE": VALUE}
    select = "1:ncpus=8:mpiprocs=2+1:ncpus=8"
    assert shown in login.qsub(select, "launch", "--dry-run", "probe.py", env=env)[1]
    status, log = login.qsub(select, "launch", *PROBE, *AWKWARD, env=env)
    assert status == 0, log
    assert_carried(login, log, UNEVEN)
    assert "8" not in [fact["env"]["OMP_NUM_THREADS"] for fact in facts(log)]


@pytest.mark.parametrize(
    ("host", "options", "mpiexec"),
    [
        ("login", ["--hosts", "node1:2,node2"], None),
        ("node1", ["--hosts", "node1:2,node2"], None),
        ("node2", ["--hostfile", "hosts"], None),
        ("login", ["--hostfile", "hosts", "--starter", "mpiexec"], None),
        ("login", ["--hosts", "node[1-2]", "-n", 3, "--starter", "mpiexec"], "mpiexec.mpich"),
    ],
)
def test_named_hosts(login, host, options, mpiexec):
    messy = "\ufeff# ours\r\n\r\nNODE1\t# first\r\n\tnode2 slots=1\r\nnode1\r\n"
    (login.folder / "hosts").write_bytes(messy.encode())
    # The user's own way in, which says nothing about the way between the hosts.
    env = {
        "MINE": VALUE,
        "TORCHCREW_MPIEXEC": mpiexec,
        "SSH_CONNECTION": "192.0.2.1 5 192.0.2.2 22",
    }
    done = login.run("launch", *options, *PROBE, *AWKWARD, host=host, env=env)
    assert_carried(login, done.stdout, UNEVEN)
    assert not done.stderr


def test_a_plain_script_reduces_across_unequal_hosts_in_their_order(login):
    done = login.run("launch", "--hosts", "node2,node1:2", "all_reduce.py")
    assert done.stdout == "3 ranks on node2 node1 node1\n"


def test_a_host_whose_own_name_means_loopback_is_still_reached(login):
    rename = ["unshare", "--uts", "sh", "-c", 'hostname localhost; exec "$@"', "-"]
    words = ["launch", "--hosts", "localhost,node2", "all_reduce.py"]
    assert login.run(*words, inside=rename, host="node1").stdout == "2 ranks on localhost node2\n"


@pytest.mark.parametrize(
    ("inside", "options", "hosts"),
    [
        ("salloc -Q -N2", ["--nnodes", 1, "-n", 2], ["node1", "node1"]),
        ("salloc -Q -N2", ["--nproc-per-node", 2, "--iface", "eth0"], sorted(BOTH * 2)),
        ("salloc -Q -N2", ["--starter", "mpiexec"], BOTH),
        ("salloc -Q -N2 srun -N1 -n1 -wnode2", [], BOTH),
    ],
)
def test_part_of_an_allocation_and_other_ways_into_it(login, inside, options, hosts):
    assert hosts_of(login.run("launch", *options, *PROBE, inside=inside.split()).stdout) == hosts


def test_a_second_network_can_be_chosen(login, cluster):
    for host, number in (("node1", 1), ("node2", 2)):
        cluster.run(f"ip address add 10.78.0.{number}/24 dev eth0 label eth0:fast", host)
    try:
        for option in ("--iface=eth0:fast", "--master-addr=10.78.0.1"):
            found = facts(login.run("launch", "--hosts=node1,node2", option, *PROBE).stdout)
            chosen = [(f["env"]["MASTER_ADDR"], f["env"]["GLOO_SOCKET_IFNAME"]) for f in found]
            assert chosen == [("10.78.0.1", "eth0:fast")] * 2
        done = login.run("launch", "--hosts=node1,node2", option, "all_reduce.py")
        assert done.stdout == "2 ranks on node1 node2\n"
    finally:
        for host in BOTH:
            cluster.run("ip address flush dev eth0 label eth0:fast", host)


def test_rank_zero_reads_standard_input_from_another_host(login):
    script = 'echo "$RANK read [$(cat)]"'
    done = login.run("launch", "--hosts", "node1,node2", "sh", "-c", script, input="words")
    assert sorted(done.stdout.splitlines()) == ["0 read [words]", "1 read []"]


def test_two_launches_share_the_hosts_and_show_no_key(login):
    salloc = ["salloc", "-Q", "-N2"]
    launches = [login.start("launch", *SLEEPER, inside=salloc) for _ in range(2)]
    for launch in launches:
        launch.expect("up on", 2)
    assert not [each for each in login.processes() if "PRIVATE KEY" in " ".join(each.cmdline())]


def test_a_dry_run_shows_the_plan_and_starts_nothing(login):
    words = ["launch", "--dry-run", "sh", "-c", "touch ran"]
    plan = login.run(*words, inside=["salloc", "-Q", "-N2", "-n3"]).stdout
    assert "hosts:  node1:2, node2:1\n" in plan and "agents: srun --ntasks=2 " in plan
    plan = login.run("launch", "--direct", *words[1:], inside=["salloc", "-Q", "-N2", "-n3"]).stdout
    assert plan.startswith("srun --ntasks=3 ")
    assert not (login.folder / "ran").exists()


def test_direct_under_slurm_has_a_task_for_each_rank(login):
    status, log = login.sbatch("-N2 -n3", "launch", "--direct", "all_reduce.py")
    assert (status, log) == (0, "3 ranks on node1 node1 node2\n")


@pytest.mark.parametrize("starter", ["pals", "openmpi", "hydra"])
def test_direct_under_pbs_sets_torchruns_variables(login, starter):
    env = {**pbs_site(login, starter), "MINE": VALUE}
    # mpiexec mixes long lines from different tasks.
    probe = ["sh", "-c", 'exec "$@" > "facts.$RANK"', "-", *PROBE, *AWKWARD]
    status, log = login.qsub("1:mpiprocs=2+1", "launch", "--direct", *probe, env=env)
    assert status == 0, log
    found = facts("".join(path.read_text() for path in login.folder.glob("facts.*")))
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "MASTER_ADDR", "GLOO_SOCKET_IFNAME")
    assert [" ".join([each["host"], *map(each["env"].get, names)]) for each in found] == [
        "node1 0 0 0 3 node1 eth0",
        "node1 1 1 0 3 node1 eth0",
        "node2 2 0 1 3 node1 eth0",
    ]
    assert all((each["argv"], each["env"]["MINE"]) == (AWKWARD, VALUE) for each in found)


def test_direct_on_named_hosts_uses_mpiexec_and_returns_a_failure(login):
    words = ["--direct", "--hosts", "node1,node2", "sh", "-c", "[ $RANK = 1 ] && exit 3; sleep 600"]
    login.run("launch", *words, status=3)
    login.assert_nothing_is_left()


def test_one_launch_on_each_host_can_be_handed_to_torchrun(login):
    torchrun = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400", "--rdzv-id=1"]
    done = login.run(
        "launch", "--torchrun", *torchrun, "all_reduce.py", "--n", inside=["srun", "-N2"]
    )
    assert done.stdout == "2 ranks on node1 node2\n"
    assert done.stderr.count("so torchrun runs this launch") == 2
