"""Which rank made a run fail, and the report that says so."""

import re
import signal
from collections.abc import Sequence
from enum import IntEnum

from torchcrew.diagnosis.observations import MOST_DETAILED, Ending, Raised, Report, Snapshot
from torchcrew.diagnosis.sources import place, stack_lines
from torchcrew.text import grouped, headline, how_it_ended, shortened, subject

_COMMUNICATION = re.compile(
    r"Connection (closed|reset) by (remote )?peer|connectFullMesh|gloo/transport"
    r"|Timed out (waiting|after)|Application timeout caused pair closure|[Ss]ocket [Tt]imeout"
    r"|ncclRemoteError|remote process exit|NCCL communicator was aborted"
    r"|Watchdog caught collective operation timeout|failed to pass monitoredBarrier"
    r"|lost its connection to rank|Failed to recv, got 0 bytes|PeerLost"
)
_ALWAYS_COMMUNICATION = ("PeerLost", "DistNetworkError", "DistStoreError")
_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_LOST_WORKER = re.compile(
    r"DataLoader worker \(.*(killed by signal: Killed|exited unexpectedly$)", re.M
)
_SIZE_MISMATCH = "op.preamble.length <= op.nbytes"


class Kind(IntEnum):
    """From the most to the least guilty."""

    KILLED = 0
    FAILED = 1
    LEFT = 2
    VICTIM = 3
    STOPPED = 4


def kind_of(ending: Ending) -> Kind:
    if _is_victim(ending):
        return Kind.VICTIM
    if ending.stopped:
        return Kind.STOPPED
    if ending.raised:
        return Kind.FAILED
    if ending.lost or (ending.status or 0) < 0:
        return Kind.KILLED
    return Kind.FAILED if ending.status else Kind.LEFT


def _is_victim(ending: Ending) -> bool:
    if _SIZE_MISMATCH in ending.stderr:
        return False
    raised = ending.raised or ending.caught
    if raised is None:
        # Gloo and NCCL abort from threads of their own, where Python sees no exception.
        return ending.status == -signal.SIGABRT and bool(_COMMUNICATION.search(ending.stderr))
    if "address already in use" in raised.message.lower():
        return False
    # A user's own socket can be reset by its peer too, but that raises an OSError.
    chain = (f"{raised.type}: {raised.message}", *raised.causes)
    for line in chain:
        name = line.partition(":")[0].rpartition(".")[2]
        if name in _ALWAYS_COMMUNICATION:
            return True
        from_torch = name in ("RuntimeError", "DistBackendError") and "in DataLoader" not in line
        if from_torch and _COMMUNICATION.search(line):
            return True
    return False


def timed_out(ending: Ending) -> bool:
    """Whether a victim gave up waiting, rather than lost a connection."""
    raised = ending.raised or ending.caught
    return bool(_TIMEOUT.search(raised.message if raised else ending.stderr))


def lost_a_worker(ending: Ending) -> bool:
    """Whether it raised because one of its DataLoader workers had been killed."""
    raised = ending.raised or ending.caught
    return bool(raised and _LOST_WORKER.search(raised.message))


def root_cause(endings: Sequence[Ending]) -> Ending:
    """The ending that explains the others, in whatever order they arrived."""
    # Victims often report before the culprit does, so kind outranks time.
    first = min(endings, key=lambda ending: (kind_of(ending), ending.time, ending.rank))
    alike = (ending for ending in endings if _story(ending) == _story(first))
    return min(alike, key=lambda ending: ending.rank)


def _story(ending: Ending) -> object:
    """Equal for ranks that failed in the same way. Messages often differ in a number alone."""
    raised = ending.raised or ending.caught
    how = (raised.type, re.sub(r"\d+", "0", raised.message)) if raised else ending.status
    return kind_of(ending), how, ending.stack, ending.lost, ending.lost and ending.host


def explain(
    endings: Sequence[Ending],
    survivors: Sequence[Snapshot] = (),
    *,
    logs: str | None = None,
    full: bool = False,
) -> Report:
    """`survivors` are the ranks that still lived when only victims had reported."""
    culprit = root_cause(endings)
    kind = kind_of(culprit)
    suspects = [each for each in survivors if each.state != "exited" and each.wait is None]
    if kind is Kind.VICTIM and suspects:
        suspect = min(suspects, key=lambda each: (not each.handling, each.rank))
        rank, host, status, likely = suspect.rank, suspect.host, 1, True
        lines = _suspect_lines(suspect, culprit)
    else:
        rank, host, status = culprit.rank, culprit.host, _exit_status(culprit)
        likely = kind is Kind.VICTIM
        lines = _culprit_lines(culprit, likely, full) + _other_failures(endings, culprit)
    closing = _bystanders([ending for ending in endings if ending.rank != rank])
    if logs:
        closing.append(f"Logs: {logs}")
    by_guilt = sorted(endings, key=lambda each: (each.rank != rank, kind_of(each), each.rank))
    return Report(
        text="\n".join([*lines, " ".join(closing)] if closing else lines),
        status=status,
        rank=rank,
        host=host,
        likely=likely,
        endings=tuple(by_guilt[:MOST_DETAILED]),
        snapshots=tuple(suspects[:MOST_DETAILED]),
    )


def _exit_status(culprit: Ending) -> int:
    status = culprit.status or 1
    if status > 0:
        return status
    return 1 if culprit.raised and culprit.raised.type != "KeyboardInterrupt" else 128 - status


def _summary(raised: Raised) -> str:
    message = raised.message.strip().partition("\n")[0]
    return raised.type + (f": {message}" if message else "")


def _what_happened(ending: Ending) -> str:
    if ending.raised:
        return f"raised {_summary(ending.raised)}"
    if ending.lost:
        return f"was lost: {ending.lost}"
    status = ending.status or 0
    if status < 0:
        cause = ": out of memory" if ending.out_of_memory else ""
        return how_it_ended(status) + cause
    if status == 0:
        return "exited with status 0 while other ranks still needed it"
    message = ending.exit_message.partition("\n")[0]
    if ending.caught and not message:
        return f"{how_it_ended(status)} after {_summary(ending.caught)}"
    return how_it_ended(status) + (f": {message}" if message else "")


def _culprit_lines(culprit: Ending, likely: bool, full: bool) -> list[str]:
    what = shortened([_what_happened(culprit)], 1)[0]
    lines = [headline(culprit.rank, culprit.host, what, likely)]
    if full and (shown := culprit.raised or culprit.caught):
        return lines + shown.text.splitlines()
    raised = culprit.raised
    more = (raised.message.strip() if raised else culprit.exit_message).splitlines()[1:]
    lines += stack_lines(culprit.stack, 4 if len(more) > 4 else 6)
    lines += shortened([f"  {line}" for line in more if line.strip(" ^~")], 10)
    if raised:
        causes = (cause.partition("\n")[0] for cause in raised.causes[-2:])
        lines += shortened([f"  It followed {cause}" for cause in causes], 2)
    elif culprit.stderr_hidden:
        lines += shortened([f"  | {line}" for line in culprit.stderr.splitlines()[-5:]], 5)
    if culprit.thread_error:
        lines.append(f"  Earlier, {culprit.thread_error}")
    return lines + _hints(culprit)


def _hints(culprit: Ending) -> list[str]:
    if _SIZE_MISMATCH in culprit.stderr:
        return ["  Gloo got more data than this rank expected: the ranks' tensors differ in size."]
    if culprit.out_of_memory and lost_a_worker(culprit):
        return ["  The kernel killed it: out of memory. Use fewer workers, or ask for more memory."]
    if any(not last.user and last.file in ("bdb.py", "pdb.py") for last in culprit.stack[-1:]):
        return ["  pdb was quit, or had no input. breakpoint() gives a prompt on any rank."]
    if culprit.status in (-signal.SIGUSR1, -signal.SIGUSR2):
        return ["  It has no handler for that signal. torchcrew.should_stop() installs one."]
    if kind_of(culprit) is Kind.LEFT:
        return ["  Every rank must make the same collective calls before any of them ends."]
    return []


def _suspect_lines(suspect: Snapshot, victim: Ending) -> list[str]:
    if suspect.handling:
        what = f"raised {suspect.handling}, and is still handling it"
    elif timed_out(victim):
        what = "kept the other ranks waiting until they timed out"
    else:
        what = "dropped its connections to the other ranks"
    return [
        headline(suspect.rank, suspect.host, what, likely=True),
        *stack_lines(suspect.stack),
        *shortened([f"Rank {victim.rank} {_what_happened(victim)}"], 1),
        *stack_lines(victim.stack, 2),
    ]


def _other_failures(endings: Sequence[Ending], culprit: Ending) -> list[str]:
    others = [each for each in endings if each is not culprit and kind_of(each) <= Kind.FAILED]
    lines: list[str] = []
    for group in grouped(sorted(others, key=lambda each: each.rank), _story):
        first = group[0]
        ranks = subject(each.rank for each in group)
        if _story(first) == _story(culprit):
            lines.insert(0, f"{ranks} failed in the same way.")
        else:
            frame = place(first.stack)
            where = f" ({frame.file}, line {frame.line})" if frame else ""
            what = _what_happened(first)
            what = what.replace("was ", "were ", 1) if group[1:] and what[:4] == "was " else what
            lines.append(f"{ranks} also {what}{where}")
    return shortened(lines, 4, "")


def _bystanders(endings: Sequence[Ending]) -> list[str]:
    victims = [each.rank for each in endings if kind_of(each) is Kind.VICTIM]
    stopped = [each.rank for each in endings if kind_of(each) is Kind.STOPPED]
    sentences = []
    if victims:
        lost = subject(victims, "then lost its", "then lost their")
        sentences.append(f"{lost} connection to it.")
    if stopped:
        sentences.append(f"{subject(stopped, 'was', 'were')} stopped.")
    return sentences
