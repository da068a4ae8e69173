"""The debugger's prompt. It reacts to lines and to the hub's events, and does no I/O itself."""

import re
import time
from collections.abc import Callable

from torchcrew.protocol import messages as m
from torchcrew.text import grouped, subject

HELP = """\
list                show the paused ranks
attach RANK         talk to that rank's pdb
detach              leave it paused, and come back here
cast RANKS COMMAND  give a pdb command to several ranks, as in: cast 0,2-3 p loss   or: cast all bt
continue            resume all paused ranks (when attached, that rank alone)
quit                end the run; Ctrl-D only leaves the debugger
"""
_CONTINUE, _QUIT = ("c", "cont", "continue"), ("q", "quit", "exit")
_ANSWER_SECONDS = 3.0
_GATHER_SECONDS = 0.3


class Debugger:
    """A debugging session. One in the `foreground`, at the launch's terminal, attaches itself."""

    def __init__(
        self, send: Callable[[m.Message], None], write: Callable[[str], None], *, foreground: bool
    ) -> None:
        self.finished = False
        self._send, self._write, self._foreground = send, write, foreground
        self._paused: dict[int, m.Prompt] = {}
        self._attached: int | None = None
        self._awaited: set[int] = set()
        self._answers: dict[int, str] = {}
        self._arrivals: list[m.Prompt] = []
        self._deadline: float | None = None
        self._typed = b""
        self._ended_input = False

    @property
    def wants_input(self) -> bool:
        return not self._ended_input and (bool(self._paused) or not self._foreground)

    def greet(self) -> None:
        self._arrivals, self._deadline = [], None
        self._list()
        self._write("Type help for the commands.\n")
        self._take_lines()

    def on_event(self, event: m.Prompt | m.Resumed) -> None:
        rank = event.rank
        if isinstance(event, m.Resumed):
            self._paused.pop(rank, None)
        else:
            self._paused[rank] = event
        if rank in self._awaited:
            self._answers[rank] = self._answers.get(rank, "") + event.output
            if isinstance(event, m.Prompt):
                self._awaited.discard(rank)
                if not self._awaited:
                    self._show_answers()
        elif isinstance(event, m.Prompt) and (event.reason or event.output):
            self._arrivals.append(event)
            self._deadline = self._deadline or time.monotonic() + _GATHER_SECONDS

    def on_time(self) -> None:
        if self._deadline and time.monotonic() > self._deadline:
            if self._awaited:
                busy = subject(self._awaited, "is", "are")
                self._answers[-1] = f"{busy} still running, and may be waiting for a paused rank.\n"
                self._awaited.clear()
            self._show_answers()

    def on_input(self, data: bytes) -> None:
        unfinished = self._typed.rpartition(b"\n")[2]
        self._typed += data or (b"\n" if unfinished else b"")
        self._ended_input = not data
        if self._deadline is None:
            self._take_lines(prompted=True)

    def _take_lines(self, *, prompted: bool = False) -> None:
        """Take the lines that were typed ahead, until one must be waited for."""
        while self._deadline is None and not self.finished:
            if not prompted and (self._paused or not self._foreground):
                self._write(self._prompt())
            line, newline, rest = self._typed.partition(b"\n")
            if not newline:
                if self._ended_input:
                    self._leave()
                return
            self._typed, prompted = rest, False
            self._execute(line.decode(errors="replace").rstrip())

    def _leave(self) -> None:
        self._write("\n")
        if self._paused:
            stay = subject(self._paused, "stays", "stay")
            self._write(f"{stay} paused. To attach again, run: torchcrew debug\n")
        self.finished = not self._foreground
        self._typed, self._attached = b"", None

    def _prompt(self) -> str:
        if self._attached not in self._paused:
            self._attached = None
        if self._attached is None:
            return "(torchcrew) "
        return f"[rank {self._attached}] {self._paused[self._attached].prompt}"

    def _execute(self, line: str) -> None:
        word, _, rest = line.strip().partition(" ")
        attached = self._attached if self._attached in self._paused else None
        if word in _QUIT and not rest:
            self._quit()
        elif word == "attach":
            self._attach(rest)
        elif word == "detach":
            self._attached = None
        elif word == "cast":
            ranks, _, command = rest.strip().partition(" ")
            chosen = self._select(ranks) if command else self._misuse()
            if chosen and command.strip() in _QUIT:  # pdb's own would pass for the script's error.
                self._quit()
            else:
                self._ask(chosen, command)
        elif attached is not None:
            self._ask([attached], line)
        elif word in _CONTINUE:
            self._ask(list(self._paused), "continue")
        elif word in ("l", "list"):
            self._list()
        elif word:
            self._write(HELP if word in ("h", "help") else f"Attach to a rank first.\n{HELP}")

    def _quit(self) -> None:
        if self._paused:
            self._send(m.Quit())
        self._paused.clear()
        self.finished = not self._foreground

    def _attach(self, text: str) -> None:
        if len(ranks := self._select(text.strip())) == 1:
            self._attached = ranks[0]
            self._write(f"Rank {ranks[0]} is at {self._paused[ranks[0]].place}\n")
        elif ranks:
            self._write("Attach to one rank at a time; cast reaches several.\n")

    def _ask(self, ranks: list[int], line: str) -> None:
        for rank in ranks:
            self._send(m.DebugLine(rank, line))
        if line.strip() in _CONTINUE:
            for rank in ranks:
                del self._paused[rank]
            if self._foreground and self._paused and self._attached in ranks:
                self._attach(str(min(self._paused)))
        elif ranks:
            self._awaited, self._deadline = set(ranks), time.monotonic() + _ANSWER_SECONDS

    def _select(self, text: str) -> list[int]:
        if text in ("all", "*"):
            text = "0-999999999"
        elif not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text):
            return self._misuse()
        spans = [[int(end) for end in part.split("-")] for part in text.split(",")]
        ranks = [rank for rank in self._paused if any(s[0] <= rank <= s[-1] for s in spans)]
        if not ranks:
            self._write("No such rank is paused.\n")
            self._list()
        return sorted(ranks)

    def _misuse(self) -> list[int]:
        self._write(HELP)
        return []

    def _list(self) -> None:
        if not self._paused:
            self._write("No rank is paused. One that reaches breakpoint() will be announced.\n")
        for group in grouped(sorted(self._paused), lambda rank: self._paused[rank].place):
            self._write(f"{subject(group, 'is', 'are')} paused at {self._paused[group[0]].place}\n")

    def _show_answers(self) -> None:
        answers, self._answers, self._deadline = self._answers, {}, None
        remark = answers.pop(-1, "")
        for group in grouped(sorted(answers), answers.__getitem__):
            text = answers[group[0]]
            if text and group != [self._attached]:
                text = f"{subject(group)}:\n" + "".join(f"  {x}\n" for x in text.splitlines())
            self._write(text)
        self._write(remark)
        self._announce()
        self._take_lines()

    def _announce(self) -> None:
        arrivals = sorted(
            (a for a in self._arrivals if a.rank in self._paused), key=lambda a: a.rank
        )
        self._arrivals = []
        for group in grouped(arrivals, lambda each: (each.reason, each.output)):
            ranks = subject(each.rank for each in group)
            self._write(f"\n{ranks} {group[0].reason or 'answered'}:\n{group[0].output}")
        if arrivals and self._foreground and self._attached not in self._paused:
            self._attached, self._ended_input = arrivals[0].rank, False
            if len(self._paused) > 1:
                self._write("This is pdb, plus: attach RANK, cast RANKS COMMAND, detach.\n")
