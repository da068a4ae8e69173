"""A job served from the login host: every way to start it, to reach it and to end it."""

import json
import signal

import pytest

from tests.cluster.login import PROBE, SLEEPER, facts, hosts_of
from tests.support.commands import wait_for

SCHEDULERS = {
    "slurm": ["--scheduler=slurm", "--nnodes=2", "-o", "partition=gpu", "-o", "time=10"],
    "pbs": ["--scheduler=pbs", "--nnodes=2", "-o", "queue=workq", "-o", "time=10"],
    "ssh": ["--hosts=node1,node2"],
}
EACH = pytest.mark.parametrize("scheduler", SCHEDULERS)
NO_SSH = {"TORCHCREW_SSH": "ssh -oPubkeyAuthentication=no"}

APP = """
import json, sys
from types import SimpleNamespace as Spec
import torchcrew as tc

args = ["--nnodes=2", "--nproc-per-node=2", "--rdzv-endpoint=$MASTER_ADDR:$MASTER_PORT"]
role = Spec(
    name="trainer",
    entrypoint="torchrun",
    args=[*args, "--rdzv-backend=c10d", "--no-python", *PROBE, "${app_id}", "${replica_id}"],
    env={"FROM_APP": "${replica_id}"},
    num_replicas=2,
    resource=Spec(cpu=4, gpu=2, memMB=3000),
)
job = tc.serve(Spec(name="app", roles=[role]), scheduler=SCHEDULER, scheduler_cfg=CFG)
print(job.status().job_id)
"""
PAUSED = """
import os
secret = f"kept on {os.uname().nodename}"
print("rank", os.environ["RANK"], "is up")
if os.environ["RANK"] == "1":
    breakpoint()
"""


def record(login):
    return json.loads(login.read(".torchcrew/job.json"))


@EACH
def test_a_served_job_runs_again_and_again_and_is_released(login, scheduler):
    setup = ["--setup", "export LOADED=yes", "--setup", "export PATH=/opt/site/bin:$PATH"]
    ready = login.run("serve", *SCHEDULERS[scheduler], *setup, "all_reduce.py").stderr
    assert "is ready on node1, node2" in ready
    templates = login.named("torchcrew-tmpl", "node2")
    assert login.run("run").stdout == "2 ranks on node1 node2\n"
    assert login.run("run", "-n", 3).stdout == "3 ranks on node1 node1 node2\n"
    assert login.run("logs").stdout == "3 ranks on node1 node1 node2\n"
    assert templates and login.named("torchcrew-tmpl", "node2") == templates

    for fact in facts(login.run("run", *PROBE, env={"MINE": "new"}).stdout):
        assert (fact["env"]["LOADED"], fact["env"]["MINE"]) == ("yes", "new")
        assert fact["env"]["PATH"].startswith("/opt/site/bin:")
        assert fact["cwd"] == str(login.cwd)
    assert "more than the 2 host(s)" in login.run("run", "--nnodes=3", status=2).stderr

    code = """
        import os, torchcrew as tc
        def where():
            return os.uname().nodename
        if __name__ == "__main__":
            job = tc.job_load()
            result = job.run_spmd(["all_reduce.py"])
            print(result.hosts, tc.parallelize(job=job, all_results=True)(where)())
    """
    assert login.python(code).stdout.endswith("('node1', 'node2') ['node1', 'node2']\n")

    login.run("stop")
    login.assert_nothing_is_left()
    assert not login.socket_folders()
    assert not list(login.folder.glob(".torchcrew/[!.]*"))


@pytest.mark.parametrize(
    ("scheduler", "cfg", "query", "expected"),
    [
        (
            "slurm",
            {"partition": "gpu", "time": "00:07:00", "account": "mine"},
            "squeue -h -o '%P %l %a %D %C %m %b' -j",
            ["gpu 7:00 mine 2 8 3000M gres", "gpu:2"],
        ),
        (
            "pbs",
            {"queue": "workq", "time": "00:07:00", "filesystems": "home"},
            "qstat -f -w",
            ["select = 2:ncpus=4:ngpus=2:mem=3000mb", "walltime = 00:07:00", "filesystems = home"],
        ),
        ("ssh", {"hosts": ["node1", "node2"]}, "echo", []),
    ],
)
def test_a_torchx_app_sets_the_resources_and_the_command(login, scheduler, cfg, query, expected):
    names = f"PROBE, SCHEDULER, CFG = {PROBE}, {scheduler!r}, {cfg}"
    job_id = login.python(names + APP).stdout.strip()
    shown = login.execute(["sh", "-c", f"{query} {job_id}"]).stdout
    assert all(text in shown for text in expected), shown
    output = login.python("import torchcrew as tc; tc.job_load().run_spmd()").stdout
    assert hosts_of(output) == ["node1", "node1", "node2", "node2"]
    for fact in facts(output):
        replica = {"node1": "0", "node2": "1"}[fact["host"]]
        assert (fact["env"]["FROM_APP"], fact["argv"]) == (
            replica,
            [record(login)["name"], replica],
        )
        assert scheduler != "slurm" or fact["env"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    login.python("import torchcrew as tc; tc.job_load().stop()")
    login.assert_nothing_is_left()


@pytest.fixture
def firewall(cluster):
    """The login host can no longer dial the ports on which a batch job's hub listens."""
    rule = "ipproto tcp dport 20000-28999 prohibit"
    assert cluster.run(f"ip rule add {rule}").returncode == 0
    yield
    cluster.run(f"ip rule del {rule}")


@pytest.mark.parametrize(
    ("scheduler", "route"), [("slurm", "tls"), ("slurm", "srun"), ("pbs", "ssh")]
)
def test_the_login_host_looks_into_a_run_by_any_route(login, request, scheduler, route):
    if route != "tls":
        request.getfixturevalue("firewall")
    env = NO_SSH if route == "srun" else {}
    login.write("paused.py", PAUSED)
    login.run("serve", *SCHEDULERS[scheduler], "--no-fork", "paused.py", env=env)
    assert record(login)["route"] == route
    run = login.start("run", env=env)
    run.expect("To attach, run: torchcrew debug")
    assert json.loads(login.run("status", "--json", env=env).stdout)["paused"] == [1]
    assert 'File "paused.py", line' in login.run("stacks", env=env).stdout
    ranks = json.loads(login.run("top", "--json", env=env).stdout)["ranks"]
    assert [each["host"] for each in ranks] == ["node1", "node2"] and ranks[1]["memory"] > 1e6
    assert "rank 1 is up" in login.run("logs", env=env).stdout
    assert "'kept on node2'" in login.run("debug", input="attach 1\np secret\nc\n", env=env).stdout
    assert run.wait() == 0
    login.run("stop", env=env)
    login.assert_nothing_is_left()


def test_a_job_served_by_ssh_is_used_from_another_host(login):
    login.run("serve", "--hosts=node1", *PROBE)
    assert hosts_of(login.run("run", host="node2").stdout) == ["node1"]
    login.run("stop", host="node2")
    login.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("scheduler", "option", "reason"),
    [
        ("slurm", "begin=now+1hour", "PENDING (BeginTime)"),
        ("pbs", "queue=full", "QUEUED (Not Running: Insufficient amount of resource"),
    ],
)
@pytest.mark.parametrize("ending", ["ctrl-c", "stop"])
def test_the_wait_in_the_queue_shows_why_and_can_be_ended(login, scheduler, option, reason, ending):
    serving = login.start("serve", f"--scheduler={scheduler}", "-o", option, "probe.py")
    serving.expect(reason)
    assert f"queued: {reason}" in login.run("status").stdout
    assert "is queued" in login.run("run", status=1).stderr
    if ending == "stop":
        login.run("stop")
    else:
        serving.process.send_signal(signal.SIGINT)
    assert serving.wait() == (1 if ending == "stop" else 130), serving.err
    login.assert_nothing_is_left()
    assert not list(login.folder.glob(".torchcrew/[!.]*"))


def test_a_job_whose_creator_left_during_the_wait_is_still_usable(login):
    serving = login.start("serve", "--scheduler=slurm", "-o", "hold", *PROBE)
    serving.expect("PENDING (JobHeldUser)")
    serving.process.kill()
    login.execute(["scontrol", "release", record(login)["job_id"]])
    wait_for(lambda: "ready" in login.run("status").stdout, "the job to start")
    assert hosts_of(login.run("run").stdout) == ["node1"]
    login.run("stop")
    login.assert_nothing_is_left()


@EACH
def test_an_idle_job_releases_its_hosts(login, scheduler):
    login.run("serve", *SCHEDULERS[scheduler], "--idle-timeout=1", *PROBE)
    login.assert_nothing_is_left()
    assert "has ended because it was idle for 1 s" in login.run("run", status=1).stderr


@EACH
def test_a_setup_line_that_fails_is_quoted(login, scheduler):
    words = [*SCHEDULERS[scheduler], "--setup", "module load nonesuch", *PROBE]
    text = login.run("serve", *words, status=1).stderr
    assert "this setup line failed with status 127: module load nonesuch" in text
    login.assert_nothing_is_left()


def test_a_run_ends_with_its_client_and_the_job_stays(login):
    login.run("serve", *SCHEDULERS["slurm"], *SLEEPER)
    for number in (signal.SIGINT, signal.SIGKILL):
        run = login.start("run")
        run.expect("up on", 2)
        run.process.send_signal(number)
        wait_for(lambda: "ready" in login.run("status").stdout, "the run to end")
        assert not login.named("sleep", "node2")


def test_a_job_served_from_inside_another_takes_none_of_its_settings(login):
    inside = ["salloc", "-Q", "-N1", "-wnode2", "--cpus-per-task=3", "--mem=7G", "srun", "-c3"]
    env = {"SLURM_CPU_BIND": "quiet,mask_cpu:0x1"}
    login.run("serve", *SCHEDULERS["slurm"], *PROBE, inside=inside, env=env)
    found = facts(login.run("run", inside=inside, env=env).stdout)
    assert [fact["env"]["SLURMD_NODENAME"] for fact in found] == ["node1", "node2"]
    for env in (fact["env"] for fact in found):
        assert (env["SLURM_JOB_ID"], env["SLURM_CPUS_ON_NODE"]) == (record(login)["job_id"], "1")
        assert "mask_cpu" not in env.get("SLURM_CPU_BIND", "")


@pytest.mark.parametrize(("scheduler", "shown"), [("slurm", "--nodes=2"), ("pbs", "select=2")])
def test_a_dry_run_shows_the_request_without_secrets(login, scheduler, shown):
    words = ["serve", "--dry-run", *SCHEDULERS[scheduler], "probe.py"]
    text = login.run(*words, env={"MY_TOKEN": "s3cret"}).stdout
    assert shown in text and "s3cret" not in text
    login.assert_nothing_is_left(0)
