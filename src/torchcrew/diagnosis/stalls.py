"""Why a run does not move, read from one snapshot of each rank."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from torchcrew.diagnosis.observations import Call, Snapshot
from torchcrew.diagnosis.report import (
    MOST_DETAILED,
    STALL_STATUS,
    HangKind,
    HangVerdict,
    Report,
    same_places,
)
from torchcrew.diagnosis.sources import place
from torchcrew.text import grouped

_MOST_PLACES = 4
_PROMPT = re.compile(r"\binput\(|\bstdin\b")
_PROMPTING_FILES = ("pdb.py", "cmd.py", "code.py", "getpass.py")
_Found = tuple[HangVerdict, Snapshot | None, bool]  # With its culprit, and whether that is a guess.


class Stall(Struct, frozen=True):
    """A stall's report, with what the hub needs in order to act on it."""

    report: Report
    place: Hashable  # Equal for stalls that a user has no need to read twice.
    permanent: bool = False  # The awaited rank has exited.
    idle: float = math.inf  # Seconds since a rank that may yet come has last worked.


def diagnose(snapshots: Sequence[Snapshot], seconds: float, still: bool = False) -> Stall | None:
    """None when nobody waits, or when the wait is one that may take any time.

    `still` says that nothing has moved on any rank, which is a stall even if nobody waits.
    """
    ranks = {each.rank: each for each in sorted(snapshots, key=lambda each: each.rank)}
    waits = {rank: each.wait for rank, each in ranks.items() if each.wait and not each.excused}
    live = [each for each in ranks.values() if each.state != "exited"]
    if waits:
        # Thousands of ranks wait in the same few calls, so each call is looked at once.
        calls = list({_identity(call): call for call in waits.values()}.values())
        found = _mismatch(calls, ranks) or _absence(calls, ranks) or _all_wait(waits, ranks)
    elif still and live and not any(each.excused or _awaits_user(each) for each in live):
        verdict = HangVerdict(HangKind.STILL, Call("", ""), None, tuple(e.rank for e in live))
        found = verdict, None if live[1:] else live[0], True
    else:
        return None
    hang, culprit, likely = found
    if culprit and culprit.excused:
        return None
    waiter = ranks[min(waits)] if waits else live[0]
    first = culprit or waiter
    ordered = sorted(ranks.values(), key=lambda each: each is not first)
    places = same_places(ordered)
    elsewhere = tuple(rank for group, _ in places[_MOST_PLACES:] for rank in group)
    permanent = hang.kind is HangKind.EXITED
    report = Report(
        verdict=replace(
            hang, seconds=seconds, places=tuple(places[:_MOST_PLACES]), elsewhere=elsewhere
        ),
        status=1 if permanent else STALL_STATUS,
        rank=culprit.rank if culprit else None,
        host=culprit.host if culprit else None,
        likely=likely,
        snapshots=tuple(ordered[:MOST_DETAILED]),
    )
    # Where the others wait, since a rank that is only slow is found at another line each time.
    where = report.rank, hang.kind, place(waiter.stack)
    coming = [each for each in live if each.rank not in waits and hang.kind is HangKind.ABSENT]
    idle = min((each.idle for each in coming if each.idle is not None), default=math.inf)
    return Stall(report, where, permanent, idle)


def seconds_since_work(snapshots: Sequence[Snapshot]) -> float:
    """Since a rank that the longest wait needs last communicated in a group without the waiter.

    Some ranks may train while others have nothing to do. A group that holds the waiter does not
    count, since its calls can only be those of a thread, such as a heartbeat.
    """
    waits = [(each.rank, each.wait) for each in snapshots if each.wait and not each.excused]
    if not waits:
        return math.inf
    waiter, wait = max(waits, key=lambda pair: pair[1].waited or 0)
    needed = _members(wait, {each.rank: each for each in snapshots})
    calls = (call for each in needed if each.rank != waiter for call in each.calls)
    ages = (call.age for call in calls if call.members and waiter not in call.members)
    return min((age for age in ages if age is not None), default=math.inf)


def _awaits_user(rank: Snapshot) -> bool:
    """Whether it stands at a prompt of its own."""
    return any(
        _PROMPT.search(frame.code) if frame.user else frame.file in _PROMPTING_FILES
        for frame in rank.stack[-1:]
    )


def is_deadlock(snapshots: Sequence[Snapshot], seconds: float) -> bool:
    """Whether each rank that lives has waited this long, in a call that does no work."""
    ranks = {each.rank: each for each in snapshots}
    waits = [each.wait for each in snapshots if each.state != "exited"]
    if not all(call and (call.waited or 0) >= seconds for call in waits):
        return False
    calls = list({_identity(call): call for call in waits if call}.values())
    return bool(_mismatch(calls, ranks)) or not any(_may_work(call, ranks) for call in calls)


def _may_work(call: Call, ranks: Mapping[int, Snapshot]) -> bool:
    """A call in which all of its members take part may only be slow."""
    members = _members(call, ranks)
    if call.kind == "collective":
        is_joining = call.operation == "init_process_group"
        return not is_joining and all(_has_entered(member, call) for member in members)
    theirs = {member.wait.kind for member in members if member.wait} - {"collective"}
    return "unknown" in theirs or bool(theirs - {call.kind})


def _identity(call: Call) -> Hashable:
    return call.group, call.number, call.operation, call.members


def _members(call: Call, ranks: Mapping[int, Snapshot]) -> list[Snapshot]:
    return [ranks[rank] for rank in call.members or ranks if rank in ranks]


def _mismatch(calls: list[Call], ranks: Mapping[int, Snapshot]) -> _Found | None:
    """Ranks made different calls at the same place in a group's sequence."""
    for call in sorted(calls, key=lambda call: call.number):
        made = [
            (member, theirs)
            for member in _members(call, ranks)
            for theirs in member.calls
            if call.number and (theirs.group, theirs.number) == (call.group, call.number)
        ]
        sides = sorted(grouped(made, lambda pair: (pair[1].operation, pair[1].tensors)), key=len)
        if len(sides) > 1:
            (culprit, odd), usual = sides[0][0], sides[-1][0][1]
            others = tuple(member.rank for member, _ in sides[-1])
            tied = len(sides[0]) == len(sides[1])
            return HangVerdict(HangKind.MISMATCH, odd, usual, others), culprit, tied
    return None


def _has_entered(member: Snapshot, call: Call) -> bool:
    if call.number:
        return any(each.group == call.group and each.number >= call.number for each in member.calls)
    return member.wait is not None and _identity(member.wait) == _identity(call)


def _absence(calls: list[Call], ranks: Mapping[int, Snapshot]) -> _Found | None:
    """A rank is awaited, and itself waits for nobody."""
    absent = [
        (member, call)
        for call in calls
        for member in _members(call, ranks)
        if (member.wait is None or member.excused) and not _has_entered(member, call)
    ]
    if not absent:
        return None

    def blame_order(pair: tuple[Snapshot, Call]) -> tuple[int, ...]:
        member, call = pair
        # One that has exited may have done its part first, as in a gather. Blaming it ends the run.
        exited = member.state == "exited"
        # A rank that does not answer may only be slow to, and may have arrived after all.
        unseen = member.state in ("busy", "unwatched") and not member.calls
        return exited, member.excused, unseen, not call.members, member.rank, call.number

    culprit, call = min(absent, key=blame_order)
    if culprit.state == "exited" and (late := _busy_elsewhere(calls, ranks)):
        return late
    guess = call.kind == "unknown" and len({member.rank for member, _ in absent}) > 1
    kind = HangKind.EXITED if culprit.state == "exited" else HangKind.ABSENT
    return HangVerdict(kind, call), culprit, guess or culprit.state == "unwatched"


def _busy_elsewhere(calls: list[Call], ranks: Mapping[int, Snapshot]) -> _Found | None:
    """A rank is awaited while it is in another call that may only be slow. It may yet come."""
    working = {_identity(c) for c in calls if c.kind != "unknown" and _may_work(c, ranks)}
    for call in calls:
        for member in _members(call, ranks):
            is_busy = member.wait and _identity(member.wait) in working
            if is_busy and not _has_entered(member, call):
                return HangVerdict(HangKind.ABSENT, call), member, True
    return None


def _all_wait(waits: Mapping[int, Call], ranks: Mapping[int, Snapshot]) -> _Found:
    """Every awaited rank waits too, or has done its part."""
    sides = sorted(grouped(waits, lambda rank: _identity(waits[rank])), key=len)
    rank = sides[0][0]
    # The CPU runs ahead, so a rank whose device hangs enters the call like any other.
    behind = [each for each in waits if not waits[each].started]
    if len(sides) == 1 and 0 < len(behind) < len(waits):
        return HangVerdict(HangKind.DEVICE_BEHIND, waits[behind[0]]), ranks[behind[0]], False
    if len(sides) == 1:
        return HangVerdict(HangKind.UNFINISHED, waits[rank]), None, False
    tied, most = len(sides[0]) == len(sides[1]), tuple(sides[-1])
    return HangVerdict(HangKind.DEADLOCK, waits[rank], waits[most[0]], most), ranks[rank], tied
