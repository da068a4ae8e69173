"""Stopping all ranks at the same step when the scheduler asks for the machines back."""

from torchcrew.runtime import activity, groups, signals
from torchcrew.runtime.identity import is_distributed
from torchcrew.runtime.vote import Vote

_vote: Vote | None = None


def should_stop() -> bool:
    """Whether any rank has received SIGTERM, SIGUSR1 or SIGUSR2: time to save and exit.

    Call it on every rank, once a step. It turns True on all ranks at the same call, and stays so.

    The first call installs the handlers; from then on these signals no longer end the process,
    and handlers that were installed earlier still run. Make that call before the loop too, so
    that the first epoch's DataLoader workers are protected from SIGTERM as well.
    """
    number = signals.received()
    if not activity.stop_signal:
        activity.stop_signal = _current_vote().highest(number) if is_distributed() else number
    return bool(activity.stop_signal)


def _current_vote() -> Vote:
    global _vote
    if _vote is None or _vote.group is not groups.world():
        if _vote is not None:
            _vote.close()
        _vote = Vote("should_stop")
    return _vote
