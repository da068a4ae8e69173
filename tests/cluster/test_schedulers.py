"""The commands that torchcrew.schedulers builds, run for real with plain programs."""

import json
import os
import sys
import textwrap

import pytest

from torchcrew.schedulers.starters import task_index

AWKWARD = ["a b", "it's", '"$HOME"', ":", "-mca", "two\nlines!", "back\\slash", "", "é"]

# Leaves a file that says where and how it was run.
PROBE = """
import json, os, sys
facts = dict(host=os.uname().nodename, argv=sys.argv[1:], cwd=os.getcwd(), env=dict(os.environ))
with open(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.seen"), "w") as file:
    json.dump(facts, file)
"""
PRELUDE = """
import os, subprocess, sys, time
from torchcrew.cluster.hosts import Host
from torchcrew.schedulers import batch
from torchcrew.schedulers.allocation import current_allocation
from torchcrew.schedulers.batch import BatchRequest
from torchcrew.schedulers.starters import *

env, cwd = dict(os.environ), os.getcwd()
allocation = current_allocation(env)
probe = [sys.executable, "-S", f"{cwd}/probe.py"]

def run(*starts):
    running = [subprocess.Popen(s.argv, env=s.env, stdin=subprocess.DEVNULL) for s in starts]
    return max(process.wait() for process in running)
"""


class Site:
    """Runs Python text on the login host, or in a job, and collects what the probes saw."""

    def __init__(self, pbs, folder):
        self.pbs, self.folder = pbs, folder
        (folder / "probe.py").write_text(PROBE)

    def command(self, code):
        (self.folder / "driver.py").write_text(PRELUDE + textwrap.dedent(code))
        return [sys.executable, str(self.folder / "driver.py")]

    def run(self, code, inside=(), env=None):
        return self.pbs.run([*inside, *self.command(code)], env=env, cwd=self.folder)

    def ok(self, code, inside=(), env=None):
        done = self.run(code, inside, env)
        assert done.returncode == 0, done.stdout + done.stderr + self.log()
        return done.stdout

    def log(self):
        return "".join(path.read_text() for path in self.folder.glob("*.log"))

    def seen(self):
        facts = [json.loads(path.read_text()) for path in self.folder.glob("*.seen")]
        return sorted(facts, key=lambda fact: fact["host"])

    def around(self, starter):
        """What to run the driver inside, what to ask for, and the environment, for a starter."""
        if starter == "srun":
            return ["salloc", "-Q", "-N2"], None, {}
        if starter == "ssh":
            return [], None, {}
        job = ["qsub", "-V", "-Wblock=true", "-lselect=2,place=scatter", "-joe", "-opbs.log", "--"]
        programs = {"pals": self.pbs.mpiexec, "hydra": "mpiexec.mpich", "openmpi": "mpiexec"}
        if starter in ("intel", "openmpi5"):
            programs[starter] = self.pbs.cluster.mpiexec(starter)
        return (
            [*job, "env", "-C", self.folder],
            None,
            {"TORCHCREW_MPIEXEC": programs.get(starter, "")},
        )


@pytest.fixture
def site(pbs, tmp_path):
    return Site(pbs, tmp_path)


ONE_COMMAND = [pytest.param("srun", marks=pytest.mark.each_slurm), "openmpi", "hydra", "pals"]
ONE_COMMAND += [pytest.param(name, marks=pytest.mark.long) for name in ("intel", "openmpi5")]


@pytest.mark.parametrize("starter", [*ONE_COMMAND, "pbs_tmrsh", "ssh"])
def test_each_host_runs_the_command_once_and_knows_its_index(site, starter):
    inside, requested, env = site.around(starter)
    hosts, starter = ["node2", "node1"], starter.removesuffix("5")
    code = f"""
        env.update(TORCHCREW_JOIN_TOKEN="s3cret", CUDA_VISIBLE_DEVICES="GPU-of-the-first-host")
        assert choose_starter({requested!r}, allocation, env) == {starter!r}
        starts = agent_starts({starter!r}, {hosts}, [*probe, *{AWKWARD}], env)
        assert "s3cret" not in repr(starts)
        sys.exit(run(*starts))
    """
    site.ok(code, inside, env)
    assert [fact["host"] for fact in site.seen()] == ["node1", "node2"]
    for fact in site.seen():
        index = hosts.index(fact["host"])
        if starter not in ("pbs_tmrsh", "ssh"):
            assert fact["argv"] == AWKWARD
            assert fact["env"]["TORCHCREW_JOIN_TOKEN"] == "s3cret"
            assert task_index(starter, fact["env"], hosts) == index
        else:
            assert fact["argv"] == [*AWKWARD, str(index)]
    assert "CUDA_VISIBLE_DEVICES" not in site.seen()[1]["env"]


@pytest.mark.parametrize("starter", ONE_COMMAND)
def test_an_agent_outlives_another_hosts_agent(site, starter):
    inside, _, env = site.around(starter)
    starter = starter.removesuffix("5")
    script = '[ $(uname -n) = node2 ] && kill -9 $$; sleep 2; exec "$@"'
    code = f"""
        command = ["sh", "-c", {script!r}, "sh", *probe]
        run(*agent_starts({starter!r}, ["node1", "node2"], command, env))
    """
    site.ok(code, inside, env)
    assert [fact["host"] for fact in site.seen()] == ["node1"]


def test_agents_start_from_inside_a_step_and_on_part_of_the_job(site):
    code = 'sys.exit(run(*agent_starts("srun", ["node2"], probe, env)))'
    site.ok(code, ["salloc", "-Q", "-N2", "--gpus-per-node=2", "srun", "-N1", "-n1"])
    [fact] = site.seen()
    assert (fact["host"], fact["env"]["CUDA_VISIBLE_DEVICES"]) == ("node2", "0,1")


@pytest.mark.parametrize("starter", ONE_COMMAND)
def test_direct_puts_ranks_in_the_order_of_the_hosts(site, starter):
    inside, _, env = site.around(starter)
    starter = starter.removesuffix("5")
    code = f"""
        env["MINE"] = "a, b\\nc"
        hosts = [Host("node2", 2), Host("node1", 1)]
        sys.exit(run(direct_start({starter!r}, hosts, [*probe, *{AWKWARD}], env, cwd)))
    """
    site.ok(code, inside, env)
    rank = {"srun": "SLURM_PROCID", "openmpi": "OMPI_COMM_WORLD_RANK", "pals": "PALS_RANKID"}
    placed = {fact["env"][rank.get(starter, "PMI_RANK")]: fact["host"] for fact in site.seen()}
    assert placed == {"0": "node2", "1": "node2", "2": "node1"}
    for fact in site.seen():
        assert (fact["argv"], fact["cwd"]) == (AWKWARD, str(site.folder))
        carried = [fact["env"][n] for n in ("MINE", "TORCHCREW_WORLD_SIZE", "TORCHCREW_HOSTS")]
        assert carried == ["a, b\nc", "3", "node2,node1"]


@pytest.mark.parametrize("starter", ONE_COMMAND)
def test_one_failing_direct_task_ends_the_rest(site, starter):
    inside, _, env = site.around(starter)
    starter = starter.removesuffix("5")
    code = f"""
        command = ["sh", "-c", "[ $(uname -n) = node2 ] && exit 3; exec sleep 600"]
        sys.exit(run(direct_start({starter!r}, [Host("node1"), Host("node2")], command, env, cwd)))
    """
    # srun returns the highest status, which is that of the tasks that it ended.
    assert site.run(code, inside, env).returncode in ((3, 137, 143) if starter == "srun" else (3,))


def test_ssh_keeps_its_pipe_clean_of_setup_lines(site):
    code = """
        setup = ["echo noise; cat", "export LOADED=yes"]
        command = ["bash", "-c", 'cat; echo "$LOADED"; grep -zc LOADED <&9']
        [start] = agent_starts("ssh", ["node1"], command, env, setup=setup)
        done = subprocess.run(start.argv, input=b"\\n~.\\0\\xff", capture_output=True)
        assert (done.stdout, done.stderr) == (b"\\n~.\\0\\xffyes\\n0\\n", b"noise\\n"), done
    """
    site.ok(code)


def test_ssh_fails_rather_than_prompting(site):
    code = 'sys.exit(run(*agent_starts("ssh", ["node1"], probe, env)))'
    done = site.run(code, env={"TORCHCREW_SSH": "ssh -oPubkeyAuthentication=no"})
    assert done.returncode == 255
    assert "node1: Permission denied" in done.stderr


BOTH = pytest.mark.parametrize("scheduler", ["slurm", "pbs"])
UNTIL_ENDED = """
        while batch.SCHEDULERS[scheduler].poll(job).phase != "ended":
            time.sleep(0.2)
"""


@BOTH
def test_a_batch_job_gets_the_directory_environment_setup_and_secret(site, scheduler):
    code = f"""
        scheduler = {scheduler!r}
        env.update(MINE="it's\\r\\n$x", SLURM_CPU_BIND="mask_cpu:0x1", PBS_JOBID="stale")
        command = ["sh", "-c", 'cat; exec "$@"', "sh", *probe, *{AWKWARD}]
        request = BatchRequest(
            "my job", command, cwd, f"{{cwd}}/100%u.log", env, nodes=2, cpus=3, memory_mb=100,
            options={{"time": 5}}, setup=["export LOADED=yes"], stdin="$ecret `x`\\n",
        )
        job = batch.submit(scheduler, request)
    """
    site.ok(code.rstrip(" ") + UNTIL_ENDED)
    [fact] = site.seen()
    assert (fact["host"], fact["cwd"], fact["argv"]) == ("node1", str(site.folder), AWKWARD)
    assert (fact["env"]["MINE"], fact["env"]["LOADED"]) == ("it's\r\n$x", "yes")
    assert "SLURM_CPU_BIND" not in fact["env"] and fact["env"].get("PBS_JOBID") != "stale"
    assert fact["env"].get("OMP_NUM_THREADS") == os.environ.get("OMP_NUM_THREADS")
    assert fact["env"].get("SLURM_CPUS_ON_NODE", fact["env"].get("NCPUS")) == "3"
    assert (site.folder / "100%u.log").read_text() == "$ecret `x`\n"


@BOTH
def test_a_running_job_is_reached_by_every_route_and_cancelled(site, scheduler):
    code = f"""
        scheduler = {scheduler!r}
        job = batch.submit(scheduler, BatchRequest("x", ["sleep", "600"], None, None, env, gpus=1))
        state = batch.wait_until_running(scheduler, job, print)
        assert state.host == "node1", state
        os.environ.update(SLURM_JOB_ID="999999", SLURM_NTASKS="7", SLURM_CPUS_PER_TASK="9")
        ways = batch.remote_commands(scheduler, job, state.host, ["cat"])
        assert len(ways) == {2 if scheduler == "slurm" else 1}
        for argv in ways:
            with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
                for message in (b"no newline", bytes(range(256)) * 100):
                    relay.stdin.write(message)
                    relay.stdin.flush()
                    assert relay.stdout.read(len(message)) == message, argv
        batch.cancel(scheduler, job)
    """
    site.ok(code.rstrip(" ") + UNTIL_ENDED + "        batch.cancel(scheduler, job)")


def test_a_pbs_job_is_warned_requeues_itself_and_is_followed_to_its_status(site):
    (site.folder / "job.py").write_text(
        PRELUDE
        + textwrap.dedent("""
            import signal
            if os.path.exists("warned"):
                print("second attempt")
                sys.exit(7)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            signal.sigwait([signal.SIGUSR1])
            print("warned", flush=True)
            open("warned", "w").close()
            batch.requeue(allocation.scheduler, allocation.job_id)
            sys.exit(138)
        """)
    )
    code = """
        from torchcrew.client.jobs.submit import submit
        request = BatchRequest(
            "x", [sys.executable, "job.py"], cwd, f"{cwd}/job.log", env, options={"walltime": 16},
            warn_signal=True, requeue=True, status_path=f"{cwd}/status",
        )
        job = submit("pbs", request)
        sys.exit(job.follow(sys.stdout.buffer, lambda text: print(text, file=sys.stderr)))
    """
    done = site.run(code)
    assert done.returncode == 7, done.stdout + done.stderr
    assert done.stdout.splitlines() == [
        "warned",
        "torchcrew: after 1.login, the run goes on as job 2.login",
        "second attempt",
    ]
    assert not (site.folder / "status").exists()


@BOTH
def test_a_cancelled_job_cannot_requeue_itself(site, scheduler):
    (site.folder / "job.py").write_text(
        PRELUDE
        + textwrap.dedent("""
            import signal
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            batch.cancel(allocation.scheduler, allocation.job_id)
            signal.sigwait([signal.SIGTERM])
            print("requeued:", batch.requeue(allocation.scheduler, allocation.job_id))
        """)
    )
    code = f"""
        scheduler = {scheduler!r}
        command = [sys.executable, "-u", "job.py"]
        job = batch.submit(scheduler, BatchRequest("x", command, cwd, "job.log", env, requeue=True))
    """
    site.ok(code.rstrip(" ") + UNTIL_ENDED)
    assert "requeued: False" in site.log()
