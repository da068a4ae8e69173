"""torchcrew runs, and what status, logs and stop do for one run."""

import json
import shlex
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from torchcrew.client.jobs import runs as known_runs
from torchcrew.client.jobs.logs import show_log_file, show_recent_output
from torchcrew.client.jobs.runs import KnownRun
from torchcrew.client.options.parser import Parser
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.system.run_records import AttemptRecord
from torchcrew.text import counted, rank_list, say, some, visible

_MOST_LISTED = 20
_MOST_COMMAND, _MOST_REASON = 60, 110


def runs(argv: list[str]) -> int:
    parser = Parser("runs", "List your past and live runs, newest first, or show all about one.")
    parser.add_argument("run", nargs="?", metavar="ID", help="a run's id, or the start of it")
    parser.add_argument("--all", action="store_true", help=f"not only the last {_MOST_LISTED}")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    args = parser.parse_args(argv)
    found = known_runs.all_runs() if args.run is None else [known_runs.find(args.run)]
    if args.json:
        print(json.dumps(list(map(as_json, found)), indent=2))
    elif args.run:
        print(details(found[0]))
    elif found:
        shown = [
            run for at, run in enumerate(found) if args.all or run.may_live or at < _MOST_LISTED
        ]
        print(table(shown))
        if older := len(found) - len(shown):
            say(f"--all shows {counted(older, 'older run')} too")
    else:
        say("no run has been recorded")
    return 0


def list_live(name: str, args: Namespace) -> int | None:
    """For a command that names no run where there is no job file. None if no run is live."""
    if not (live := [run for run in known_runs.all_runs() if run.state in ("queued", "running")]):
        return None
    print(json.dumps(list(map(as_json, live)), indent=2) if vars(args).get("json") else table(live))
    if name != "status":
        raise UsageError(f"there is no job file here, so name a run: torchcrew {name} ID")
    return 0


def _status(args: Namespace) -> int:
    run = known_runs.find(args.run)
    paused: list[int] = []
    if run.state == "running" and run.record.hub:
        with suppress(TorchcrewError), known_runs.connection(run) as (status, _):
            paused = status.paused
    if args.json:
        print(json.dumps({**as_json(run), "paused": paused}, indent=2))
    else:
        print(details(run, paused))
    return 0 if run.may_live else 1


def _logs(args: Namespace) -> int:
    run = known_runs.find(args.run)
    record = run.record
    if record.job_id:
        show_log_file(run, follow=args.follow)
        return 0
    if not run.may_live:
        where = f"is in {record.log}" if record.log else "was not kept, as --log-dir would have"
        raise TorchcrewError(
            f"run {record.id} has ended, and its output {where}. "
            f"To see how it ended: torchcrew runs {record.id}"
        )
    with known_runs.connection(run) as (_, channel):
        return show_recent_output(channel, follow=args.follow)


def _stop(args: Namespace) -> int:
    run = known_runs.find(args.run)
    if run.may_live:
        known_runs.stop(run)
    say(f"run {run.record.id} {'has' if run.may_live else 'had already'} ended")
    return 0


COMMANDS = {"status": _status, "logs": _logs, "stop": _stop}


def as_json(run: KnownRun) -> dict[str, Any]:
    record, last = run.record, _last_attempt(run)
    names = "command cwd started ended status report commit dirty scheduler job_id log"
    return {
        "id": record.id,
        "state": run.state,
        **{name: getattr(record, name) for name in names.split()},
        "host": record.launcher and record.launcher.host,
        "hosts": last.hosts,
        "world_size": last.world_size or None,
        "attempts": msgspec.to_builtins(record.attempts),
    }


def table(found: Sequence[KnownRun]) -> str:
    """A row for each, and under one that did not finish, the first line of the reason."""
    rows = [("id", "started", "time", "state", "ranks", "commit", "command")]
    for run in found:
        record = run.record
        commit = (record.commit or "")[:7] + "+" * bool(record.dirty)
        when = _when(record.started), _duration(run)
        command = _clipped(shlex.join(record.command), _MOST_COMMAND)
        rows.append((record.id, *when, _state(run), _ranks(_last_attempt(run), 1), commit, command))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row, report in zip(rows, [None, *(run.record.report for run in found)], strict=True):
        lines.append("  ".join(map(str.ljust, row, widths)).rstrip())
        if report:
            lines.append("  " + _clipped(report.partition("\n")[0], _MOST_REASON))
    return _visible("\n".join(lines))


def details(run: KnownRun, paused: Sequence[int] = ()) -> str:
    record = run.record
    tree = {True: ", with uncommitted changes", False: ", clean", None: ""}[record.dirty]
    rows = {
        "run": record.id,
        "state": _state(run),
        "command": shlex.join(record.command),
        "folder": record.cwd + (f" on {record.launcher.host}" if record.launcher else ""),
        "commit": record.commit and record.commit + tree,
        "started": _when(record.started),
        "time": _duration(run),
        "ranks": _ranks(_last_attempt(run), 8),
        "paused": paused and f"{rank_list(paused)}; attach with torchcrew debug {record.id}",
        "job": record.job_id and f"{record.job_id} ({record.scheduler})",
        "log": record.log,
    }
    lines = [f"{name + ':':9}{value}" for name, value in rows.items() if value]
    for number, each in enumerate(record.attempts[:-1], record.earlier_attempts):
        how = (each.report or "it left no ending").partition("\n")[0]
        lines.append(f"attempt {number}, {_when(each.started)}, {_ranks(each, 2)}: {how}")
    return _visible("\n".join([*lines, *(["", record.report] if record.report else [])]))


def _last_attempt(run: KnownRun) -> AttemptRecord:
    return run.record.attempts[-1] if run.record.attempts else AttemptRecord(0, [], 0)


def _state(run: KnownRun) -> str:
    record = run.record
    count = len(record.attempts) + record.earlier_attempts
    state = f"{run.state} ({record.status})" if record.status else run.state
    return f"{state}, {count} attempts" if count > 1 else state


def _ranks(attempt: AttemptRecord, most_hosts: int) -> str:
    return f"{attempt.world_size} on {some(attempt.hosts, most_hosts)}" if attempt.hosts else ""


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def _duration(run: KnownRun) -> str:
    """Of a job, with its time in the queue."""
    if run.state in ("unknown", "ended"):
        return ""
    seconds = max(0, round((run.record.ended or time.time()) - run.record.started))
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _clipped(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most - 3]}..."


def _visible(text: str) -> str:
    """An argument or an exception's message must not steer the terminal."""
    return "\n".join(map(visible, text.split("\n")))
