"""A verdict on a run as a value, and the text and the JSON that it is printed as."""

import signal
from collections.abc import Hashable, Sequence
from enum import Enum, auto

import msgspec
from msgspec import Struct

from torchcrew.diagnosis.observations import Call, Category, Raised, RankExit, SafeStep, Snapshot
from torchcrew.diagnosis.sources import place, stack_lines
from torchcrew.diagnosis.torch_output import category_of
from torchcrew.text import (
    grouped,
    headline,
    how_it_ended,
    rank_list,
    shortened,
    signal_name,
    subject,
)

MOST_DETAILED = 32  # The ranks whose endings or snapshots a report keeps.
JSON_VERSION = 1
STALL_STATUS = 124

Ranks = tuple[int, ...]

_STATES = {
    "running": ("is at", "are at"),
    "busy": ("holds the GIL at", "hold the GIL at"),
    "stopped": ("is stopped; kill -CONT resumes it", "are stopped; kill -CONT resumes them"),
    "paused": ("is paused in the debugger at", "are paused in the debugger at"),
    "exited": ("has exited", "have exited"),
    "unwatched": ("shows no Python stack", "show no Python stack"),
}
_HINTS = {
    Category.SIZE_MISMATCH: (
        "Gloo got more data than this rank expected: the ranks' tensors differ in size."
    ),
    Category.NO_SUCH_DEVICE: (
        "It sees no such GPU. If the script sets CUDA_VISIBLE_DEVICES, export that instead, "
        "or start fewer ranks with -n."
    ),
}
_HUNG_DEVICE = (
    "A kernel may hang on one rank's device, or the network may be down. "
    "Under NCCL, TORCH_NCCL_ENABLE_TIMING=1 lets a stall report name that rank."
)
_NO_MOVEMENT = "No rank, and no process that one has started, is computing, reading or writing."


class FailureKind(Enum):
    """What a failure's blame rests on."""

    OWN_EXIT = auto()  # The way in which the culprit ended.
    SUSPECT = auto()  # Only victims ended, and the report's first snapshot was not waiting.
    ALL_TIMED_OUT = auto()  # Nothing: every rank was waiting.


class FailureVerdict(Struct, frozen=True, kw_only=True, tag=True):
    """The verdict on a run whose ranks have failed."""

    kind: FailureKind
    ending: RankExit  # The culprit's, or else the first victim's.
    alike: Ranks  # They failed in the same way.
    others: tuple[tuple[Ranks, RankExit], ...]  # They failed in other ways.
    unlisted: Ranks  # They failed in yet other ways.
    witness: RankExit | None  # A victim of a rank that left without an error.
    victims: Ranks
    stopped: Ranks
    logs: str | None
    full: bool  # The whole traceback is wanted.


class HangKind(Enum):
    """Why a call, or the whole run, does not finish."""

    ABSENT = auto()  # The culprit has not made it.
    EXITED = auto()  # The culprit never will.
    MISMATCH = auto()  # The culprit made it, where the other ranks made another.
    DEADLOCK = auto()  # The culprit waits in it, and the other ranks in another.
    DEVICE_BEHIND = auto()  # The culprit made it, but its device has not reached it.
    UNFINISHED = auto()  # It is not known: every rank has made it.
    STILL = auto()  # No rank is seen to wait for another, and nothing moves.


class HangVerdict(Struct, frozen=True, tag=True):
    """The verdict on a run that does not move."""

    kind: HangKind
    call: Call
    other_call: Call | None = None
    other_ranks: Ranks = ()
    seconds: float = 0.0
    places: tuple[tuple[Ranks, Snapshot], ...] = ()  # The culprit's comes first.
    elsewhere: Ranks = ()


class Report(Struct, frozen=True, kw_only=True):
    """A verdict, with the culprit and the evidence. `rank` is None if no rank can be blamed."""

    verdict: FailureVerdict | HangVerdict
    status: int
    rank: int | None = None
    host: str | None = None
    likely: bool = False
    attempt: int = 0
    endings: tuple[RankExit, ...] = ()
    snapshots: tuple[Snapshot, ...] = ()
    later: tuple[str, ...] = ()  # The lines for exceptions that came as the run was ending.
    safe: tuple[SafeStep, ...] = ()  # For each directory that the run autosaves into.
    repeated: bool = False  # The user has just seen its details.

    @property
    def headline(self) -> str:
        """The first line. Scripts read it, so it keeps its shape."""
        if isinstance(self.verdict, HangVerdict):
            what = _what_hangs(self.verdict)
        else:
            what = shortened([_what_failed(self.verdict, self.snapshots)], 1)[0]
        if self.rank is None:
            return f"Root cause: unknown: {what}"
        return headline(self.rank, self.host or "", what, self.likely)

    @property
    def details(self) -> str:
        """The lines below the headline."""
        if self.repeated:
            return "The ranks had not moved since the report above, and were stopped."
        if isinstance(self.verdict, HangVerdict):
            return "\n".join(_hang_lines(self.verdict))
        return "\n".join(_failure_lines(self.verdict, self.snapshots) + _closing(self.verdict))

    @property
    def text(self) -> str:
        lines = self.headline, self.details, *self.later, *map(safe_line, self.safe)
        return "\n".join(filter(None, lines))

    def to_json(self) -> bytes:
        """The contents of report.json."""
        names = ("text", "status", "rank", "host", "likely", "attempt", "endings", "snapshots")
        stored = {"version": JSON_VERSION, **{name: getattr(self, name) for name in names}}
        return msgspec.json.format(msgspec.json.encode(stored)) + b"\n"


def safe_line(safe: SafeStep) -> str:
    obstacle = safe.obstacle.partition("\n")[0].removesuffix(".")  # It may be an error's text.
    if safe.step is None:
        return f"No step could be saved in {safe.directory}: {obstacle}."
    how = ", saved at the failure" if safe.at_failure else ","
    line = f"The run is safe at step {safe.step}{how} in {safe.directory}."
    if safe.lost:
        line += f" A resume is inexact: the random state of {rank_list(safe.lost)} is lost."
    return f"{line} No later step could be saved: {obstacle}." if obstacle else line


def _what_failed(failure: FailureVerdict, suspects: Sequence[Snapshot]) -> str:
    if failure.kind is FailureKind.OWN_EXIT:
        return _what_happened(failure.ending)
    if failure.kind is FailureKind.ALL_TIMED_OUT:
        return "a collective timed out, although no rank was seen to be missing from it"
    if suspects[0].handling:
        return f"raised {suspects[0].handling}, and is still handling it"
    if category_of(failure.ending) is Category.TIMEOUT:
        return "kept the other ranks waiting until they timed out"
    return "dropped its connections to the other ranks"


def _summary(raised: Raised) -> str:
    message = raised.message.strip().partition("\n")[0]
    return raised.type + (f": {message}" if message else "")


def _what_happened(ending: RankExit, *, plural: bool = False) -> str:
    if ending.error and ending.error.handling:
        return f"raised {ending.error.handling}, and then failed to communicate in its handler"
    if ending.raised:
        return f"raised {_summary(ending.raised)}"
    was = "were" if plural else "was"
    if ending.lost:
        return f"{was} lost: {ending.lost}"
    status = ending.status or 0
    if status < 0:
        cause = ": out of memory" if ending.out_of_memory else ""
        return f"{was} killed by {signal_name(-status)}{cause}"
    if status == 0:
        return "exited with status 0 while other ranks still needed it"
    message = ending.exit_message.partition("\n")[0]
    if ending.caught and not message:
        return f"{how_it_ended(status)} after {_summary(ending.caught)}"
    return how_it_ended(status) + (f": {message}" if message else "")


def _failure_lines(failure: FailureVerdict, suspects: Sequence[Snapshot]) -> list[str]:
    if failure.kind is FailureKind.SUSPECT:
        return [*stack_lines(suspects[0].stack), *_victim_lines(failure.ending)]
    if failure.kind is FailureKind.ALL_TIMED_OUT:
        return [*_victim_lines(failure.ending), _HUNG_DEVICE]
    lines = _culprit_lines(failure.ending, failure.full)
    if failure.witness:
        lines += _victim_lines(failure.witness)
    if failure.alike:
        lines.append(f"{subject(failure.alike)} failed in the same way.")
    lines += [ending_line(f"{subject(ranks)} also", ranks, each) for ranks, each in failure.others]
    if failure.unlisted:
        lines.append(f"{subject(failure.unlisted)} also failed.")
    return lines


def ending_line(start: str, ranks: Ranks, ending: RankExit) -> str:
    frame = place(ending.stack)
    where = f" ({frame.file}, line {frame.line})" if frame else ""
    return shortened([f"{start} {_what_happened(ending, plural=len(ranks) > 1)}{where}"], 1)[0]


def _victim_lines(victim: RankExit) -> list[str]:
    first = f"Rank {victim.rank} {_what_happened(victim)}"
    return [*shortened([first], 1), *stack_lines(victim.stack, 2)]


def _culprit_lines(culprit: RankExit, full: bool) -> list[str]:
    if full and culprit.error:
        return culprit.error.text.splitlines()
    raised = culprit.raised
    more = (raised.message.strip() if raised else culprit.exit_message).splitlines()[1:]
    lines = stack_lines(culprit.stack, 4 if len(more) > 4 else 6)
    lines += shortened([f"  {line}" for line in more if line.strip(" ^~")], 10)
    if raised:
        causes = (cause.partition("\n")[0] for cause in raised.causes[-2:])
        lines += shortened([f"  It followed {cause}" for cause in causes], 2)
    elif culprit.stderr_hidden:
        lines += shortened([f"  | {line}" for line in culprit.stderr.splitlines()[-5:]], 5)
    if culprit.thread_error:
        lines.append(f"  Earlier, {culprit.thread_error}")
    if hint := _hint(culprit):
        lines.append(f"  {hint}")
    return lines


def _hint(culprit: RankExit) -> str | None:
    category = category_of(culprit)
    if category is Category.WORKER_KILLED and culprit.out_of_memory:
        return "The kernel killed it: out of memory. Use fewer workers, or ask for more memory."
    if any(not last.user and last.file in ("bdb.py", "pdb.py") for last in culprit.stack[-1:]):
        return "pdb was quit, or had no input. breakpoint() gives a prompt on any rank."
    if culprit.status in (-signal.SIGUSR1, -signal.SIGUSR2):
        return "It has no handler for that signal. autosave() and should_stop() install one."
    if culprit.status == 0:
        return "Every rank must make the same collective calls before any of them ends."
    return _HINTS.get(category)


def _closing(failure: FailureVerdict) -> list[str]:
    sentences = []
    if failure.kind is FailureKind.ALL_TIMED_OUT:
        sentences.append(f"{subject(failure.victims)} gave up waiting.")
    elif failure.victims:
        lost = subject(failure.victims, "then lost its", "then lost their")
        sentences.append(f"{lost} connection to it.")
    if failure.stopped:
        sentences.append(f"{subject(failure.stopped, 'was', 'were')} stopped.")
    if failure.logs:
        sentences.append(f"Logs: {failure.logs}")
    return [" ".join(sentences)] if sentences else []


def _call_name(call: Call, *, tensors: bool = False) -> str:
    if call.peer is not None:
        return f"{call.kind} {'to' if call.kind == 'send' else 'from'} rank {call.peer}"
    name = f"{call.operation} #{call.number}" if call.number else call.operation
    if tensors and call.tensors:
        name += f" of {call.tensors}"
    if call.members and call.number:
        name += f" (group of {rank_list(call.members)})"
    return name


def _what_hangs(hang: HangVerdict) -> str:
    call, duration = _call_name(hang.call), f"for {hang.seconds:.0f} s"
    others, other_call = rank_list(hang.other_ranks), hang.other_call or hang.call
    match hang.kind:
        case HangKind.ABSENT if hang.call.peer is not None:
            return f"has not answered a {hang.call.kind} {duration}"
        case HangKind.ABSENT:
            return f"has not entered {call} {duration}"
        case HangKind.EXITED:
            return f"exited with status 0, and other ranks have waited in {call} {duration}"
        case HangKind.MISMATCH:
            odd, usual = (_call_name(each, tensors=True) for each in (hang.call, other_call))
            return f"called {odd} where {others} called {usual}, and nothing has moved {duration}"
        case HangKind.DEADLOCK:
            wait = "wait" if hang.other_ranks[1:] else "waits"
            theirs = _call_name(other_call)
            return f"has waited in {call} {duration}, while {others} {wait} in {theirs}"
        case HangKind.DEVICE_BEHIND:
            return f"has queued {call}, but its device has been busy with earlier work {duration}"
        case HangKind.UNFINISHED:
            return f"{call} has not finished {duration}, although every rank has entered it"
        case HangKind.STILL if len(hang.other_ranks) == 1:
            return f"hangs: nothing has moved {duration}"
        case HangKind.STILL:
            return f"a likely hang: nothing has moved on any rank {duration}"


def _hang_lines(hang: HangVerdict) -> list[str]:
    lines = []
    for index, (ranks, snapshot) in enumerate(hang.places):
        lines += _place_lines(ranks, snapshot, 3 if index else 5)
    if hang.elsewhere:
        lines.append(f"{subject(hang.elsewhere, 'is', 'are')} elsewhere: see torchcrew stacks.")
    hint = {HangKind.UNFINISHED: _HUNG_DEVICE, HangKind.STILL: _NO_MOVEMENT}.get(hang.kind)
    return [*lines, hint] if hint else lines


def same_places(snapshots: Sequence[Snapshot]) -> list[tuple[Ranks, Snapshot]]:
    """Groups of ranks that would be described alike, each with the snapshot of its first."""

    def whereabouts(each: Snapshot) -> Hashable:
        waiting = each.wait and _call_name(each.wait, tensors=True)
        stack = tuple(stack_lines(each.stack, 100))
        return each.state, waiting, stack, each.handling, each.thread_error

    groups = grouped(snapshots, whereabouts)
    return [(tuple(each.rank for each in group), group[0]) for group in groups]


def describe(snapshots: Sequence[Snapshot]) -> list[str]:
    """The lines that say where each rank is, with those at the same place grouped."""
    return [line for group in same_places(snapshots) for line in _place_lines(*group, 100)]


def _place_lines(ranks: Ranks, snapshot: Snapshot, most_frames: int) -> list[str]:
    verbs = _STATES[snapshot.state]
    if snapshot.wait and snapshot.state in ("running", "busy"):
        name = _call_name(snapshot.wait, tensors=True)
        name += " with the GIL held" if snapshot.state == "busy" else ""
        verbs = (f"waits in {name} at", f"wait in {name} at")
    heading = subject(ranks, *verbs)
    lines = [f"{heading}:" if snapshot.stack else f"{heading.removesuffix(' at')}."]
    lines += stack_lines(snapshot.stack, most_frames)
    if snapshot.handling:
        lines.append(f"  While handling {snapshot.handling}")
    if snapshot.thread_error:
        lines.append(f"  Earlier, {snapshot.thread_error}")
    return lines
