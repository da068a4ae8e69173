"""Shell commands for other hosts: quoting, the user's setup lines, and ssh to carry them."""

import re
import shlex
from collections.abc import Mapping, Sequence

from torchcrew.cluster.environment import SETUP_FD, bootstrap_variables
from torchcrew.errors import UsageError

# `module` is a function that only login shells are given.
_FIND_MODULE = """\
if ! type module >/dev/null 2>&1; then
    for torchcrew_file in "${LMOD_PKG:-/usr/share/lmod/lmod}/init/bash" \\
        "${MODULESHOME:-/usr/share/modules}/init/bash" /etc/profile.d/*{lmod,modules}.sh; do
        if [ -r "$torchcrew_file" ]; then . "$torchcrew_file" </dev/null >&2; fi
        if type module >/dev/null 2>&1; then break; fi
    done
fi
"""
# Not `set -e`, which the scripts of conda and of module systems do not survive.
_RUN_LINE = """\
eval {line} </dev/null >&2 9<&- || {{
    torchcrew_status=$?
    printf 'torchcrew: on %s, this setup line failed with status %s: %s\\n' \\
        "$HOSTNAME" "$torchcrew_status" {line} >&2
    exit "$torchcrew_status"
}}
"""
_READ_ONLY = {"BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID"}
# ssh takes the first value that it is given, so options in TORCHCREW_SSH win over these.
_SSH_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=10",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=6",
    "LogLevel=ERROR",
    "RemoteCommand=none",  # ssh refuses a command beside the one in the user's configuration.
)


def setup_preamble(setup: Sequence[str]) -> str:
    """Bash that runs the lines, and exits if one fails. They leave stdin and stdout alone.

    Descriptor 9 then holds the environment from before them, so that the command that follows
    can tell what they changed.
    """
    if not setup:
        return ""
    lines = (_RUN_LINE.format(line=quote(re.sub(r"\r\n?", "\n", line))) for line in setup)
    return f"exec 9< <(env -0)\nexport {SETUP_FD}=9\n{_FIND_MODULE}{''.join(lines)}"


def quote(text: str) -> str:
    """One bash word without control characters, since qsub refuses a carriage return."""
    return _escaped(text) if re.search(r"[\x00-\x1f]", text) else shlex.quote(text)


def join(words: Sequence[str]) -> str:
    return " ".join(map(quote, words))


def hide_from_starter(command: list[str]) -> list[str]:
    """Hide the words that srun or mpiexec would act on, even among a program's own arguments."""
    if any(re.fullmatch(r":|--?(\w*mca|am|tune)", word) for word in command):
        return ["bash", "-c", f"exec {join(command)}"]
    return command


def exports(env: Mapping[str, str]) -> str:
    """Lines that export `env`, less the names that bash cannot assign."""
    return "".join(
        f"export {name}={quote(value)}\n"
        for name, value in env.items()
        if name.isascii() and name.isidentifier() and name not in _READ_ONLY
    )


def ssh_program(env: Mapping[str, str]) -> list[str]:
    try:
        return shlex.split(env.get("TORCHCREW_SSH", "")) or ["ssh"]
    except ValueError as error:
        raise UsageError(f"TORCHCREW_SSH={env['TORCHCREW_SSH']} is no command: {error}") from None


def ssh_command(
    host: str, command: list[str], env: Mapping[str, str], setup: Sequence[str] = ()
) -> list[str]:
    """Run one of our processes on `host`, with the variables that it needs in order to start.

    Its stdin and stdout are a binary pipe, and ssh never prompts.
    """
    variables = "".join(f"{line}; " for line in exports(bootstrap_variables(env)).splitlines())
    script = f"{variables}{setup_preamble(setup)}exec {join(command)}"
    # The login shell may be csh or fish, where each of these is special even inside quotes.
    if re.search(r"[\n!\\]", script):
        script = f"eval {_escaped(script)}"
    options = ["-T", "-x", *(f"-o{option}" for option in _SSH_OPTIONS)]
    return [*ssh_program(env), *options, host, f"exec bash -c {shlex.quote(script)}"]


def login_was_dropped(said: str) -> bool:
    """Whether ssh says that a server hung up at once, and not that a jump host found none."""
    return "_exchange_identification:" in said and "open failed" not in said


def _escaped(text: str) -> str:
    return "$'" + re.sub(r"[\x00-\x1f'!\\]", lambda found: f"\\x{ord(found[0]):02x}", text) + "'"
