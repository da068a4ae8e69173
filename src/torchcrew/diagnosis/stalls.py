"""Why a run does not move, read from one snapshot of each rank."""

from collections.abc import Hashable, Mapping, Sequence

from msgspec import Struct

from torchcrew.diagnosis.observations import MOST_DETAILED, Call, Report, Snapshot
from torchcrew.diagnosis.sources import place, stack_lines
from torchcrew.text import grouped, headline, rank_list, subject

STALL_STATUS = 124
_MOST_GROUPS = 4
_STATES = {
    "running": ("is at", "are at"),
    "busy": ("holds the GIL at", "hold the GIL at"),
    "stopped": ("is stopped; kill -CONT resumes it", "are stopped; kill -CONT resumes them"),
    "paused": ("is paused in the debugger at", "are paused in the debugger at"),
    "exited": ("has exited", "have exited"),
    "unwatched": ("shows no Python stack", "show no Python stack"),
}


class Stall(Struct, frozen=True):
    report: Report
    place: Hashable  # Equal for stalls that a user has no need to read twice.
    hopeless: bool = False  # The awaited rank has exited.


class _Verdict(Struct, frozen=True):
    culprit: Snapshot
    what: str
    likely: bool = False


def diagnose(snapshots: Sequence[Snapshot], seconds: float) -> Stall | None:
    """None when nobody waits, or when the wait is one that may take any time."""
    ranks = {each.rank: each for each in sorted(snapshots, key=lambda each: each.rank)}
    waits = {rank: each.wait for rank, each in ranks.items() if each.wait and not each.excused}
    if not waits:
        return None
    # Thousands of ranks wait in the same few calls, so each call is looked at once.
    calls = list({_identity(call): call for call in waits.values()}.values())
    duration = f"for {seconds:.0f} s"
    verdict = _mismatch(calls, ranks, duration) or _absence(calls, ranks, duration)
    if verdict is None:
        verdict = _deadlock(waits, ranks, duration)
    culprit = verdict.culprit
    if culprit.excused:
        return None
    first = headline(culprit.rank, culprit.host, verdict.what, verdict.likely)
    ordered = sorted(ranks.values(), key=lambda each: each is not culprit)
    hopeless = culprit.state == "exited"
    report = Report(
        text="\n".join([first, *describe(ordered, brief=True)]),
        status=1 if hopeless else STALL_STATUS,
        rank=culprit.rank,
        host=culprit.host,
        likely=verdict.likely,
        snapshots=tuple(ordered[:MOST_DETAILED]),
    )
    return Stall(report, (culprit.rank, culprit.state, place(culprit.stack)), hopeless)


def _identity(call: Call) -> Hashable:
    return call.group, call.number, call.operation, call.members


def _name(call: Call, *, tensors: bool = False) -> str:
    name = f"{call.operation} #{call.number}" if call.number else call.operation
    if tensors and call.tensors:
        name += f" of {call.tensors}"
    if call.members and call.number:
        name += f" (group of {rank_list(call.members)})"
    return name


def _members(call: Call, ranks: Mapping[int, Snapshot]) -> list[Snapshot]:
    return [ranks[rank] for rank in call.members or ranks if rank in ranks]


def _mismatch(calls: list[Call], ranks: Mapping[int, Snapshot], duration: str) -> _Verdict | None:
    """Ranks made different calls at the same place in a group's sequence."""
    for call in sorted(calls, key=lambda call: call.number):
        made = [
            (member, theirs)
            for member in _members(call, ranks)
            for theirs in member.calls
            if call.number and (theirs.group, theirs.number) == (call.group, call.number)
        ]
        sides = grouped(made, lambda pair: (pair[1].operation, pair[1].tensors))
        if len(sides) > 1:
            sides.sort(key=len)
            (culprit, odd), usual = sides[0][0], sides[-1][0][1]
            others = rank_list(member.rank for member, _ in sides[-1])
            what = (
                f"called {_name(odd, tensors=True)} where {others} called "
                f"{_name(usual, tensors=True)}, and nothing has moved {duration}"
            )
            return _Verdict(culprit, what, likely=len(sides[0]) == len(sides[1]))
    return None


def _has_entered(member: Snapshot, call: Call) -> bool:
    if call.number:
        return any(each.group == call.group and each.number >= call.number for each in member.calls)
    return member.wait is not None and _identity(member.wait) == _identity(call)


def _absence(calls: list[Call], ranks: Mapping[int, Snapshot], duration: str) -> _Verdict | None:
    """A rank is awaited, and itself waits for nobody."""
    absent = [
        (member, call)
        for call in calls
        for member in _members(call, ranks)
        if (member.wait is None or member.excused) and not _has_entered(member, call)
    ]
    if not absent:
        return None

    def innocence(pair: tuple[Snapshot, Call]) -> tuple[int, ...]:
        member, call = pair
        # One that has exited may have done its part first, as in a gather. Blaming it ends the run.
        exited = member.state == "exited"
        # A rank that does not answer may only be slow to, and may have arrived after all.
        unseen = member.state in ("busy", "unwatched")
        return exited, member.excused, unseen, not call.members, member.rank, call.number

    culprit, call = min(absent, key=innocence)
    guess = call.group == "unknown" and len({member.rank for member, _ in absent}) > 1
    if culprit.state == "exited":
        what = f"exited with status 0, and other ranks have waited in {_name(call)} {duration}"
    elif call.group == "peer":
        what = f"has not answered a {call.operation.split()[0]} {duration}"
    else:
        what = f"has not entered {_name(call)} {duration}"
    return _Verdict(culprit, what, guess or culprit.state == "unwatched")


def _deadlock(waits: Mapping[int, Call], ranks: Mapping[int, Snapshot], duration: str) -> _Verdict:
    """Every awaited rank waits too."""
    sides = sorted(grouped(waits, lambda rank: _identity(waits[rank])), key=len)
    rank = sides[0][0]
    what = f"has waited in {_name(waits[rank])} {duration}"
    if len(sides) == 1:
        what += ", although every rank has entered it: check the network and the devices"
        return _Verdict(ranks[rank], what, likely=True)
    others = f"{rank_list(sides[-1])} {'wait' if sides[-1][1:] else 'waits'}"
    what += f", while {others} in {_name(waits[sides[-1][0]])}"
    return _Verdict(ranks[rank], what, likely=len(sides[0]) == len(sides[1]))


def describe(snapshots: Sequence[Snapshot], *, brief: bool = False) -> list[str]:
    """Where each rank is, with those at the same place grouped."""

    def whereabouts(each: Snapshot) -> Hashable:
        waiting = each.wait and _name(each.wait, tensors=True)
        stack = tuple(stack_lines(each.stack, 100))
        return each.state, waiting, stack, each.handling, each.thread_error

    groups = grouped(snapshots, whereabouts)
    shown = groups[:_MOST_GROUPS] if brief else groups
    lines = []
    for group in shown:
        first = group[0]
        verbs = _STATES[first.state]
        if first.wait and first.state == "running":
            name = _name(first.wait, tensors=True)
            verbs = (f"waits in {name} at", f"wait in {name} at")
        heading = subject((each.rank for each in group), *verbs)
        lines.append(f"{heading}:" if first.stack else f"{heading.removesuffix(' at')}.")
        lines += stack_lines(first.stack, (5 if group is groups[0] else 3) if brief else 100)
        if first.handling:
            lines.append(f"  While handling {first.handling}")
        if first.thread_error:
            lines.append(f"  Earlier, {first.thread_error}")
    if rest := [each.rank for group in groups[len(shown) :] for each in group]:
        lines.append(f"{subject(rest, 'is', 'are')} elsewhere: see torchcrew stacks.")
    return lines
