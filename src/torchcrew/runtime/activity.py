"""What the training code in this process and the launcher's monitor, if any, tell each other.

These are plain attributes, so they cost nothing when nobody reads them.
"""

import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from torchcrew.diagnosis.breakpoints import file_calls_breakpoint
from torchcrew.system.installed import is_installed

_FOR_THE_DEBUGGER = timedelta(days=20)


@dataclass
class LaunchInfo:
    """What torchcrew's launcher tells a rank that it has started."""

    environment: dict[str, str]  # Before the script changed it.
    modules: frozenset[str]  # Those that were imported before the script.
    may_pause: bool  # It may enter the debugger, whatever its files hold.
    send: Callable[[Any], None]  # Takes a message for the hub.
    grace: float  # The seconds from a stopping signal until it is killed.


class Saver(Protocol):
    """What saves the state of the last call of autosave when the run fails."""

    directory: Path
    seconds: float  # The longest that it may take.

    def begin(self, gone: Collection[int] = (), *, has_ended: bool = False) -> None: ...

    def hold(self) -> None: ...

    def wait(self) -> None: ...


launch: LaunchInfo | None = None
exchanges: "weakref.WeakSet[Exchange]" = weakref.WeakSet()
savers: "weakref.WeakSet[Saver]" = weakref.WeakSet()
expected_waits = 0
cut_short = False  # An exception has ended the script, or its run has failed or is deadlocked.
exit_status = 0  # Of the script, which Python does not tell atexit's functions.
reduced_numbers: deque[float] = deque(maxlen=8)  # The latest that all_reduce has returned.
stop_signal = 0  # The signal for which all ranks stop, at should_stop() or autosave().
lifted_timeout: float | None = None  # The longest that lift_timeout has replaced, in seconds.


class Exchange:
    """A series of collectives that torch's flight recorder does not see.

    Every member uses the same `name`, adds one to `started` when it enters a collective and one
    to `finished` when it leaves.
    """

    def __init__(self, name: str, ranks: Sequence[int]) -> None:
        self.name = name
        self.ranks = tuple(ranks)  # Global ranks.
        self.started = 0
        self.finished = 0
        exchanges.add(self)


@contextmanager
def expected_wait() -> Iterator[None]:
    """Mark a wait that may take any time, so that it is not reported as a stall."""
    global expected_waits
    expected_waits += 1
    try:
        yield
    finally:
        expected_waits -= 1


def save_at_failure() -> None:
    """Call it in the main thread once the script has failed. It returns by the deadline."""
    for saver in (all_savers := list(savers)):
        saver.begin(has_ended=True)
    with suppress(KeyboardInterrupt):
        for saver in all_savers:
            saver.wait()


def saver_seconds() -> dict[str, float]:
    return {str(saver.directory): saver.seconds for saver in list(savers)}


def join(thread: threading.Thread, seconds: float) -> None:
    """Wait for a thread that waits for the device, but only a second if the script is cut short.

    Its last collectives may then be ones that the other ranks never make.
    """
    deadline = time.monotonic() + seconds
    with expected_wait():
        while thread.is_alive() and (left := deadline - time.monotonic()) > 0:
            thread.join(min(left, 1.0))
            if cut_short:
                return


def lift_timeout(timeout: timedelta) -> timedelta:
    """The timeout to give torch: none in effect if a rank may pause, and the hub enforces it.

    A wait that has begun cannot be extended, so this is decided before any pause.
    """
    global lifted_timeout
    if launch and timeout < _FOR_THE_DEBUGGER and (launch.may_pause or _has_breakpoint(launch)):
        lifted_timeout = max(lifted_timeout or 0, timeout.total_seconds())
        return _FOR_THE_DEBUGGER
    return timeout


def _has_breakpoint(launch: LaunchInfo) -> bool:
    if os.environ.get("PYTHONBREAKPOINT") == "0":
        return False
    for name, module in list(sys.modules.items()):
        if name == "__main__" or name not in launch.modules:
            with suppress(TypeError, KeyError):
                path = vars(module)["__file__"]
                is_own = isinstance(path, str) and path.endswith(".py") and not is_installed(path)
                if is_own and file_calls_breakpoint(path):
                    return True
    return False
