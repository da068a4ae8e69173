"""Why an attempt ended early: each rank that knows adds a line to endings.jsonl as it exits."""

import atexit
import math
import os
import time
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

import msgspec

from torchcrew.diagnosis.sources import place
from torchcrew.metrics import formats
from torchcrew.rank import stacks
from torchcrew.redaction import redact
from torchcrew.runtime import activity
from torchcrew.system import run_records
from torchcrew.system.exit_status import uncaught_from_now
from torchcrew.text import signal_name

NOT_FINALIZED = "the script ended without calling finalize()"
_CLOCK_SECONDS = 5.0


class Kind(IntEnum):
    """In the order in which they explain a run's end."""

    RAISED = 0
    STOPPED = 1
    CUT_OFF = 2  # From another rank.
    EXITED = 3  # With no exception or signal.


class EndingLine(msgspec.Struct):
    """One line of endings.jsonl."""

    attempt: float  # Its `started` in run.json.
    kind: Kind
    time: float
    text: str


# By directory: the process that logs to it, its rank, and the attempt.
_watched: dict[Path, tuple[int, int, float]] = {}
_uncaught = uncaught_from_now()


def watch(directory: Path, rank: int, attempt: float) -> None:
    """Record this process's ending in `directory`, unless `settle` comes first."""
    global _uncaught
    _watched[directory] = os.getpid(), rank, attempt
    _uncaught = uncaught_from_now()


def settle(directory: Path, error: BaseException | None = None, *, at_exit: bool = False) -> None:
    """Record the ending now, if there is a reason for it."""
    owner, rank, attempt = _watched.pop(directory, (0, 0, 0.0))
    if owner == os.getpid() and (reason := _reason(rank, error, at_exit)):
        ending = EndingLine(attempt, reason[0], time.time(), redact(reason[1]))
        # Its host may not have the directory, and the script's own error matters more.
        with suppress(OSError), (directory / formats.ENDINGS).open("ab") as file:
            file.write(msgspec.json.encode(ending) + b"\n")


def read(directory: Path, attempt: formats.AttemptInfo) -> str:
    """The line that best explains the attempt's end, or ""."""
    found = []
    with suppress(OSError):
        for line in formats.read_lines(directory / formats.ENDINGS):
            with suppress(*formats.NOT_JSON):
                found.append(msgspec.json.decode(line, type=EndingLine))
    own = [(each.kind, each.time, each.text) for each in found if each.attempt == attempt.started]
    kind, _, text = min(own, default=(Kind.CUT_OFF, 0, ""))
    return (kind >= Kind.CUT_OFF and _as_its_launcher_saw_it(attempt)) or text


def _as_its_launcher_saw_it(attempt: formats.AttemptInfo) -> str:
    """A rank that is killed, or hangs, cannot say so."""
    variables = attempt.environment.get("variables")
    if not isinstance(variables, dict) or "TORCHELASTIC_RUN_ID" not in variables:
        return ""
    wanted = variables["TORCHELASTIC_RUN_ID"], variables.get("TORCHELASTIC_RESTART_COUNT")
    for record in run_records.read_all():
        for each in record.attempts:
            # A user may give several runs one id, and the hosts' clocks may differ a little.
            first, last = each.started - _CLOCK_SECONDS, (each.ended or math.inf) + _CLOCK_SECONDS
            if (each.run_id, str(each.number)) != wanted or not first < attempt.started < last:
                continue
            if each.ended:
                why = each.report or NOT_FINALIZED
                return why.partition("\n")[0].removeprefix("Root cause: ")
            is_gone = record.launcher and record.launcher.is_alive() is False
            return "its launcher was killed, or its host went down" if is_gone else ""
    return ""


def _reason(rank: int, error: BaseException | None, at_exit: bool) -> tuple[Kind, str] | None:
    if isinstance(error, KeyboardInterrupt):
        return Kind.STOPPED, f"it was interrupted: {str(error) or 'Ctrl-C'}"
    if error is not None:
        if stacks.describe(error, "").category.is_communication:
            return Kind.CUT_OFF, f"rank {rank} lost another rank: {stacks.one_line(error)}"
        frame = place(stacks.of_traceback(error, os.getcwd()))
        where = f" ({frame.file}, line {frame.line})" if frame else ""
        return Kind.RAISED, f"rank {rank} raised {stacks.one_line(error)}{where}"
    if activity.stop_signal:
        return Kind.STOPPED, f"it was stopped by {signal_name(activity.stop_signal)}"
    return (Kind.EXITED, NOT_FINALIZED) if at_exit and rank == 0 else None


@atexit.register
def _settle_all() -> None:
    for directory in list(_watched):
        settle(directory, _uncaught(), at_exit=True)
