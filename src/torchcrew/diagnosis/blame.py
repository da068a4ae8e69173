"""Which rank made a run fail."""

import re
from collections.abc import Sequence
from enum import IntEnum

from torchcrew.diagnosis.observations import Category, RankExit, Snapshot
from torchcrew.diagnosis.report import (
    MOST_DETAILED,
    FailureKind,
    FailureVerdict,
    Report,
    ending_line,
)
from torchcrew.diagnosis.torch_output import category_of
from torchcrew.text import grouped, rank_list

_MOST_OTHERS = 3


class ExitKind(IntEnum):
    """The ways in which a rank ends, in the order in which they are blamed."""

    KILLED = 0
    FAILED = 1
    LEFT = 2
    VICTIM = 3
    STOPPED = 4


def kind_of(ending: RankExit) -> ExitKind:
    if category_of(ending).is_communication:
        return ExitKind.VICTIM
    if ending.stopped:
        return ExitKind.STOPPED
    if ending.raised:
        return ExitKind.FAILED
    if ending.lost or (ending.status or 0) < 0:
        return ExitKind.KILLED
    return ExitKind.FAILED if ending.status else ExitKind.LEFT


def root_cause(endings: Sequence[RankExit]) -> RankExit:
    """The ending that explains the others, in whatever order they arrived."""
    # Victims often report before the culprit does, so kind outranks time.
    first = min(endings, key=lambda ending: (_blame_order(ending), ending.time, ending.rank))
    signature = _signature(first)
    return min(
        (each for each in endings if _signature(each) == signature), key=lambda each: each.rank
    )


def _blame_order(ending: RankExit) -> tuple[ExitKind, bool]:
    """A victim that was cleaning up after an exception of its own ranks after those that failed."""
    if ending.error and ending.error.handling:
        return ExitKind.FAILED, True
    return kind_of(ending), False


def _signature(ending: RankExit) -> object:
    """Equal for ranks that failed in the same way. Messages often differ in a number alone."""
    error = ending.error
    how = error and (error.type, re.sub(r"\d+", "0", error.handling or error.message))
    lost = ending.lost and (ending.lost, ending.host)
    return _blame_order(ending), how or ending.status, ending.stack, lost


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
    likely = kind_of(cause) is ExitKind.VICTIM
    suspects = [each for each in survivors if each.state != "exited" and each.wait is None]
    suspects.sort(key=lambda each: (not each.handling, each.rank))
    kind = FailureKind.OWN_EXIT
    culprit: RankExit | Snapshot | None = cause
    if _blame_order(cause)[0] is ExitKind.VICTIM and suspects:
        kind, culprit = FailureKind.SUSPECT, suspects[0]
    elif category_of(cause) is Category.TIMEOUT and not cause.error:
        # NCCL's watchdog ends the rank whose device hangs and those that wait for it alike.
        kind, culprit, likely = FailureKind.ALL_TIMED_OUT, None, False
    rank = culprit.rank if culprit else None
    rest = [each for each in endings if each.rank != rank]
    victims = [each for each in rest if kind_of(each) is ExitKind.VICTIM]
    alike, others = _other_failures(rest, cause)
    verdict = FailureVerdict(
        kind=kind,
        ending=cause,
        alike=alike,
        others=tuple((_ranks(group), group[0]) for group in others[:_MOST_OTHERS]),
        unlisted=_ranks([each for group in others[_MOST_OTHERS:] for each in group]),
        witness=victims[0] if victims and kind_of(cause) is ExitKind.LEFT else None,
        victims=_ranks(victims),
        stopped=_ranks([each for each in rest if kind_of(each) is ExitKind.STOPPED]),
        logs=logs,
        full=full,
    )
    culprit_first = sorted(endings, key=lambda each: (each.rank != rank, kind_of(each)))
    return Report(
        verdict=verdict,
        status=1 if kind is FailureKind.SUSPECT else _exit_status(cause),
        rank=rank,
        host=culprit.host if culprit else None,
        likely=likely,
        endings=tuple(culprit_first[:MOST_DETAILED]),
        snapshots=tuple(suspects[:MOST_DETAILED]),
    )


def later_errors(endings: Sequence[RankExit], report: Report | None) -> tuple[str, ...]:
    """Lines for the script's own exceptions that `report` omits, such as a failed last save."""
    told: set[int] = set()
    if report and isinstance(failure := report.verdict, FailureVerdict):
        told = {failure.ending.rank, (failure.witness or failure.ending).rank}
        told.update(failure.alike, failure.unlisted, *(ranks for ranks, _ in failure.others))
    untold = [each for each in endings if each.rank not in told and _has_own_error(each)]
    groups = grouped(sorted(untold, key=lambda each: each.rank), _signature)
    return tuple(
        ending_line(f"As the run ended, {rank_list(_ranks(group))}", _ranks(group), group[0])
        for group in groups[:_MOST_OTHERS]
    )


def _has_own_error(ending: RankExit) -> bool:
    if not (raised := ending.raised) or raised.type == "KeyboardInterrupt":
        return False
    return raised.is_in_handler or not raised.category.is_communication


def _other_failures(
    rest: Sequence[RankExit], cause: RankExit
) -> tuple[tuple[int, ...], list[list[RankExit]]]:
    """The ranks that failed as the cause did, and groups of those that failed in other ways."""
    signature = _signature(cause)
    failed = [each for each in rest if _blame_order(each)[0] <= ExitKind.FAILED]
    alike = [each for each in failed if _signature(each) == signature]
    return _ranks(alike), grouped(
        (each for each in failed if _signature(each) != signature), _signature
    )


def _ranks(endings: Sequence[RankExit]) -> tuple[int, ...]:
    return tuple(each.rank for each in endings)


def _exit_status(culprit: RankExit) -> int:
    status = culprit.status or 1
    if status > 0:
        return status
    return 1 if culprit.raised and culprit.raised.type != "KeyboardInterrupt" else 128 - status
