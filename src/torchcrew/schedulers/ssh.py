"""ssh commands that start our processes on other hosts."""

import shlex
from collections.abc import Mapping, Sequence

from torchcrew.cluster.environment import bootstrap_variables
from torchcrew.errors import UsageError
from torchcrew.schedulers import shell

# ssh takes the first value that it is given, so options in TORCHCREW_SSH win over these.
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=10",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=6",
    "LogLevel=ERROR",
)


def ssh_program(env: Mapping[str, str]) -> list[str]:
    try:
        return shlex.split(env.get("TORCHCREW_SSH", "")) or ["ssh"]
    except ValueError as error:
        raise UsageError(f"TORCHCREW_SSH={env['TORCHCREW_SSH']} is no command: {error}") from None


def remote_command(
    host: str, command: list[str], env: Mapping[str, str], setup: Sequence[str] = ()
) -> list[str]:
    """Run one of our processes on `host`, with the variables that it needs in order to start.

    Its stdin and stdout are a binary pipe, and ssh never prompts.
    """
    variables = shell.exports(bootstrap_variables(env)).splitlines()
    before = "".join(f"{line}; " for line in variables) + shell.setup_preamble(setup)
    script = shell.through_login_shell(f"{before}exec {shell.join(command)}")
    return [*ssh_program(env), "-T", "-x", *(f"-o{option}" for option in _OPTIONS), host, script]
