"""Start a hub's process. This imports little, so that `launch` can do it before all else.

The hub then starts a template at once, which imports torch while the options are being read.
"""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import IO

from torchcrew.system.processes import detached, our_python

# A wrong guess costs only time. With these it would surely be wrong.
_NEED_NO_TEMPLATE = {"--dry-run", "--help", "-h", "--no-fork", "--torchrun", "--direct", "--hosts"}


def new_name() -> str:
    return os.urandom(5).hex()


class StartedHub:
    """A hub that waits for its config. One that has a `name` does not wait to start a template."""

    def __init__(
        self, *, inherit_stdin: bool, log: IO[bytes] | None = None, name: str = ""
    ) -> None:
        self.name, self.surroundings = name, _surroundings() if name else None
        self.socket, theirs = socket.socketpair()
        reader, self.config_pipe = os.pipe()  # Not argv, where every user could read the job's key.
        words = (str(reader), str(theirs.fileno()), *filter(None, [name]))
        self.process = subprocess.Popen(
            our_python("hub.main", *words, first="agent.template_start" if name else ""),
            stdin=None if inherit_stdin else subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            pass_fds=(reader, theirs.fileno()),
            **detached(),  # Ctrl-C is the client's to interpret.
        )
        theirs.close()
        os.close(reader)


_guessed: list[StartedHub] = []


def guess(argv: list[str]) -> None:
    """Start the hub of a launch on this host, if that is what `argv` looks like."""
    is_script = any(word.endswith(".py") or word == "-m" for word in argv)
    if sys.platform == "linux" and is_script and _NEED_NO_TEMPLATE.isdisjoint(argv):
        with suppress(OSError):
            _guessed.append(StartedHub(inherit_stdin=True, name=new_name()))


def take_guess() -> StartedHub | None:
    """That hub, unless one that was started now would differ."""
    return _guessed.pop() if _guessed and _guessed[0].surroundings == _surroundings() else None


def give_up_guess() -> None:
    """Returns when it has cleaned up."""
    while _guessed:
        unused = _guessed.pop()
        os.close(unused.config_pipe)
        unused.socket.close()
        unused.process.wait()


def _surroundings() -> object:
    return dict(os.environ), os.getcwd()
