"""pdb inside a rank, with the monitor's channel in place of a terminal."""

import io
import os
import pdb
import threading
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from torchcrew.protocol import messages as m
from torchcrew.rank import stacks
from torchcrew.rank.monitor import Monitor
from torchcrew.system.installed import is_installed
from torchcrew.text import printable

_MOST_OUTPUT = 1 << 20
_CALLERS = ("torchcrew.rank.entry", "torchcrew.rank.script", "torchcrew.rank.call")
_one_at_a_time = threading.RLock()

_Stack = list[tuple[FrameType, int]]


class _PdbStreams(io.StringIO):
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
    """A pdb that sends its prompts to the hub, and hides the frames that started the rank."""

    def __init__(self, monitor: Monitor, kind: m.PauseKind, reason: str) -> None:
        self._console = _PdbStreams(self._ask)
        super().__init__(stdin=self._console, stdout=self._console, nosigint=True)
        self._monitor = monitor
        self._kind, self._reason = kind, reason

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        if frame and _calls_the_script(frame):  # A step has gone past the script's end.
            self.set_continue()
            return
        _unmark(frame)
        with _one_at_a_time:
            self._monitor.paused = True
            try:
                super().interaction(frame, traceback)
            finally:
                self._monitor.paused = False
                self._monitor.send(m.Resumed(self._monitor.spawn.rank, self._console.take()))

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[_Stack, int]:
        """Without the frames that started the rank. After an error, it opens in the user's code."""
        whole, _ = super().get_stack(f, t)
        starts = [at + 1 for at, (frame, _) in enumerate(whole) if _calls_the_script(frame)]
        stack = whole[max(starts, default=0) :] or whole
        users = [at for at, (each, _) in enumerate(stack) if not is_installed(_file(each))]
        return stack, users[-1] if f is None and users else len(stack) - 1

    def set_continue(self) -> None:
        self._kind, self._reason = "breakpoint", "reached a breakpoint"  # If it stops again.
        super().set_continue()

    def _ask(self, output: str) -> str:
        # Otherwise it asks for a statement's next line, or a recursive debugger asks.
        prompt = self.prompt if output.endswith(self.prompt) else output.rpartition("\n")[2]
        output = output.removesuffix(prompt)
        newline = "\n" if output[-1:] not in ("", "\n") else ""
        assert self.curframe is not None
        code, line = self.curframe.f_code, self.stack[self.curindex][1]
        file = code.co_filename.removeprefix(os.path.join(self._monitor.spawn.cwd, ""))
        place = printable(f"{file}:{line} in {code.co_name}")
        reason, self._reason = self._reason, ""
        self._monitor.send(
            m.Prompt(self._monitor.spawn.rank, place, output + newline, prompt, reason, self._kind)
        )
        try:
            while not isinstance(answer := self._monitor.inbox.get(), m.DebugLine):
                pass  # A call's result has been taken.
        except KeyboardInterrupt:  # pdb would swallow it, but it means that the run is ending.
            os._exit(130)
        return answer.line


def _file(frame: FrameType) -> str:
    return frame.f_code.co_filename


def _calls_the_script(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in _CALLERS


def _unmark(frame: FrameType | None) -> None:
    """The stall watch marks frames with a flag that would have pdb stop at every instruction."""
    while frame:
        frame.f_trace_opcodes = False
        frame = frame.f_back


def pause(frame: FrameType, monitor: Monitor) -> None:
    _unmark(frame)
    _RankPdb(monitor, "breakpoint", "reached a breakpoint").set_trace(frame)


def post_mortem(error: BaseException, monitor: Monitor) -> None:
    debugger = _RankPdb(monitor, "post_mortem", f"raised {stacks.one_line(error)}")
    debugger.reset()
    debugger.interaction(None, error.__traceback__)
