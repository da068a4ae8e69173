"""What a batch job asks for and how it is doing, in terms that Slurm and PBS share."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torchcrew.errors import UsageError
from torchcrew.schedulers import shell

Phase = Literal["waiting", "running", "ended", "unknown"]
_PATHS = ("output", "error", "input", "chdir", "o", "e", "i", "D")


@dataclass(frozen=True)
class BatchRequest:
    """A command to run on the first host of a new job.

    `cpus`, `gpus` and `memory_mb` are per host. `options` go to the scheduler, and win over the
    other fields. Without `cwd` the job starts anywhere, and without `log_path` its output is
    discarded. `stdin` is secret text for the command's standard input. `warn_signal` asks for
    SIGUSR1 before the time limit. While the file `status_path` exists, a job touches it as it ends.
    PBS forgets ended jobs, so there the job also writes its status to it.
    """

    name: str
    command: list[str]
    cwd: str | None
    log_path: str | None
    env: Mapping[str, str] = field(repr=False)
    nodes: int | None = 1
    options: Mapping[str, object] = field(default_factory=dict)
    setup: Sequence[str] = ()
    cpus: int | None = None
    gpus: int | None = None
    memory_mb: int | None = None
    stdin: str | None = field(default=None, repr=False)
    warn_signal: bool = False
    requeue: bool = False
    elastic: bool = False  # The job is to outlive a host that fails.
    status_path: str | None = None

    def user_options(self, aliases: Mapping[str, str]) -> dict[str, object]:
        """The options under the scheduler's own names."""
        options: dict[str, object] = {}
        for written, value in self.options.items():
            key = written.lstrip("-")
            if not re.fullmatch(r"[A-Za-z][\w.-]*", key):
                raise UsageError(f"{written!r} is not an option's name, as partition and time are")
            if key in _PATHS and isinstance(value, str):
                value = os.path.expanduser(value)  # Few shells do so after the = of a word.
            if value is not None:
                options[aliases.get(key.replace("_", "-"), key)] = value
        return options

    def preamble(self) -> str:
        """The lines of bash that enter the directory and run the setup lines."""
        setup = shell.setup_preamble(self.setup)
        if self.cwd is None:
            return setup
        message = shell.quote(f"cannot enter {self.cwd}; submit from a folder that the hosts share")
        refuse = f'echo "torchcrew: $HOSTNAME" {message}; exit 2;'
        return f"cd -- {shell.quote(str(self.cwd))} || {{ {refuse} }}\n{setup}"

    def command_line(self, suffix: str = "") -> str:
        """The command with its standard input, as lines of bash."""
        command = shell.join(self.command)
        if self.stdin is None:
            return f"{command} </dev/null{suffix}\n"
        end = "TORCHCREW_END"
        while end in self.stdin:
            end += "_"
        text = self.stdin.removesuffix("\n")
        return f"{command} <<'{end}'{suffix}\n{text}\n{end}\n"


@dataclass(frozen=True)
class BatchState:
    """How a batch job is doing.

    `state` and `reason` are the scheduler's words, and `host` runs the job's script. A job that
    is being cleaned up is "waiting", because it may yet return to the queue.
    """

    phase: Phase
    state: str
    reason: str = ""
    host: str | None = None
    hopeless: bool = False  # It asks for what the site would have to change its rules to give.

    def __str__(self) -> str:
        return f"{self.state} ({self.reason})" if self.reason else self.state


@dataclass(frozen=True)
class Submission:
    """A run of sbatch or qsub. The script goes to its standard input."""

    argv: list[str]
    script: str = field(repr=False)
    env: dict[str, str] = field(repr=False)


def fill_log_pattern(pattern: str, fields: Mapping[str, str]) -> str:
    """Replace sbatch's %j, %4j and the like. The fields that are not given stay as they are."""

    def value(found: re.Match[str]) -> str:
        text = "%" if found[0] == "%%" else fields.get(found[2], found[0])
        pads = found[2] not in "xu" and text.isdecimal()
        return text.zfill(min(int(found[1] or 0), 10)) if pads else text

    return re.sub(r"%(\d*)(.)", value, pattern)


def safe_name(name: str) -> str:
    """A job name that both schedulers take, and that can be part of a file's name."""
    return re.sub(r"[^A-Za-z0-9_+.-]", "_", name).lstrip("_+.-")[:200] or "torchcrew"


def slurm_seconds(text: str) -> int | None:
    """Read Slurm's `time`, where a bare number is minutes. UNLIMITED and the like give None."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not found:
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(p * u for p, u in zip(parts, units, strict=False))


def pbs_seconds(text: str) -> int | None:
    """Read PBS's `walltime`, where a bare number is seconds."""
    if not re.fullmatch(r"\d+(:\d+){0,2}", text):
        return None
    return sum(int(p) * u for p, u in zip(text.split(":")[::-1], (1, 60, 3600), strict=False))


def clock(seconds: int | None, written: str) -> str:
    """HH:MM:SS, which means the same to both."""
    if seconds is None:
        raise UsageError(f"the time limit {written} is not understood; write it as HH:MM:SS")
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def warning_seconds(limit: int | None) -> int:
    """How long before the limit to warn. A short job must get some work done first."""
    return max(1, min(120, limit // 4)) if limit else 120
