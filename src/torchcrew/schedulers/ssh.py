"""Commands over the system's ssh."""

import shlex
from collections.abc import Mapping, Sequence

from torchcrew.core.errors import UsageError
from torchcrew.schedulers import shell
from torchcrew.schedulers.start import Start, bootstrap_variables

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


def agent_starts(
    hosts: list[str], command: list[str], env: dict[str, str], setup: Sequence[str]
) -> list[Start]:
    variables = shell.exports(bootstrap_variables(env)).splitlines()
    before = "".join(f"{line}; " for line in variables) + shell.setup_preamble(setup)
    return [
        Start(ssh_command(host, f"{before}exec {shell.join([*command, str(i)])}", env), env, [host])
        for i, host in enumerate(hosts)
    ]
