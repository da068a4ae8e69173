"""One attempt at a run, from the start of its ranks to the verdict."""

import asyncio
import bisect
import itertools
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from torchcrew.diagnosis.blame import Kind, explain, kind_of, root_cause, timed_out
from torchcrew.diagnosis.observations import Ending, Report, Snapshot
from torchcrew.hub.membership import Membership, Node
from torchcrew.hub.subscribers import Subscribers
from torchcrew.hub.watch import StallWatch
from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import RunSpec

_SETTLE = 0.3  # For ranks that fail together to be seen together.
_CULPRIT_PATIENCE = 5.0  # A culprit may close its connections long before it exits.
_TIMEOUT_PATIENCE = 1.0
_FAILURE_GRACE = 5.0
_LOOK_SECONDS = 5.0
_FINISH_SECONDS = 20.0


class Attempt:
    def __init__(
        self, spec: RunSpec, crew: Membership, placed: list[tuple[Node, int]], audience: Subscribers
    ) -> None:
        self.members = [member for member, _ in placed]
        self.counts = [count for _, count in placed]
        self.endings: dict[int, Ending] = {}
        self.stop_signal = 0
        self._spec, self._crew, self._audience = spec, crew, audience
        *self._firsts, self.world_size = itertools.accumulate(self.counts, initial=0)
        self._gone: set[int] = set()
        self._kinds: set[Kind] = set()
        self._hurry = False  # No more waiting for anything.
        self._changed = asyncio.Event()
        self._watch = StallWatch(spec, audience, self.look)

    def start(self, master_addr: str, master_port: int, number: int) -> None:
        for index, member in enumerate(self.members):
            share = self._firsts[index], self.counts[index], self.world_size
            member.send(m.Start(*share, index, len(self.members), master_addr, master_port, number))

    def member_of(self, rank: int) -> Node:
        return self.members[max(0, bisect.bisect_right(self._firsts, rank) - 1)]

    def stop(self, number: int, *, at_once: bool = False) -> None:
        if not self.stop_signal:
            self.stop_signal = number
            # Python ignores SIGPIPE, and SIGQUIT would dump every rank's core.
            passed = signal.SIGTERM if number in (signal.SIGPIPE, signal.SIGQUIT) else number
            self._crew.broadcast(self.members, m.Signal(passed, stop=True))
        self._hurry |= at_once
        self._changed.set()

    def on_message(self, message: m.Message) -> None:
        match message:
            case m.RankEnded(ending, gone):
                self._record(ending, gone)
            case m.Waiting():
                self._watch.on_waiting(message)
            case m.Moving():
                self._watch.on_moving(message.rank)
            case m.Prompt() | m.Resumed():
                self._audience.on_debugger_event(message)
        self._changed.set()

    def on_lost(self, member: Node) -> None:
        if member in self.members:
            index, now = self.members.index(member), time.time()
            for rank in range(self._firsts[index], self._firsts[index] + self.counts[index]):
                if rank not in self._gone:
                    why = f"torchcrew's agent on its host is gone, since {member.lost}"
                    lost = Ending(rank=rank, host=member.name, time=now, lost=why)
                    earlier = self.endings.get(rank)
                    self._record(earlier or replace(lost, stopped=bool(self.stop_signal)), True)
            self._changed.set()

    def _record(self, ending: Ending, gone: bool) -> None:
        self.endings[ending.rank] = ending
        self._kinds.add(kind_of(ending))
        if gone:
            self._gone.add(ending.rank)
            if ending.rank in self._audience.prompts:
                self._audience.on_debugger_event(m.Resumed(ending.rank))

    async def look(self) -> list[Snapshot]:
        answers = await self._crew.ask(self.members, lambda _: m.GetSnapshots(), _LOOK_SECONDS)
        snapshots: list[Snapshot] = []
        for index, answer in enumerate(answers):
            ranks = range(self._firsts[index], self._firsts[index] + self.counts[index])
            host = self.members[index].name
            unseen = (Snapshot(rank=rank, host=host, state="unwatched") for rank in ranks)
            snapshots += answer.snapshots if isinstance(answer, m.Snapshots) else unseen
        return snapshots

    async def supervise(self) -> Report | None:
        """Returns once nothing of it lives. None means that no rank is to blame."""
        stall = asyncio.ensure_future(self._watch.until_fatal())
        stall.add_done_callback(lambda _: self._changed.set())
        await self._until(lambda: self._failing() or stall.done() or bool(self.stop_signal))
        stalled = stall.result() if stall.done() else None
        stall.cancel()
        survivors = await self._await_culprit() if self._failing() else []
        failed = self._failing()
        grace = self._spec.shutdown_timeout
        if not self.stop_signal or self.stop_signal == signal.SIGPIPE:
            grace = min(grace, _FAILURE_GRACE)
        if not self.stop_signal and not self._all_gone():
            self._crew.broadcast(self.members, m.Signal(signal.SIGTERM, stop=True))
        await self._until(lambda: False, grace)
        await self._crew.ask(self.members, lambda _: m.Finish(), _FINISH_SECONDS)
        self._audience.resume_all()
        return stalled or self._verdict(failed, survivors)

    async def _await_culprit(self) -> list[Snapshot]:
        """Returns the ranks that still live, if none but victims have reported."""
        await self._until(lambda: bool(self.stop_signal), _SETTLE)
        if self._spec.post_mortem:
            await self._until(lambda: bool(self.stop_signal) or not self._audience.prompts)

        def found() -> bool:
            return bool(self.stop_signal) or min(self._kinds) < Kind.VICTIM

        if not found():
            first = root_cause(list(self.endings.values()))
            await self._until(found, _TIMEOUT_PATIENCE if timed_out(first) else _CULPRIT_PATIENCE)
            if found():
                return await self._await_culprit() if not self.stop_signal else []
        if found() or self._all_gone():
            return []
        return [each for each in await self.look() if each.rank not in self.endings]

    def _verdict(self, failed: bool, survivors: list[Snapshot]) -> Report | None:
        endings = list(self.endings.values())
        if self.stop_signal:
            # A scheduler signals the ranks as well as us, and they then cut each other off. But an
            # error in a rank's own clean-up, such as a failed save, must not go unsaid.
            endings = [
                replace(each, stopped=False)
                for each in endings
                if each.raised and each.raised.type != "KeyboardInterrupt"
            ]
            failed = any(kind_of(each) is Kind.FAILED for each in endings)
        if not failed:
            return None
        full = self._spec.env.get("TORCHCREW_FULL_TRACEBACK", b"0") not in (b"0", b"")
        return explain(endings, survivors, logs=self._spec.logs.directory, full=full)

    def _failing(self) -> bool:
        return not self._kinds.isdisjoint((Kind.KILLED, Kind.FAILED, Kind.VICTIM))

    def _all_gone(self) -> bool:
        return len(self._gone) == self.world_size

    async def _until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        async def wait() -> None:
            while not (self._all_gone() or self._hurry or condition()):
                self._changed.clear()
                await self._changed.wait()

        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait(), timeout)
