"""Commands over the system's ssh."""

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


def ssh_command(host: str, script: str, env: Mapping[str, str]) -> list[str]:
    """Run bash text on `host`, with stdin and stdout as a binary pipe, and never a prompt."""
    options = [f"-o{option}" for option in _OPTIONS]
    return [*ssh_program(env), "-T", "-x", *options, host, shell.through_login_shell(script)]


def remote_command(
    host: str, command: list[str], env: Mapping[str, str], setup: Sequence[str] = ()
) -> list[str]:
    """Run one of our processes on `host`, with the variables that it needs in order to start."""
    variables = shell.exports(bootstrap_variables(env)).splitlines()
    before = "".join(f"{line}; " for line in variables) + shell.setup_preamble(setup)
    return ssh_command(host, f"{before}exec {shell.join(command)}", env)
