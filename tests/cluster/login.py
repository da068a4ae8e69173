"""Use the real command on the test bed, as someone who has logged in to a cluster would."""

import json
import secrets
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.cluster.hosts import HOSTS
from tests.support.commands import TORCHCREW, Workplace, wait_for

# As a program, it costs no import of torch.
PROBE = ["env", sys.executable, "-S", "probe.py"]
_PROBE = """
import json, os, sys
facts = dict(host=os.uname().nodename, argv=sys.argv[1:], cwd=os.getcwd(), env=dict(os.environ))
facts.update(python=sys.executable, cpus=len(os.sched_getaffinity(0)))
os.write(1, f"\\nfacts: {json.dumps(facts)}\\n".encode())
"""
# It has never heard of torchcrew.
_ALL_REDUCE = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total, hosts = torch.ones(1), [None] * dist.get_world_size()
dist.all_reduce(total)
dist.all_gather_object(hosts, os.uname().nodename)
if dist.get_rank() == 0:
    print(f"{total.item():.0f} ranks on {' '.join(hosts)}")
dist.destroy_process_group()
"""
SLEEPER = ["sh", "-c", 'echo "up on $(uname -n)"; sleep 600 & wait']


def facts(output):
    """What the probes printed, by rank."""
    lines = (line for line in output.splitlines() if line.startswith("facts: "))
    found = [json.loads(line.removeprefix("facts: ")) for line in lines]
    return sorted(found, key=lambda fact: int(fact["env"]["RANK"]))


def hosts_of(output):
    return [fact["host"] for fact in facts(output)]


class Login(Workplace):
    """A folder on the login host. It holds probe.py and all_reduce.py, and PBS is on PATH."""

    def __init__(self, pbs, folder):
        super().__init__(folder)
        self.cluster, self.pbs = pbs.cluster, pbs
        self.cwd = self.folder  # As the hosts see it.
        self.sockets.rmdir()
        # Unlike /tmp, each host has its own, so a hub's socket is of no use from elsewhere.
        self.sockets = Path("/dev/shm", f"tc-{secrets.token_hex(4)}")
        self._state = pbs.home / "state"
        self.write("probe.py", _PROBE)
        self.write("all_reduce.py", _ALL_REDUCE)

    def environment(self, env=None):
        ours = {"CLUSTER_DIR": self.cluster.directory, "XDG_STATE_HOME": self._state}
        return super().environment({**self.pbs.env, **ours, **(env or {})})

    def on(self, host, argv):
        return self.cluster.command(["env", "-C", self.cwd, *argv], host)

    def execute(self, argv, host="login", **options):
        return super().execute(self.on(host, argv), **options)

    def run(self, *words, inside=(), status=0, **options):
        """`torchcrew WORDS`, behind the words of `inside`, such as those of salloc."""
        done = self.execute([*inside, *TORCHCREW, *words], **options)
        assert status in (None, done.returncode), f"{done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def start(self, *words, inside=(), host="login", **options):
        return super().start(*words, program=self.on(host, [*inside, *TORCHCREW]), **options)

    def python(self, code, **options):
        done = self.execute([sys.executable, self.write("driver.py", code).name], **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def job_script(self, *words):
        """A batch script that runs `torchcrew WORDS`, and is not replaced by it."""
        command = shlex.join([*TORCHCREW, *map(str, words)])
        script = self.folder / "job.sh"
        script.write_text(f"#!/bin/bash\ncd {shlex.quote(str(self.cwd))}\n{command}\nexit $?\n")
        return script

    def sbatch(self, options, *words, **more):
        """Run `torchcrew WORDS` in a Slurm job. Returns its status and its log."""
        submit = ["sbatch", "--parsable", "--output=job.log", *options.split()]
        job = self.execute([*submit, self.job_script(*words)], **more).stdout.strip()
        wait_for(lambda: job not in self.cluster.jobs(), "the job to end", 120)
        shown = self.execute(["scontrol", "show", "job", job]).stdout
        return int(shown.partition(" ExitCode=")[2].partition(":")[0]), self.read("job.log")

    def qsub(self, select, *words, **more):
        """The same in a PBS job."""
        submit = ["qsub", "-V", "-Wblock=true", f"-lselect={select},place=scatter", "-joe"]
        done = self.execute([*submit, "-ojob.log", self.job_script(*words)], **more)
        return done.returncode, self.read("job.log")

    def read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def processes(self, host=None):
        """Ours on one host, or on all: whatever its name and its parent."""
        found = super().processes()
        return [each for each in self.cluster.processes(host) if each in found] if host else found

    def named(self, name, host):
        with suppress(psutil.Error):
            return [process for process in self.processes(host) if process.name() == name]
        return []

    def assert_nothing_is_left(self, timeout=20):
        """No process of ours on any host, and no job in either scheduler."""

        def leftovers():
            return [*self.processes(), *self.cluster.jobs(), *self.pbs.jobs()]

        with suppress(AssertionError):
            wait_for(lambda: not leftovers(), "", timeout)
        assert not (left := leftovers()), left

    def socket_folders(self):
        folders = (self.cluster.directory / host / "shm" / self.sockets.name for host in HOSTS)
        return [path for folder in folders for path in folder.glob("*")]

    def close(self):
        self.pbs.delete_all()
        super().close()
        for host in HOSTS:
            shutil.rmtree(self.cluster.directory / host / "shm" / self.sockets.name, True)


def submitted(login, *words):
    job, log = (line.split()[1] for line in login.run("submit", *words).stdout.splitlines())
    return job, log
