"""A command that starts processes on hosts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from torchcrew.schedulers import shell

TICKET = "TORCHCREW_TICKET"

# What the interpreter may need before it can be told the rest of the environment.
_BOOTSTRAP = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE"),
    "TORCHCREW_RUNTIME_DIR",
)


@dataclass(frozen=True)
class Start:
    """`argv`, the whole environment to run it with, and the hosts that it reaches."""

    argv: list[str]
    env: dict[str, str] = field(repr=False)
    hosts: list[str]


def bootstrap_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The few variables that go on a command line, for starters that carry no environment."""
    return {name: env[name] for name in _BOOTSTRAP if name in env}


def shielded(command: list[str]) -> list[str]:
    """Hide the words that srun or mpiexec would act on, even among a program's own arguments."""
    if any(re.fullmatch(r":|--?(\w*mca|am|tune)", word) for word in command):
        return ["bash", "-c", f"exec {shell.join(command)}"]
    return command
