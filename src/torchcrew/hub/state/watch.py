"""When to look at a run whose ranks say that they are waiting, and what to say about it."""

import math
from collections.abc import Hashable

from msgspec import Struct

from torchcrew.diagnosis.report import Report
from torchcrew.diagnosis.stalls import diagnose
from torchcrew.hub.state.events import Context
from torchcrew.hub.state.membership import Request
from torchcrew.hub.state.placement import Placement
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import RunSpec

CHECK_INTERVAL = 0.1


class _Episode(Struct):
    """A stretch of time in which some rank is always waiting."""

    began: float
    check_at: float
    due: float  # The length of wait at which snapshots are next taken.
    floor: float = -math.inf  # Waiting before this time does not count.
    waited: float = 0.0
    overdue: bool = False  # The wait is longer than the timeout.
    snapshots: Request | None = None
    reported: bool = False


class StallWatch:
    """Reports an attempt's stalls as they come, and finds the one that is to end it."""

    def __init__(
        self, context: Context, spec: RunSpec, placement: Placement, subscribers: Subscribers
    ) -> None:
        self._context, self._spec = context, spec
        self._placement, self._subscribers = placement, subscribers
        self._since: dict[int, float] = {}  # By waiting rank.
        self._timeout = spec.stall_timeout
        self._episode: _Episode | None = None
        self._reported: set[Hashable] = set()

    def on_waiting(self, waiting: m.Waiting) -> None:
        now = self._context.now
        began = self._since[waiting.rank] = now - waiting.seconds
        self._timeout = min(filter(None, (self._timeout, waiting.timeout)), default=None)
        if self._episode is None:
            self._episode = _Episode(began, now + CHECK_INTERVAL, self._spec.report_after)

    def on_moving(self, rank: int) -> None:
        self._since.pop(rank, None)

    def advance(self) -> Report | None:
        """Returns the report of a stall that is to end the attempt."""
        while episode := self._episode:
            if episode.snapshots:
                if not episode.snapshots.is_settled():
                    break
                if report := self._judge(episode, episode.snapshots):
                    return report
            elif self._context.reached(episode.check_at):
                self._check(episode)
            else:
                break
        return None

    def _check(self, episode: _Episode) -> None:
        now = self._context.now
        episode.check_at = now + CHECK_INTERVAL
        if not self._since:
            self._end(episode)
        elif self._subscribers.prompts:  # Time in the debugger does not count.
            episode.floor, episode.due = now, self._spec.report_after
        else:
            episode.waited = now - max(episode.floor, min(self._since.values()))
            episode.overdue = self._timeout is not None and episode.waited >= self._timeout
            if episode.overdue or episode.waited >= episode.due:
                episode.snapshots = self._placement.ask_for_snapshots()

    def _judge(self, episode: _Episode, request: Request) -> Report | None:
        episode.snapshots, episode.check_at = None, self._context.now + CHECK_INTERVAL
        if self._subscribers.prompts:
            return None
        stall = diagnose(self._placement.snapshots(request), episode.waited)
        if stall is None:
            episode.floor = self._context.now
            return None
        if episode.overdue or stall.hopeless:
            return stall.report
        if self._spec.stall_after and stall.place not in self._reported:
            self._reported.add(stall.place)
            self._subscribers.tell(m.Stalled(stall.report))
            episode.reported = True
        episode.due = 2 * episode.waited  # A snapshot costs each rank a moment, so they get rarer.
        return None

    def _end(self, episode: _Episode) -> None:
        self._episode = None
        if episode.reported:
            seconds = self._context.now - episode.began
            self._subscribers.tell(m.Notice(NoticeCode.MOVING_AGAIN, {"seconds": seconds}))
