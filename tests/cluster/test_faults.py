"""What goes wrong on one host is named on another, and nothing is left on any."""

import json
import signal

import pytest

from tests.cluster.login import SLEEPER
from tests.faults import matrix
from tests.support.commands import TORCHCREW, wait_for

SALLOC = ["salloc", "-Q", "-N2"]
TRAINING = """
import itertools, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
for step in itertools.count():
    done = torch.tensor(float(os.path.exists("finish")))
    dist.all_reduce(done)
    if done:
        break
    if step == 0:
        print("training")
    time.sleep(0.05)
"""


@pytest.mark.timeout(400)
def test_the_fault_matrix_with_the_culprit_on_another_host(login, monkeypatch):
    login.run("serve", "--hosts=node1,node2,login", "--stall-after=0", "--stall-timeout=4")
    for name, value in login.environment().items():
        monkeypatch.setenv(name, value)
    count_survivors = matrix.kill_survivors

    def once_the_run_is_over(folder):
        wait_for(lambda: "ready" in login.run("status").stdout, "the job to be free")
        return count_survivors(folder)

    monkeypatch.setattr(matrix, "SURVIVOR_GRACE_S", 0)
    monkeypatch.setattr(matrix, "kill_survivors", once_the_run_is_over)
    problems = {}
    for case in matrix.CASES:
        result = matrix.run_case(case, login.on("login", [*TORCHCREW, "run"]))
        report = "\n".join(result.report)
        if result.problems or (case.cause and "Root cause: rank 1 on node2" not in report):
            problems[case.name] = (result.problems, report)
    assert not problems


def test_all_hosts_start_again_after_a_failure(login):
    script = 'echo "attempt $TORCHELASTIC_RESTART_COUNT"; touch $RANK.up; '
    script += "until [ -e 0.up ]; do sleep 0.1; done; [ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ]"
    done = login.run("launch", "--max-restarts=1", "sh", "-c", script, inside=SALLOC)
    assert sorted(done.stdout.splitlines()) == ["attempt 0"] * 2 + ["attempt 1"] * 2
    assert "Root cause: rank 1 on node2 exited with status 1" in done.stderr


@pytest.mark.parametrize("way", ["srun", "ssh"])
def test_a_host_that_is_cut_off_is_the_root_cause_and_ends_its_own_ranks(login, cluster, way):
    login.write("train.py", TRAINING)
    inside, options = (SALLOC, []) if way == "srun" else ([], ["--hosts=node1,node2"])
    launch = login.start("launch", *options, "--host-timeout=4", "train.py", inside=inside)
    launch.expect("training", 2)
    cluster.cut("node2")
    launch.expect("Root cause: rank 1 on node2 was lost", timeout=30)
    wait_for(lambda: not login.processes("node2"), "the cut host to end its processes", 15)
    cluster.mend("node2")
    assert launch.wait() == 1
    login.assert_nothing_is_left()


def test_when_the_hubs_own_host_is_cut_off_it_is_named(login, cluster):
    login.run("serve", "--scheduler=pbs", "--nnodes=2", "--starter=pbs_tmrsh", *SLEEPER)
    run = login.start("run", "--host-timeout=5")
    run.expect("up on", 2)
    cluster.cut("node1")
    run.expect("hub was lost on node1", timeout=30)
    assert run.wait() == 1
    login.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("way", "victim", "host"),
    [
        ("ssh", "ssh", "login"),
        ("ssh", "torchcrew-agent", "node2"),
        ("ssh", "torchcrew-hub", "login"),
        ("srun", "srun", "login"),
        ("srun", "torchcrew-agent", "node2"),
        ("srun", "torchcrew-hub", "login"),
        ("mpiexec", "torchcrew-agent", "node2"),
        ("mpiexec", "torchcrew-hub", "login"),
    ],
)
def test_killing_any_layer_leaves_nothing(login, way, victim, host):
    options = [] if way == "srun" else ["--hosts=node1,node2", f"--starter={way}"]
    launch = login.start("launch", *options, *SLEEPER, inside=SALLOC if way == "srun" else [])
    launch.expect("up on", 2)
    for process in login.named(victim, host):
        if victim != "ssh" or "node2" in process.cmdline():
            process.kill()
    if victim == "srun":  # Agents speak to the hub, not through srun, and so need not notice.
        launch.process.send_signal(signal.SIGHUP)
    if victim == "ssh":  # The hub opens another.
        wait_for(
            lambda: len(login.named("torchcrew-agent", "node2")) == 2, "a new way to the agent"
        )
        launch.process.send_signal(signal.SIGHUP)
    assert launch.wait() != 0
    if victim == "torchcrew-agent":
        assert "Root cause: rank 1 on node2 was lost" in launch.err
    login.assert_nothing_is_left()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_to_the_launch_ends_stubborn_ranks_over_ssh(login, number):
    script = "trap '' INT TERM HUP; setsid sleep 600 & echo up; wait"
    launch = login.start(
        "launch", "--hosts=node1,node2", "--shutdown-timeout=1", "sh", "-c", script
    )
    launch.expect("up\n", 2)
    launch.process.send_signal(number)
    assert launch.wait() in (128 + number, -number)
    login.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("scheduler", "ending"),
    [("slurm", "scancel"), ("slurm", "time"), ("pbs", "qdel"), ("pbs", "time")],
)
def test_a_served_job_that_the_scheduler_ends_leaves_nothing(login, scheduler, ending):
    login.run("serve", f"--scheduler={scheduler}", "--nnodes=2", *SLEEPER)
    run = login.start("run")
    run.expect("up on", 2)
    job = json.loads(login.run("status", "--json").stdout)["job_id"]
    if ending != "time":
        login.execute([ending, job])
    elif scheduler == "slurm":  # A minute is the shortest limit that it takes.
        login.execute(["scontrol", "update", f"job={job}", "EndTime=now+2"])
    else:
        login.pbs.use_up_walltime(job)
    assert run.wait(90) == 143, run.err
    assert "SIGTERM" in run.err and "Root cause" not in run.err
    login.assert_nothing_is_left()
    assert "has ended because it received SIGTERM" in login.run("run", status=1).stderr


WITHOUT_THE_CERTIFICATE = """
import json, socket, ssl
from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import Keys
from torchcrew.protocol.frames import MAGIC, encode
from torchcrew.protocol.keys import candidate_ports, make_keys, tls_context

job = json.load(open(".torchcrew/job.json"))
keys = Keys(**job["keys"])
address = job["host"], candidate_ports(keys)[0]

def answered(context, message):
    try:
        sock = socket.create_connection(address, 10)
        sock = context.wrap_socket(sock) if context else sock
        sock.sendall(encode(message))
        return sock.recv(2) == MAGIC
    except (ssl.SSLError, ConnectionResetError, BrokenPipeError):
        return False

none, another_jobs = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), tls_context(make_keys(), server=False)
for context in (none, another_jobs):
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
silent = socket.create_connection(address, 10)
for context in (None, none, another_jobs):
    for message in (m.GetStatus(), m.Shutdown(), m.Join(1, "")):
        assert not answered(context, message)
assert answered(tls_context(keys, server=False), m.GetStatus())
"""


def test_a_connection_without_the_jobs_certificate_is_refused_and_disturbs_no_run(login):
    script = "echo up; until [ -e finish ]; do sleep 0.1; done"
    login.run("serve", "--scheduler=slurm", "--nnodes=2", "sh", "-c", script)
    assert (login.folder / ".torchcrew/job.json").stat().st_mode & 0o077 == 0
    run = login.start("run")
    run.expect("up\n", 2)
    login.python(WITHOUT_THE_CERTIFICATE)
    login.write("finish", "")
    assert (run.wait(), run.err) == (0, "")
    assert not login.read(json.loads(login.read(".torchcrew/job.json"))["log"])


def test_a_served_job_that_loses_a_host_between_runs_ends_and_says_why(login):
    login.run("serve", "--scheduler=slurm", "--nnodes=2", *SLEEPER)
    [agent] = login.named("torchcrew-agent", "node2")
    agent.kill()
    login.assert_nothing_is_left()
    assert "has ended because node2 was lost" in login.run("run", status=1).stderr
