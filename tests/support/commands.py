"""Run the real command as a user would, and see what it leaves behind."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

TORCHCREW = [sys.executable, "-m", "torchcrew"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
QUICK_EXIT = Path(__file__).with_name("quick_exit.py")  # Goes between torchrun and a script.


def wait_for(condition, what, timeout=60):
    """The first true result of `condition`, which is called until there is one."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what} after {timeout} s"
        time.sleep(0.05)
    return result


class Background:
    """A command that is still running. `out` and `err` hold its output so far."""

    def __init__(self, argv, **options):
        defaults = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        self.process = subprocess.Popen(argv, start_new_session=True, **{**defaults, **options})
        self.pid, self.out, self.err = self.process.pid, "", ""
        streams = {"out": self.process.stdout, "err": self.process.stderr}
        self._readers = [
            threading.Thread(target=self._collect, args=pair, daemon=True)
            for pair in streams.items()
            if pair[1]
        ]
        for reader in self._readers:
            reader.start()

    def _collect(self, name, stream):
        with stream:
            while data := stream.read1():
                setattr(self, name, getattr(self, name) + data.decode(errors="replace"))

    def expect(self, text, count=1, timeout=60):
        """Wait until the text has been printed this often, on either stream."""

        def seen():
            ended = not any(reader.is_alive() for reader in self._readers)
            found = (self.out + self.err).count(text) >= count
            assert found or not ended, f"it ended without {text!r}:\n{self.out}{self.err}"
            return found

        wait_for(seen, repr(text), timeout)

    def wait(self, timeout=60):
        status = self.process.wait(timeout)
        for reader in self._readers:
            reader.join(10)
        return status


class Workplace:
    """A folder to work in. What starts there has a socket folder of its own, and is known by it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.sockets = Path(tempfile.mkdtemp(prefix="tc-", dir="/tmp"))  # A socket's path is short.
        self._started = []

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return path

    def environment(self, env=None):
        """Ours, with `env` on top. None unsets a variable."""
        merged = {
            **os.environ,
            **dict.fromkeys(("PYTHONUNBUFFERED", "OMP_NUM_THREADS", "PYTEST_CURRENT_TEST")),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TORCHCREW_RUNTIME_DIR": self.sockets,
            **(env or {}),
        }
        return {name: str(value) for name, value in merged.items() if value is not None}

    def execute(self, argv, env=None, timeout=120, **options):
        """Any command, to its end."""
        defaults = {"cwd": self.folder, "capture_output": True, "text": True}
        if "input" not in options:
            defaults["stdin"] = subprocess.DEVNULL
        words, options = [str(word) for word in argv], {**defaults, **options}
        return subprocess.run(words, env=self.environment(env), timeout=timeout, **options)

    def run(self, *words, status=0, **options):
        """`torchcrew WORDS`, which must end with `status` unless that is None."""
        done = self.execute([*TORCHCREW, *words], **options)
        assert status in (None, done.returncode), f"{done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def start(self, *words, env=None, program=TORCHCREW, **options):
        argv = [*program, *map(str, words)]
        self._started.append(
            Background(argv, env=self.environment(env), cwd=self.folder, **options)
        )
        return self._started[-1]

    def processes(self):
        """All that were started from here and still live, however they have been orphaned."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get("TORCHCREW_RUNTIME_DIR") == str(self.sockets)
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def assert_nothing_is_left(self, timeout=5):
        def leftovers():
            return [*self.processes(), *self.sockets.iterdir()]

        with suppress(AssertionError):
            wait_for(lambda: not leftovers(), "", timeout)
        assert not leftovers()

    def end_commands(self):
        """Kill what `start` started. Returns whether any of it was still running."""
        running = [each for each in self._started if each.process.poll() is None]
        for started in running:
            started.process.kill()
            started.process.wait()
        self._started.clear()
        return bool(running)

    def close(self):
        self.end_commands()
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.sockets, ignore_errors=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


BOTH_WAYS = pytest.mark.parametrize("way", [[], ["--no-fork"]], ids=["fork", "exec"])
