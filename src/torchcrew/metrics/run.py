"""A run as it is read back, in arrays."""

import socket
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from enum import Enum
from pathlib import Path

import numpy as np

from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.metrics import endings, formats
from torchcrew.metrics.formats import RunInfo
from torchcrew.metrics.merge import Array, KeyGroups
from torchcrew.text import say


class UnknownMetric(TorchcrewError, KeyError):
    """A metric was asked for that has not been flushed."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would show the message in quotes.


class RunStatus(Enum):
    """Whether a run still goes on. The value is how a report says it."""

    FINISHED = "finished"
    RUNNING = "running"
    STOPPED = "stopped before its end"
    NOT_FINALIZED = "ended without finalize()"
    UNKNOWN = "not finished"  # Its process is on another host.


@dataclass
class Series:
    """One metric, with one value for each step, in order of step."""

    step: Array
    time: Array
    mean: Array
    min: Array
    max: Array
    std: Array
    weight: Array
    ranks: Array


@dataclass
class LoggedRun:
    """The metrics, timers and description of one run."""

    metrics: dict[str, Series]
    timers: dict[str, formats.Timer]  # Totals over the run.
    first_nonfinite: dict[str, tuple[int, tuple[int, ...]]]  # The step, and the ranks.
    info: RunInfo = field(default_factory=RunInfo)
    name: str = ""
    ending: str = ""  # Why its last attempt ended early, if that is known.

    def means(self, name: str) -> dict[int, float]:
        if name not in self.metrics:
            known = get_close_matches(str(name), self.metrics) or list(self.metrics)[:10]
            hint = f"there are {', '.join(map(repr, known))}" if known else "call flush() first"
            raise UnknownMetric(f"no flushed metric is named {name!r}: {hint}")
        series = self.metrics[name]
        return dict(zip(series.step.tolist(), series.mean.tolist(), strict=True))

    def status(self) -> RunStatus:
        if self.info.finished:
            return RunStatus.FINISHED
        if self.ending == endings.NOT_FINALIZED:
            return RunStatus.NOT_FINALIZED
        if self.ending:
            return RunStatus.STOPPED
        attempt = self.info.attempts[-1] if self.info.attempts else None
        if attempt is None or attempt.hosts[:1] != [socket.gethostname()]:
            return RunStatus.UNKNOWN
        return RunStatus.RUNNING if _is_alive(attempt.pid, attempt.started) else RunStatus.STOPPED


def _is_alive(pid: int, since: float) -> bool:
    import psutil

    try:
        process = psutil.Process(pid)
        # A process that began after the run has merely been given the same number.
        return process.create_time() < since + 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def load(directory: Path) -> LoggedRun:
    """The run in a directory, whether it is finished, live or crashed."""
    path = directory / formats.ROWS
    try:
        run = parse(formats.read_lines(path), path)
    except (FileNotFoundError, NotADirectoryError):
        inside = sorted(str(found.parent) for found in directory.glob(f"*/{formats.ROWS}"))
        hint = f"try {', '.join(inside[:5])}" if inside else "a History writes it when it flushes"
        raise UsageError(f"there is no {formats.ROWS} in {directory}: {hint}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    run.info, run.name = formats.read_run_info(directory), directory.resolve().name
    if run.info.attempts and not run.info.finished:
        run.ending = endings.read(directory, run.info.attempts[-1])
    return run


def parse(lines: Iterable[bytes], source: object) -> LoggedRun:
    steps: dict[str, array[int]] = defaultdict(lambda: array("q"))
    fields: dict[str, array[float]] = defaultdict(lambda: array("d"))
    run = LoggedRun({}, {}, {})
    for row in _rows(lines, source):
        for name, s in row.metrics.items():
            steps[name].append(row.step)
            fields[name].extend((row.time, s.mean, s.min, s.max, s.std, s.weight, s.ranks))
            if s.nonfinite_ranks:
                run.first_nonfinite.setdefault(name, (row.step, s.nonfinite_ranks))
        for name, timer in row.timers.items():
            _add_timer(run.timers.setdefault(name, formats.Timer([], [])), timer)
    for name in steps:
        columns = list(np.frombuffer(fields[name]).reshape(-1, 7).T)
        columns[-1] = columns[-1].astype(np.int64)
        run.metrics[name] = _one_per_step(Series(np.frombuffer(steps[name], np.int64), *columns))
    return run


def _rows(lines: Iterable[bytes], source: object) -> Iterator[formats.Row]:
    damaged, first, found = 0, 0, False
    for number, line in enumerate(lines, 1):
        if row := formats.decode(line, source):
            found = True
            yield row
        elif line.strip() and not _is_torn(line):
            damaged, first = damaged + 1, first or number
    if damaged and not found:
        raise UsageError(f"{source} was not written by a History: none of its lines is a row")
    if damaged:
        say(f"{source}: skipped {damaged} damaged line(s), of which the first is line {first}")


def _is_torn(line: bytes) -> bool:
    """Whether it is the start of a row, as a live or killed run leaves at the end."""
    return not line.endswith(b"\n") and b'{"version"'.startswith(line[:10].rstrip(b"\0"))


def _add_timer(total: formats.Timer, timer: formats.Timer) -> None:
    for rank, (seconds, calls) in enumerate(zip(timer.seconds, timer.calls, strict=False)):
        if rank == len(total.calls):
            total.seconds.append(0.0)
            total.calls.append(0)
        total.seconds[rank] += seconds
        total.calls[rank] += calls


def _one_per_step(series: Series) -> Series:
    """Sort by step, and pool a step that was logged on both sides of a flush."""
    if np.all(series.step[1:] > series.step[:-1]):
        return series
    steps = KeyGroups(series.step)
    return Series(
        step=steps.first(series.step),
        time=steps.first(series.time),
        mean=steps.mean(series.mean, series.weight),
        min=steps.min(series.min),
        max=steps.max(series.max),
        std=steps.mean(series.std, series.weight),
        weight=steps.sum(series.weight),
        ranks=steps.max(series.ranks),
    )
