"""Drive the three-host test bed (the `bed` script) from Python."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

BED = str(Path(__file__).with_name("bed"))
HOSTS = ("login", "node1", "node2")


class Cluster:
    """The hosts login, node1 and node2, which share the machine's files and process table."""

    def __init__(self):
        self.directory = Path(os.environ.get("CLUSTER_DIR", "/mnt/cluster"))
        self.slurm = os.environ.get("CLUSTER_SLURM", "22.05")
        self.cut_hosts = set()

    def bed(self, *words, check=True):
        done = subprocess.run([BED, *words], capture_output=True, text=True, timeout=1200)
        assert done.returncode == 0 or not check, f"bed {' '.join(words)}: {done.stderr}"
        return done

    def mpiexec(self, name):
        """The path of the mpiexec of "intel" or "openmpi5", which is installed at its first use."""
        return self.bed("mpiexec", name).stdout.strip()

    def environment(self, env=None):
        """Our environment with `env` on top (None unsets), and the venv first on PATH."""
        merged = {**os.environ, **(env or {})}
        if not env or "PATH" not in env:
            merged["PATH"] = f"{Path(sys.executable).parent}:{merged['PATH']}"
        merged["CLUSTER_DIR"] = str(self.directory)
        return {name: str(value) for name, value in merged.items() if value is not None}

    def command(self, argv, host="login"):
        """A command that becomes `argv` on `host`, keeping its pid, directory and environment."""
        words = ["bash", "-c", argv] if isinstance(argv, str) else [str(word) for word in argv]
        return [BED, "run", host, "--", *words]

    def run(self, argv, host="login", timeout=120, env=None, cwd=None, input=""):
        """Run a list of words, or a shell string, on `host`. `env` adds to our environment."""
        return subprocess.run(
            self.command(argv, host),
            env=self.environment(env),
            cwd=cwd,
            input=input,
            timeout=timeout,
            capture_output=True,
            text=True,
        )

    def cut(self, host):
        self.cut_hosts.add(host)
        self.bed("cut", host)

    def mend(self, host):
        self.bed("mend", host)
        self.cut_hosts.discard(host)

    def scratch(self, host):
        """The folder that only `host` sees as `scratch_path`, as it is seen from outside."""
        return self.directory / host / "scratch"

    @property
    def scratch_path(self):
        return self.directory / "scratch"

    def processes(self, host):
        """The live psutil processes of `host`, daemons included."""
        namespace = (self.directory / host / "uts").stat()
        found = []
        for process in psutil.process_iter():
            try:
                if os.path.samestat(os.stat(f"/proc/{process.pid}/ns/uts"), namespace):
                    found.append(process)
            except OSError:  # It has ended, or is a zombie.
                continue
        return found

    def jobs(self):
        """The ids of the Slurm jobs that have not ended."""
        return set(self.run(["squeue", "-h", "-o", "%i"]).stdout.split())
