"""A stand-in for OpenPBS and PALS, neither of which can be installed on the test bed.

It follows OpenPBS's source and manual, with the job history off, as it is by default. Its jobs
run on the bed's real hosts, and its PALS mpiexec runs on real MPICH and ssh. A file named
only-login-submits in its home refuses qsub from the nodes, and slow-copy keeps jobs exiting.
"""

import json
import shlex
import signal
import sys
from pathlib import Path

from tests.cluster.fake_pbs.server import Job
from tests.support.commands import wait_for

ROOT = Path(__file__).parents[3]
COMMANDS = ("qsub", "qstat", "qdel", "qsig", "qrerun", "pbs_tmrsh")


class FakePbs:
    """Run commands with `env` to find PBS on PATH. `mpiexec` is the path of PALS's."""

    def __init__(self, cluster, home):
        self.cluster, self.home = cluster, home
        self.mpiexec = str(home / "pals/mpiexec")
        for folder in ("bin", "pals", "jobs", "aux"):
            (home / folder).mkdir()
        for name in COMMANDS:
            self._install(home / "bin" / name, "commands", name)
        self._install(home / "pals/mpiexec", "pals")
        (home / "config.json").write_text(json.dumps({"cluster": str(cluster.directory)}))
        self.env = {"PATH": f"{home}/bin:{cluster.environment()['PATH']}"}

    def _install(self, path, module, *words):
        code = f"import sys; sys.path.append({str(ROOT)!r}); "
        code += f"from tests.cluster.fake_pbs.{module} import main; sys.exit(main(*sys.argv[1:]))"
        command = shlex.join([sys.executable, "-I", "-c", code, str(self.home), *words])
        path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        path.chmod(0o755)

    def run(self, argv, env=None, **options):
        """Like `cluster.run`, with PBS on PATH."""
        return self.cluster.run(argv, env={**self.env, **(env or {})}, **options)

    def jobs(self):
        """The ids of the jobs that have not ended."""
        return {job.id for job in Job.all(self.home) if job.alive}

    def use_up_walltime(self, job_id):
        self.job(job_id)["walltime"] = 0

    def job(self, job_id):
        return Job(self.home, job_id.partition(".")[0])

    def suspend(self, job_id, suspended=True):
        """As a preemption by suspension does, and its end."""
        self.job(job_id).send(signal.SIGSTOP if suspended else signal.SIGCONT)
        self.job(job_id)["state"] = "S" if suspended else "R"

    def delete_all(self):
        (self.home / "slow-copy").unlink(missing_ok=True)
        if left := self.jobs():
            self.run(["qdel", *left])
            wait_for(lambda: not self.jobs(), "deleted PBS jobs to end")
