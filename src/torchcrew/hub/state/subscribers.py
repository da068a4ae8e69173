"""Who hears of a run: its client, the launchers, those who follow its log, and debuggers."""

import math
from collections import deque
from collections.abc import Set

from msgspec.structs import replace

from torchcrew.errors import TorchcrewError
from torchcrew.hub.state.events import Connection, Context
from torchcrew.protocol import messages as m
from torchcrew.protocol.frames import encode
from torchcrew.protocol.notices import NoticeCode
from torchcrew.text import grouped, rank_list

KEPT_OUTPUT = 2 << 20
TOO_FAST = "the output comes faster than it is read here"
_OVERHEAD = 40  # Of the frame around a piece of output.
GATHER_SECONDS = 0.2  # For ranks that pause together to be announced together.


class RecentLog:
    """The start of a run, and the last KEPT_OUTPUT bytes of what followed."""

    def __init__(self) -> None:
        self._opening: list[m.Logged] = []
        self._recent: deque[tuple[m.Logged, int]] = deque()
        self._size = 0
        self._is_whole = True

    def add(self, message: m.Logged) -> None:
        if isinstance(message, m.Started) and not self._opening:
            self._opening.append(message)  # It says how to show the ranks' output.
            return
        size = (
            len(message.data) + _OVERHEAD if isinstance(message, m.Output) else len(encode(message))
        )
        self._recent.append((message, size))
        self._size += size
        while self._size > KEPT_OUTPUT and len(self._recent) > 1:
            self._size -= self._recent.popleft()[1]
            self._is_whole = False

    def messages(self) -> list[m.Logged]:
        gap = [] if self._is_whole else [m.Notice(NoticeCode.OUTPUT_DROPPED)]
        return [*self._opening, *gap, *(message for message, _ in self._recent)]


class Subscribers:
    """The connections that are told what a run does. So are those that come later."""

    def __init__(self, context: Context) -> None:
        self.client: Connection | None = None  # The run's own, while it lives.
        self.launchers: set[Connection] = set()
        self.prompts: dict[int, m.Prompt] = {}  # By paused rank.
        self.stragglers: set[tuple[int, str]] = set()  # The ranks, with their hosts, told so far.
        self._context = context
        self._followers: set[Connection] = set()
        self._debuggers: set[Connection] = set()
        self._askers: dict[int, Connection] = {}  # Who sent each rank its last line.
        self._log = RecentLog()
        self._told: set[str] = set()
        self._unannounced: list[m.Prompt] = []
        self._announce_at = math.inf

    def begin_run(self, client: Connection) -> None:
        self.client, self._log, self._told = client, RecentLog(), set()
        self.stragglers = set()

    def end_run(self, outcome: m.Ended | m.Refusal, status: int, queued: Set[Connection]) -> None:
        """The debuggers of `queued` clients have attached to runs that are yet to begin."""
        others = self._debuggers - queued - self.launchers - {self.client}
        self._context.broadcast(list(self._followers), m.Done())
        self._context.broadcast(list(others), m.Ended(status))
        self._context.send(self.client, outcome)
        self._context.broadcast(list(self.launchers), outcome)
        self.client, self._followers = None, set()
        self._debuggers &= queued

    def tell(self, message: m.Logged) -> None:
        client = [] if self.client is None else [self.client]
        self._context.broadcast([*client, *self.launchers, *self._followers], message)
        self._log.add(message)

    def notify(self, code: NoticeCode, **fields: str | float) -> None:
        self.tell(m.Notice(code, fields))

    def tell_once(self, notice: m.Notice) -> None:
        """For what every rank or host has to say."""
        if notice.text not in self._told:
            self._told.add(notice.text)
            self.tell(notice)

    def send_log(self, connection: Connection, *, follow: bool) -> None:
        self._context.send(connection, *self._log.messages())
        if follow:
            self._followers.add(connection)
        else:
            self._context.send(connection, m.Done())

    def on_congested(self, connection: Connection) -> None:
        """Only the run's own client may slow it down."""
        if connection in self._followers:
            self._followers.remove(connection)
            self._context.send(connection, m.Refusal(TorchcrewError(TOO_FAST)))

    def forget(self, connection: Connection) -> None:
        self.launchers.discard(connection)
        self._followers.discard(connection)
        self._debuggers.discard(connection)
        if connection == self.client:
            self.client = None

    def attach_debugger(self, connection: Connection) -> None:
        self._debuggers.add(connection)
        self._context.send(connection, *self.prompts.values(), m.Done())

    def on_debug_line(self, connection: Connection, rank: int) -> None:
        self._askers[rank] = connection

    def on_prompt(self, prompt: m.Prompt) -> None:
        earlier = self.prompts.get(prompt.rank, prompt)
        self.prompts[prompt.rank] = replace(prompt, reason=prompt.reason or earlier.reason)
        if prompt.reason:
            self._unannounced.append(prompt)
            self._announce_at = min(self._announce_at, self._context.now + GATHER_SECONDS)
            self._context.broadcast(list(self._debuggers), prompt)
        else:
            self._answer_asker(prompt)

    def on_resumed(self, resumed: m.Resumed) -> None:
        self.prompts.pop(resumed.rank, None)
        self._answer_asker(resumed)

    def resume_all(self) -> None:
        for rank in list(self.prompts):
            self.on_resumed(m.Resumed(rank))
        self._askers.clear()

    def advance(self) -> None:
        if self._context.reached(self._announce_at):
            prompts, self._unannounced, self._announce_at = self._unannounced, [], math.inf
            if self.client not in self._debuggers:  # Else it has a prompt, which says the same.
                self._announce([each for each in prompts if each.rank in self.prompts])

    def _answer_asker(self, event: m.Prompt | m.Resumed) -> None:
        """The other debuggers learn where the rank is, but not what pdb printed."""
        asker = self._askers.get(event.rank)
        for each in self._debuggers:
            self._context.send(each, event if asker in (each, None) else replace(event, output=""))

    def _announce(self, prompts: list[m.Prompt]) -> None:
        for group in grouped(prompts, lambda prompt: (prompt.place, prompt.reason)):
            ranks, first = rank_list(prompt.rank for prompt in group), group[0]
            self.notify(NoticeCode.PAUSED, ranks=ranks, reason=first.reason, place=first.place)
