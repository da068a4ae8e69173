"""Start a template's process. This imports little, so that a hub can do it before all else."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from torchcrew.errors import TorchcrewError
from torchcrew.system.folders import make_folder
from torchcrew.system.import_env import absolute_paths
from torchcrew.system.processes import detached, our_python, remove_openmp_file
from torchcrew.torch_private.forking import COMPILER


class StartedTemplate:
    """A process that imports `packages`, and our ends of what connects us to it."""

    def __init__(self, packages: tuple[str, ...], env: Mapping[str, str], folder: str) -> None:
        self.order = packages, env, folder
        self.progress_file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.channel, their_channel = socket.socketpair()
        self.descriptor_socket, their_socket = socket.socketpair()
        self.output, their_output = os.pipe()
        shared = (their_channel.fileno(), their_socket.fileno(), self.progress_file.fileno())
        self.process = subprocess.Popen(
            our_python("template.main", *map(str, shared), folder, *packages, flags=["-u"]),
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=their_output,
            stderr=their_output,
            pass_fds=shared,
            **detached(),
        )
        their_channel.close()
        their_socket.close()
        os.close(their_output)

    def discard(self) -> None:
        with suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        remove_openmp_file(self.process.pid)
        os.close(self.output)
        for each in (self.channel, self.descriptor_socket, self.progress_file):
            each.close()


_guessed: list[StartedTemplate] = []


def template_env(env: Mapping[str, str], cwd: str, early: Mapping[str, str]) -> dict[str, str]:
    """For a run with `env`, whose script sets the `early` variables above its imports."""
    # The thread count that we choose is applied after the fork, so any count can share it.
    ours = {**env, "OMP_NUM_THREADS": env.get("OMP_NUM_THREADS") or "1", **early}
    return ours | absolute_paths(ours, cwd)  # The template serves any folder, from /.


def main() -> None:
    """Start the template that most launches need. The last argument is the hub's name."""
    name = sys.argv.pop()
    with suppress(OSError, TorchcrewError):  # The launch will come to that, and say it better.
        env = template_env({"PWD": os.getcwd(), **os.environ}, os.getcwd(), {})
        _guessed.append(StartedTemplate(("torch", COMPILER), env, make_folder(name)))


def start(packages: tuple[str, ...], env: Mapping[str, str], folder: str) -> StartedTemplate:
    """The one that `main` has started, if that is just what is asked for."""
    if _guessed and _guessed[0].order == (packages, env, folder):
        return _guessed.pop()
    while _guessed:
        _guessed.pop().discard()
    return StartedTemplate(packages, env, folder)


def give_up_guess() -> None:
    """For a hub that ends without having asked for a template."""
    while _guessed:
        (unused := _guessed.pop()).discard()
        shutil.rmtree(unused.order[-1], ignore_errors=True)
