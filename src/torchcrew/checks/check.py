"""A check's result, and how results are printed."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Literal

import msgspec
from msgspec import Struct

from torchcrew.text import counted, grouped, some

Status = Literal["ok", "skip", "warn", "fail"]
JSON_VERSION = 1
_WORST_FIRST: tuple[Status, ...] = ("fail", "warn", "ok", "skip")
_COLOURS = {"ok": 32, "skip": 2, "warn": 33, "fail": 31}
_MOST_LINES = 8


class Verdict(Struct, frozen=True):
    """One judgement of the facts: about a host or, without one, about the whole."""

    status: Status
    message: str
    remedy: str = ""
    host: str = ""


ok = partial(Verdict, "ok")
skip = partial(Verdict, "skip")
warn = partial(Verdict, "warn")
fail = partial(Verdict, "fail")


class Check(Struct, frozen=True):
    """One row of the output: the verdicts under one name, combined."""

    name: str
    status: Status
    message: str
    remedy: str = ""
    hosts: tuple[str, ...] = ()  # Those that a warning or a failure is about.


def combine(name: str, verdicts: Iterable[Verdict], *, name_hosts: bool = False) -> Check:
    """The worst status, and each distinct problem once, with the hosts that have it."""
    ordered = sorted(verdicts, key=lambda verdict: _WORST_FIRST.index(verdict.status))
    if not ordered:
        return Check(name, "skip", "an earlier failure leaves nothing to check")
    problems = [verdict for verdict in ordered if verdict.status in ("fail", "warn")]
    groups = grouped(problems or ordered, lambda verdict: verdict.message)
    lines = []
    # The limit is for many hosts that each have a problem. The first one's are all shown.
    first = ordered[0].host
    shown = [
        group
        for at, group in enumerate(groups)
        if at < _MOST_LINES or (first and group[0].host == first)
    ]
    for group in shown:
        hosts = [verdict.host for verdict in group if verdict.host]
        named = name_hosts and hosts and (problems or len(groups) > 1)
        lines.append(f"{some(hosts)}: {group[0].message}" if named else group[0].message)
    if len(groups) > len(shown):
        lines.append(f"and {len(groups) - len(shown)} more")
    remedies = dict.fromkeys(group[0].remedy for group in shown if group[0].remedy)
    culprits = dict.fromkeys(verdict.host for verdict in problems if verdict.host)
    return Check(name, ordered[0].status, "\n".join(lines), "\n".join(remedies), tuple(culprits))


def passed(checks: Iterable[Check]) -> bool:
    return all(check.status != "fail" for check in checks)


def as_text(checks: Sequence[Check], *, colour: bool = False) -> str:
    width = max(len(check.name) for check in checks) + 2
    margin = "\n" + " " * (6 + width)
    rows = []
    for check in checks:
        status = f"{check.status.upper() if check.status == 'fail' else check.status:6}"
        if colour:
            status = f"\x1b[{_COLOURS[check.status]}m{status}\x1b[0m"
        lines = [*check.message.splitlines(), *(f"-> {r}" for r in check.remedy.splitlines())]
        rows.append(f"{status}{check.name:{width}}{margin.join(lines)}")
    statuses = [check.status for check in checks]
    failures, warnings = statuses.count("fail"), statuses.count("warn")
    total = counted(failures, "failure") if failures else "Passed"
    rows.append(f"\n{total}{', with ' + counted(warnings, 'warning') if warnings else ''}.")
    return "\n".join(rows)


def show(checks: Sequence[Check], details: Mapping[str, object], *, as_json: bool) -> int:
    """Print them, and return the exit status. Only JSON has the details."""
    if as_json:
        whole = {"version": JSON_VERSION, "passed": passed(checks), "checks": checks, **details}
        print(json.dumps(json.loads(msgspec.json.encode(whole)), indent=2))
    else:
        print(as_text(checks, colour=os.isatty(1) and not os.environ.get("NO_COLOR")))
    return 0 if passed(checks) else 1
