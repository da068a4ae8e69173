"""When to look at a run whose ranks say that they are waiting, and what to say about it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable

from torchcrew.diagnosis.observations import Report, Snapshot
from torchcrew.diagnosis.stalls import diagnose
from torchcrew.hub.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import RunSpec

_TICK = 0.1


class StallWatch:
    def __init__(
        self, spec: RunSpec, audience: Subscribers, look: Callable[[], Awaitable[list[Snapshot]]]
    ) -> None:
        self._spec, self._audience, self._look = spec, audience, look
        self._since: dict[int, float] = {}  # By waiting rank.
        self._timeout = spec.stall_timeout
        self._someone_waits = asyncio.Event()
        self._places: set[Hashable] = set()

    def on_waiting(self, news: m.Waiting) -> None:
        self._since[news.rank] = time.monotonic() - news.seconds
        self._timeout = min(filter(None, (self._timeout, news.timeout)), default=None)
        self._someone_waits.set()

    def on_moving(self, rank: int) -> None:
        self._since.pop(rank, None)

    async def until_fatal(self) -> Report:
        """Reports stalls as they come, and returns one that is to end the run."""
        while True:
            await self._someone_waits.wait()
            if report := await self._follow_stall():
                return report
            self._someone_waits.clear()

    async def _follow_stall(self) -> Report | None:
        began = min(self._since.values(), default=0.0)
        floor, due, reported = 0.0, self._spec.report_after, False
        while self._since:
            await asyncio.sleep(_TICK)
            now = time.monotonic()
            if self._audience.prompts:
                floor, due = now, self._spec.report_after
            waited = now - max(floor, min(self._since.values(), default=now))
            overdue = self._timeout is not None and waited >= self._timeout
            if waited < due and not overdue:
                continue
            stall = diagnose(await self._look(), waited)
            if self._audience.prompts:
                continue
            if stall and (overdue or stall.hopeless):
                return stall.report
            if stall and self._spec.stall_after and stall.place not in self._places:
                self._places.add(stall.place)
                self._audience.tell(m.Stalled(stall.report))
                reported = True
            # A look costs each rank a moment, so they get rarer.
            due = waited * 2 if stall else due
            floor = floor if stall else now
        if reported:
            seconds = time.monotonic() - began
            self._audience.tell(m.Notice(NoticeCode.MOVING_AGAIN, {"seconds": seconds}))
        return None
