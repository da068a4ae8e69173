"""Who hears of a run: its client, those who follow its log, and debuggers."""

import asyncio
from collections import deque

from msgspec.structs import replace

from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import Failure
from torchcrew.protocol.frames import encode
from torchcrew.protocol.link import Link
from torchcrew.protocol.notices import NoticeCode
from torchcrew.text import grouped, rank_list

KEPT_OUTPUT = 2 << 20
_MOST_BACKLOG = 8 << 20
_GATHER_SECONDS = 0.2


class Subscribers:
    def __init__(self, *, keep: bool) -> None:
        self.client: Link | None = None
        self.followers: set[Link] = set()
        self.debuggers: set[Link] = set()
        self.prompts: dict[int, m.Prompt] = {}  # By paused rank.
        self.askers: dict[int, Link] = {}  # Who sent each rank its last line.
        self._keep = keep
        self._opening: bytes | None = None
        self._history: deque[bytes] = deque()
        self._size = self._dropped = 0
        self._said: set[str] = set()
        self._unannounced: list[m.Prompt] = []

    def begin(self, client: Link) -> None:
        self.client = client
        self._history.clear()
        self._said.clear()
        self._opening, self._size, self._dropped = None, 0, 0

    def tell(self, message: m.Message) -> None:
        frame = encode(message)
        if self.client:
            self.client.send(frame)
        for follower in list(self.followers):
            if follower.backlog > _MOST_BACKLOG:  # Only the run's own client may slow it down.
                follower.send(m.Refusal(Failure("the output comes faster than it is read here")))
                self.followers.discard(follower)
            else:
                follower.send(frame)
        if isinstance(message, m.Started) and self._opening is None:
            self._opening = frame
        elif self._keep:
            self._history.append(frame)
            self._size += len(frame)
            while self._size > KEPT_OUTPUT and len(self._history) > 1:
                self._size -= len(self._history.popleft())
                self._dropped += 1

    def tell_once(self, notice: m.Notice) -> None:
        """For what every rank or host has to say."""
        if notice.text not in self._said:
            self._said.add(notice.text)
            self.tell(notice)

    def replay(self, link: Link) -> None:
        if self._opening:
            link.send(self._opening)
        if self._dropped:
            link.send(m.Notice(NoticeCode.OUTPUT_DROPPED))
        link.send(b"".join(self._history))

    def forget(self, link: Link) -> None:
        self.followers.discard(link)
        self.debuggers.discard(link)

    def on_debugger_event(self, event: m.Prompt | m.Resumed) -> None:
        if isinstance(event, m.Resumed):
            self.prompts.pop(event.rank, None)
        else:
            earlier = self.prompts.get(event.rank)
            self.prompts[event.rank] = replace(
                event, reason=event.reason or (earlier.reason if earlier else "")
            )
            if event.reason:
                self._unannounced.append(event)
                asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._announce)
        asker = self.askers.get(event.rank)
        for link in self.debuggers:
            theirs = (
                link is asker or asker is None or (isinstance(event, m.Prompt) and event.reason)
            )
            link.send(event if theirs else replace(event, output=""))

    def resume_all(self) -> None:
        for rank in list(self.prompts):
            self.on_debugger_event(m.Resumed(rank))
        self.askers.clear()

    def _announce(self) -> None:
        events, self._unannounced = self._unannounced, []
        if self.client in self.debuggers:
            return  # It has a prompt, which says the same.
        paused = [event for event in events if event.rank in self.prompts]
        for group in grouped(paused, lambda event: (event.place, event.reason)):
            ranks, first = rank_list(event.rank for event in group), group[0]
            self.tell(
                m.Notice(
                    NoticeCode.PAUSED,
                    {"ranks": ranks, "reason": first.reason, "place": first.place},
                )
            )
