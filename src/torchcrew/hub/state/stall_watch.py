"""When an attempt's stalls are looked at and reported, and which of them ends it."""

import math
from collections.abc import Hashable, Iterator

from torchcrew.diagnosis.report import Report
from torchcrew.diagnosis.stalls import Stall, diagnose, seconds_since_work
from torchcrew.hub.state.events import Context, Steps
from torchcrew.hub.state.placement import Placement
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import RunSpec

CHECK_INTERVAL = 0.1
SUSPENDED_SECONDS = 3.0  # After a gap of this long between two checks, the job was suspended.
UNUSUAL = 3  # A stall is news again when it lasts this many times as long as any before it there.


class StallWatch:
    """Reports an attempt's stalls as they come, and finds the one that is to end it.

    An attempt stalls while some rank waits for another, or while no rank moves at all.
    """

    def __init__(
        self, context: Context, spec: RunSpec, placement: Placement, subscribers: Subscribers
    ) -> None:
        self._context, self._spec = context, spec
        self._placement, self._subscribers = placement, subscribers
        self._waiting: dict[int, float] = {}  # Since when, by rank.
        self._still: set[int] = set()
        self._gone: set[int] = set()
        self._last_movement = -math.inf
        self._lifted_timeout = math.inf
        self._longest: dict[Hashable, float] = {}  # Of the stalls that were seen, by place.

    def on_rank(self, event: m.Waiting | m.Moving | m.Still) -> None:
        match event:
            case m.Waiting():
                self._waiting[event.rank] = self._context.now - event.seconds
                self._lifted_timeout = min(self._lifted_timeout, event.timeout or math.inf)
            case m.Moving():
                self._waiting.pop(event.rank, None)
            case m.Still() if event.seconds:
                self._still.update(rank for rank in event.ranks if rank not in self._gone)
                self._last_movement = max(self._last_movement, self._context.now - event.seconds)
            case m.Still():
                self._still.difference_update(event.ranks)

    def on_gone(self, rank: int) -> None:
        self._gone.add(rank)
        self._still.discard(rank)
        self._waiting.pop(rank, None)
        self._last_movement = self._context.now

    def follow(self) -> Iterator[Report | None]:
        """Yields None in each step, until a stall is to end the attempt. Then its report."""
        while True:
            yield from self._context.until(self._is_stalled)
            if report := (yield from self._follow_stall()):
                yield report

    def _is_still(self) -> bool:
        return 0 < len(self._still) == self._placement.world_size - len(self._gone)

    def _is_stalled(self) -> bool:
        return bool(self._waiting) or self._is_still()

    def _began(self) -> float:
        return min(self._waiting.values(), default=self._last_movement)

    def _follow_stall(self) -> Steps[Report | None]:
        context, prompts = self._context, self._subscribers.prompts
        began, reported = self._began(), False
        seen: dict[Hashable, float] = {}  # Each place, and when the wait there began.
        due = self._spec.report_after  # The length of stall at which snapshots are next taken.
        floor = -math.inf  # Time before this does not count.
        worked = -math.inf  # Nor does time before this, except for a group's own timeout.
        limit = self._spec.stall_timeout or math.inf
        spared_until = -math.inf  # The limit starts anew whenever an awaited rank works.
        while True:
            checked = context.now
            yield from context.until(lambda: False, CHECK_INTERVAL)
            if not self._is_stalled():
                break
            if prompts or self._placement.has_outage or context.now - checked > SUSPENDED_SECONDS:
                floor, due = context.now, self._spec.report_after
                continue
            waited = context.now - max(floor, self._began())
            timed_out = bool(self._waiting) and waited >= self._lifted_timeout
            looked = context.now
            timeout = limit if looked >= spared_until else math.inf
            if not timed_out and min(waited, looked - worked) < min(timeout, due or math.inf):
                continue
            snapshots = yield from self._placement.snapshots()
            if not timed_out:
                idle = seconds_since_work(snapshots)
                waited, worked = min(waited, idle), max(worked, looked - idle)
                if waited < min(timeout, due or math.inf):
                    continue
            stall = diagnose(snapshots, waited, self._is_still())
            if stall and stall.idle < limit:
                spared_until, timeout = context.now + limit - stall.idle, math.inf
            overdue = timed_out or waited >= timeout
            if stall is None or prompts or not self._is_stalled():
                floor = context.now
            elif overdue or stall.permanent:
                if timed_out:
                    self._subscribers.notify(
                        NoticeCode.LIFTED_TIMEOUT, seconds=self._lifted_timeout
                    )
                return stall.report
            else:
                if stall.place not in seen and self._report_news(stall, waited):
                    seen[stall.place], reported = context.now - waited, True
                due = 2 * waited  # A snapshot costs each rank a moment, so they get rarer.
        self._longest.update({place: context.now - since for place, since in seen.items()})
        if reported:
            self._subscribers.notify(NoticeCode.MOVING_AGAIN, seconds=context.now - began)
        return None

    def _report_news(self, stall: Stall, waited: float) -> bool:
        """A slow evaluation is reported once, and a later hang at its barrier all the same."""
        is_due = 0 < self._spec.stall_after <= waited
        if is_due and waited > UNUSUAL * self._longest.get(stall.place, 0):
            self._subscribers.tell(m.Stalled(stall.report))
            return True
        return False
