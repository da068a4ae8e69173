"""Notice that a rank waits in a collective while it holds the GIL, and so cannot tell."""

import asyncio
import os
import time
from contextlib import suppress

from torchcrew.agent.streams import Send
from torchcrew.diagnosis.observations import Call
from torchcrew.diagnosis.torch_output import recorded_calls
from torchcrew.protocol import messages as m
from torchcrew.system.event_loop import background
from torchcrew.torch_private import recorder

_TICK = 1.0
_LEAST_SILENCE = 3.0  # A monitor that runs sends a heartbeat at least once a second.


class SilenceWatch:
    """The agent's stand-in for a monitor that sends no heartbeat, as when its rank holds the GIL.

    Silence alone is no wait: the rank may be computing, or suspended. It waits only if its flight
    recorder, which native threads serve at `path`, shows a call that does not finish.
    """

    def __init__(self, rank: int, path: str, send: Send) -> None:
        self._rank, self._path, self._send = rank, path, send
        self._heartbeat: m.Heartbeat | None = None
        self._silence = 0.0
        self._monitor_reported = self._reported = False
        self._task: asyncio.Task[None] | None = None

    def hear(self, message: m.Message) -> None:
        """Take note of any message from the rank."""
        if isinstance(message, m.Waiting | m.Moving):
            self._monitor_reported = isinstance(message, m.Waiting)
        elif isinstance(message, m.Heartbeat):
            self._heartbeat, self._silence = message, 0.0
            self._task = self._task or background(self._watch())
            if self._reported:
                self._reported = False
                self._send(m.Moving(self._rank))

    async def calls(self) -> tuple[Call, ...]:
        """The rank's pending and latest calls, as a snapshot holds them."""
        if self._heartbeat is None:
            return ()
        entries = await asyncio.to_thread(recorder.fetch, self._path)
        return tuple(recorded_calls(entries, self._heartbeat.groups, time.time()))

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        with suppress(OSError):
            os.unlink(self._path)

    async def _watch(self) -> None:
        while heartbeat := self._heartbeat:
            await asyncio.sleep(_TICK)
            self._silence += _TICK  # Counted, since the clock runs on while a job is suspended.
            limit = max(heartbeat.report_after, _LEAST_SILENCE)
            if self._silence < limit or self._reported or self._monitor_reported:
                continue
            longest = max((call.waited or 0 for call in await self.calls()), default=0)
            if (waited := min(longest, self._silence)) >= limit:
                self._reported = True
                self._send(m.Waiting(self._rank, waited, heartbeat.timeout))
