"""What an elastic run learns from its failures: whether a host is at fault, and when to give up."""

import re
from collections.abc import Hashable

from torchcrew.diagnosis.report import FailureVerdict, Report
from torchcrew.diagnosis.torch_output import device_fault

LONG_ATTEMPT_SECONDS = 60.0  # Where no checkpoint shows progress, one of this length counts as it.
_MOST_LOSSES = 5


def evidence_against_host(report: Report) -> str:
    """What shows that the culprit's host is at fault, and not the script. Mostly nothing does."""
    verdict = report.verdict
    if isinstance(verdict, FailureVerdict) and verdict.ending.rank == report.rank:
        return device_fault(verdict.ending)
    return ""


class RepeatedFailures:
    """Counts how often the same failure has come in a row, with no progress in between."""

    def __init__(self) -> None:
        self.count = 0
        self._last: Hashable = None

    def is_futile(self, report: Report, seconds: float, *, hosts_fault: bool) -> bool:
        """Takes note of an attempt that has failed after `seconds`."""
        steps = tuple((safe.directory, safe.step) for safe in report.safe)
        failure = steps, "lost" if hosts_fault else _signature(report)
        is_repeat = failure == self._last and (steps or seconds < LONG_ATTEMPT_SECONDS)
        self._last, self.count = failure, self.count + 1 if is_repeat else 1
        if hosts_fault:  # Hosts come and go for reasons of their own.
            return bool(steps) and self.count >= _MOST_LOSSES
        is_certain = steps and report.endings and report.endings[0].error and not report.likely
        return self.count >= (2 if is_certain else 3)


def _signature(report: Report) -> Hashable:
    verdict = report.verdict
    if not isinstance(verdict, FailureVerdict):
        return verdict.kind, verdict.call.operation, verdict.call.number
    ending = verdict.ending
    # Other numbers stay, since a later step in a message is progress.
    error = ending.error and (ending.error.type, re.sub(r"0x\w+", "", ending.error.message))
    return error, ending.status, ending.stack
