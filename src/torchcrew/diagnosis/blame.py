"""Which rank made a run fail."""

import re
from collections.abc import Sequence
from enum import IntEnum

from torchcrew.diagnosis.observations import Category, RankExit, Snapshot
from torchcrew.diagnosis.report import MOST_DETAILED, Failure, FailureKind, Report
from torchcrew.diagnosis.torch_output import category_of
from torchcrew.text import grouped

_MOST_OTHERS = 3


class Kind(IntEnum):
    """The ways in which a rank ends, from the most to the least guilty."""

    KILLED = 0
    FAILED = 1
    LEFT = 2
    VICTIM = 3
    STOPPED = 4


def kind_of(ending: RankExit) -> Kind:
    if category_of(ending).is_communication:
        return Kind.VICTIM
    if ending.stopped:
        return Kind.STOPPED
    if ending.raised:
        return Kind.FAILED
    if ending.lost or (ending.status or 0) < 0:
        return Kind.KILLED
    return Kind.FAILED if ending.status else Kind.LEFT


def timed_out(ending: RankExit) -> bool:
    """Whether a victim gave up waiting, rather than lost a connection."""
    return category_of(ending) is Category.TIMEOUT


def lost_a_worker(ending: RankExit) -> bool:
    """Whether it raised because one of its DataLoader workers had been killed."""
    return category_of(ending) is Category.WORKER_KILLED


def root_cause(endings: Sequence[RankExit]) -> RankExit:
    """The ending that explains the others, in whatever order they arrived."""
    # Victims often report before the culprit does, so kind outranks time.
    first = min(endings, key=lambda ending: (_guilt(ending), ending.time, ending.rank))
    story = _story(first)
    return min((each for each in endings if _story(each) == story), key=lambda each: each.rank)


def _guilt(ending: RankExit) -> tuple[Kind, bool]:
    """A victim that was cleaning up after an exception of its own ranks after those that failed."""
    if ending.error and ending.error.handling:
        return Kind.FAILED, True
    return kind_of(ending), False


def _story(ending: RankExit) -> object:
    """Equal for ranks that failed in the same way. Messages often differ in a number alone."""
    error = ending.error
    how = error and (error.type, re.sub(r"\d+", "0", error.handling or error.message))
    lost = ending.lost and (ending.lost, ending.host)
    return _guilt(ending), how or ending.status, ending.stack, lost


def explain(
    endings: Sequence[RankExit],
    survivors: Sequence[Snapshot] = (),
    *,
    logs: str | None = None,
    full: bool = False,
) -> Report:
    """The report of a failure. `survivors` still lived when only victims had reported."""
    endings = sorted(endings, key=lambda each: each.rank)
    cause = root_cause(endings)
    likely = kind_of(cause) is Kind.VICTIM
    suspects = [each for each in survivors if each.state != "exited" and each.wait is None]
    suspects.sort(key=lambda each: (not each.handling, each.rank))
    kind = FailureKind.OWN_EXIT
    culprit: RankExit | Snapshot | None = cause
    if _guilt(cause)[0] is Kind.VICTIM and suspects:
        kind, culprit = FailureKind.SUSPECT, suspects[0]
    elif timed_out(cause) and not cause.error:
        # NCCL's watchdog ends the rank whose device hangs and those that wait for it alike.
        kind, culprit, likely = FailureKind.ALL_TIMED_OUT, None, False
    rank = culprit.rank if culprit else None
    rest = [each for each in endings if each.rank != rank]
    victims = [each for each in rest if kind_of(each) is Kind.VICTIM]
    alike, others = _other_failures(rest, cause)
    verdict = Failure(
        kind=kind,
        ending=cause,
        alike=alike,
        others=tuple((_ranks(group), group[0]) for group in others[:_MOST_OTHERS]),
        unlisted=_ranks([each for group in others[_MOST_OTHERS:] for each in group]),
        witness=victims[0] if victims and kind_of(cause) is Kind.LEFT else None,
        victims=_ranks(victims),
        stopped=_ranks([each for each in rest if kind_of(each) is Kind.STOPPED]),
        logs=logs,
        full=full,
    )
    by_guilt = sorted(endings, key=lambda each: (each.rank != rank, kind_of(each)))
    return Report(
        verdict=verdict,
        status=1 if kind is FailureKind.SUSPECT else _exit_status(cause),
        rank=rank,
        host=culprit.host if culprit else None,
        likely=likely,
        endings=tuple(by_guilt[:MOST_DETAILED]),
        snapshots=tuple(suspects[:MOST_DETAILED]),
    )


def _other_failures(
    rest: Sequence[RankExit], cause: RankExit
) -> tuple[tuple[int, ...], list[list[RankExit]]]:
    """The ranks that failed as the cause did, and groups of those that failed in other ways."""
    story = _story(cause)
    failed = [each for each in rest if _guilt(each)[0] <= Kind.FAILED]
    alike = [each for each in failed if _story(each) == story]
    return _ranks(alike), grouped((each for each in failed if _story(each) != story), _story)


def _ranks(endings: Sequence[RankExit]) -> tuple[int, ...]:
    return tuple(each.rank for each in endings)


def _exit_status(culprit: RankExit) -> int:
    status = culprit.status or 1
    if status > 0:
        return status
    return 1 if culprit.raised and culprit.raised.type != "KeyboardInterrupt" else 128 - status
