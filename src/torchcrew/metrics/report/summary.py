"""What a report says about a run, in words and tables, for the terminal and the page alike."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchcrew.metrics.formats import Timer
from torchcrew.metrics.run import LoggedRun, RunStatus, Series
from torchcrew.metrics.text import duration, number
from torchcrew.text import counted, rank_list, visible

# A straggler takes this many times the other ranks' median, and this many seconds more.
_LATE_RATIO, _LATE_SECONDS = 1.25, 0.001


@dataclass
class Table:
    """A table of text, for the terminal or the page to draw."""

    headings: list[str]
    rows: list[list[str]]
    labels: int = 1  # How many columns, from the left, hold words and not numbers.


def is_timer(runs: Sequence[LoggedRun], name: str) -> bool:
    return any(name in run.timers for run in runs)


def groups(runs: Sequence[LoggedRun]) -> dict[str, list[str]]:
    """The metrics' names by what precedes their first slash. Timers without one come last."""
    found: dict[str, list[str]] = {"": []}
    names = dict.fromkeys(name for run in runs for name in run.metrics)
    for name in sorted(names, key=lambda name: is_timer(runs, name)):
        group, slash, _ = name.partition("/")
        found.setdefault(group if slash else "timers" * is_timer(runs, name), []).append(name)
    return {group: members for group, members in found.items() if members}


def names(runs: Sequence[LoggedRun]) -> list[str]:
    return [name for members in groups(runs).values() for name in members]


def facts(run: LoggedRun) -> dict[str, str]:
    """The run's size, pace and code."""
    found = {}
    if run.info.attempts:
        hosts = run.info.attempts[-1].hosts
        count = len(set(hosts))
        found["ranks"] = f"{len(hosts)} on {count} hosts" if count > 1 else str(len(hosts))
    if run.metrics:
        series = run.metrics.values()
        first, last = min(s.step[0] for s in series), max(s.step[-1] for s in series)
        found["steps"] = f"{first:,} to {last:,}"
        found.update(_pace(run))
    if len(run.info.attempts) > 1:
        count = len(run.info.attempts) - 1
        found["resumed"] = "once" if count == 1 else f"{count} times"
    if run.info.attempts and (commit := run.info.attempts[-1].environment.get("git")):
        is_dirty = run.info.attempts[-1].environment.get("dirty")
        found["commit"] = visible(str(commit)[:7]) + (" (dirty)" if is_dirty else "")
    return found


def _pace(run: LoggedRun) -> dict[str, str]:
    """From the metric that is logged most. Medians leave out evaluations and restarts."""
    logged = [series for name, series in run.metrics.items() if name not in run.timers]
    series = max(logged or run.metrics.values(), key=lambda s: (len(s.step), s.weight.sum()))
    if len(series.step) < 2:
        return {}
    seconds = float(np.median(np.diff(series.time) / np.diff(series.step)))
    if seconds <= 0:
        return {}
    weight = float(np.median(series.weight))
    unweighted = not logged or np.array_equal(series.weight, series.ranks)
    rate = f"{number(1 / seconds)} steps/s" if unweighted else f"{number(weight / seconds)} items/s"
    return {"step time": duration(seconds), "throughput": rate}


def warnings(runs: Sequence[LoggedRun]) -> list[str]:
    several = len(runs) > 1
    return [f"{visible(run.name)}: " * several + text for run in runs for text in _warnings(run)]


def _warnings(run: LoggedRun) -> list[str]:
    is_explained = run.ending and run.status() is RunStatus.STOPPED
    found = [f"The run ended early: {visible(run.ending)}"] if is_explained else []
    for name, (step, ranks) in run.first_nonfinite.items():
        count = int(np.sum(~np.isfinite(run.metrics[name].mean)))
        found.append(
            f"{visible(name)} is not finite at {counted(count, 'step')}, "
            f"first at step {step:,} on {rank_list(ranks)}"
        )
    for name, timer in run.timers.items():
        if late := straggler(timer):
            rank, ratio = late
            found.append(
                f"rank {_rank_and_host(run, rank)} takes {ratio:.1f} times as long as the other "
                f"ranks in {visible(name)}"
            )
    return found


def per_call(timer: Timer) -> dict[int, float]:
    """Seconds by rank, for the ranks that used the timer."""
    pairs = zip(timer.seconds, timer.calls, strict=True)
    return {rank: seconds / calls for rank, (seconds, calls) in enumerate(pairs) if calls}


def straggler(timer: Timer) -> tuple[int, float] | None:
    """The rank that is well behind, and its time as a multiple of the others' median."""
    means = per_call(timer)
    if len(means) < 2:
        return None
    rank = max(means, key=means.__getitem__)
    own, usual = means.pop(rank), statistics.median(means.values())
    late = usual > 0 and own >= max(usual * _LATE_RATIO, usual + _LATE_SECONDS)
    return (rank, own / usual) if late else None


def _rank_and_host(run: LoggedRun, rank: int) -> str:
    hosts = run.info.attempts[-1].hosts if run.info.attempts else []
    several = len(set(hosts)) > 1 and rank < len(hosts)
    return f"{rank} on {visible(hosts[rank])}" if several else str(rank)


def _table(runs: Sequence[LoggedRun], headings: list[str], rows: list[list[str]]) -> Table:
    """The second column names the run, and is left out when there is only one."""
    if len(runs) > 1:
        return Table(headings, rows, labels=2)
    return Table([headings[0], *headings[2:]], [[row[0], *row[2:]] for row in rows])


def metric_table(runs: Sequence[LoggedRun], chosen: Sequence[str]) -> Table:
    rows = [
        [visible(name), visible(run.name), *_extremes(run.metrics[name])]
        for name in chosen
        for run in runs
        if name in run.metrics and name not in run.timers
    ]
    return _table(runs, ["metric", "run", "first", "last", "lowest", "highest", "last step"], rows)


def _extremes(series: Series) -> list[str]:
    finite = series.mean[np.isfinite(series.mean)]
    ends = [number(series.mean[0]), number(series.mean[-1])]
    extremes = [number(finite.min()), number(finite.max())] if len(finite) else ["-", "-"]
    return [*ends, *extremes, f"{series.step[-1]:,}"]


def timer_table(runs: Sequence[LoggedRun], chosen: Sequence[str]) -> Table:
    rows = [
        [visible(name), visible(run.name), *_timing(run, run.timers[name])]
        for name in chosen
        for run in runs
        if name in run.timers and any(run.timers[name].calls)
    ]
    return _table(runs, ["timer", "run", "mean", "total", "slowest rank", "its mean"], rows)


def _timing(run: LoggedRun, timer: Timer) -> list[str]:
    means = per_call(timer)
    rank = max(means, key=means.__getitem__)
    return [
        duration(sum(timer.seconds) / sum(timer.calls)),
        duration(sum(timer.seconds) / len(means)),
        _rank_and_host(run, rank),
        duration(means[rank]),
    ]
