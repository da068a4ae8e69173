"""pdb inside a rank, with the probe's channel in place of a terminal."""

import io
import os
import pdb
import threading
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from torchcrew.core import messages as m
from torchcrew.core.sources import is_installed, printable
from torchcrew.rank import stacks
from torchcrew.rank.probe import Probe

_MOST_OUTPUT = 1 << 20
_one_at_a_time = threading.RLock()


class _Console(io.StringIO):
    """Both of pdb's streams. What it has written is sent when it asks for the next line."""

    def __init__(self, ask: Callable[[str], str]) -> None:
        super().__init__()
        self._ask = ask

    def take(self) -> str:
        text = self.getvalue()[-_MOST_OUTPUT:]
        self.seek(0)
        self.truncate()
        return printable(text)

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self._ask(self.take()) + "\n"


class _RankPdb(pdb.Pdb):
    def __init__(self, probe: Probe, reason: str) -> None:
        self._console = _Console(self._ask)
        super().__init__(stdin=self._console, stdout=self._console, nosigint=True)
        self._probe = probe
        self._reason = reason

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        with _one_at_a_time:
            self._probe.paused = True
            try:
                super().interaction(frame, traceback)
            finally:
                self._probe.paused = False
                self._probe.send(m.Resumed(self._probe.spawn.rank, self._console.take()))

    def set_continue(self) -> None:
        self._reason = "reached a breakpoint"  # If it stops again.
        super().set_continue()

    def _ask(self, output: str) -> str:
        output, newline, prompt = output.rpartition("\n")
        assert self.curframe is not None
        code, line = self.curframe.f_code, self.stack[self.curindex][1]
        file = code.co_filename.removeprefix(os.path.join(self._probe.spawn.cwd, ""))
        place = printable(f"{file}:{line} in {code.co_name}")
        reason, self._reason = self._reason, ""
        self._probe.send(m.Prompt(self._probe.spawn.rank, place, output + newline, prompt, reason))
        try:
            answer = self._probe.inbox.get()
        except KeyboardInterrupt:  # pdb would swallow it, but it means that the run is ending.
            os._exit(130)
        assert isinstance(answer, m.DebugLine)
        return answer.line


def pause(frame: FrameType, probe: Probe) -> None:
    _RankPdb(probe, "reached a breakpoint").set_trace(frame)


def post_mortem(error: BaseException, probe: Probe) -> None:
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    users = [each for each in entries if not is_installed(each.tb_frame.f_code.co_filename)]
    debugger = _RankPdb(probe, f"raised {stacks.one_line(error)}")
    debugger.reset()
    if users and (depth := len(entries) - 1 - entries.index(users[-1])):
        debugger.cmdqueue.append(f"up {depth}")  # Start in the user's own code.
    debugger.interaction(None, (users or entries)[0])
