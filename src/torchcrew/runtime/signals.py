"""Noting the scheduler's signals in a rank, and keeping them from its DataLoader workers.

Schedulers signal every process of a job. A worker that died of it would fail the step before
the rank could save.
"""

import os
import signal
import sys
import threading
from types import FrameType
from typing import Any

from torchcrew.errors import UsageError

_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)

_owner = 0  # The process that installed the handlers.
_earlier: dict[int, Any] = {}
_received = 0
_sheltering = False


def received() -> int:
    """The last signal that this process got, or 0. The first call installs the handlers."""
    if _owner != os.getpid():
        _install()
    return _received


def shelter_forks() -> None:
    """Let processes forked from now on outlive the warning signals, which are for the rank."""
    global _sheltering
    if not _sheltering:
        _sheltering = True
        os.register_at_fork(after_in_child=_in_fork)


def _install() -> None:
    global _owner, _received
    if threading.current_thread() is not threading.main_thread():
        raise UsageError(
            "Python installs signal handlers only in the main thread: "
            "make the first call of should_stop() there"
        )
    _owner, _received = os.getpid(), 0
    for number in (signal.SIGTERM, *_WARNINGS):
        _earlier[number] = signal.getsignal(number)
        signal.signal(number, _note)
    shelter_forks()


def _note(number: int, frame: FrameType | None) -> None:
    global _received
    if os.getpid() == _owner:
        _received = number
        if callable(earlier := _earlier[number]):
            earlier(number, frame)


def _in_fork() -> None:
    for number in _WARNINGS:
        if signal.getsignal(number) in (_note, signal.SIG_DFL):
            # Unlike SIG_IGN, this is not handed down to the programs that the fork starts.
            signal.signal(number, lambda number, frame: None)
    if signal.getsignal(signal.SIGTERM) is _note:
        # Process.terminate() must go on working.
        signal.signal(signal.SIGTERM, _earlier[signal.SIGTERM] or signal.SIG_DFL)
        if hasattr(signal, "sigwaitinfo") and _forked_by_loader():  # macOS has no such call.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_obey_only, args=(os.getppid(),), daemon=True).start()


def _forked_by_loader() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("multiprocessing."):
        frame = frame.f_back
    while frame and frame.f_globals.get("__name__", "").startswith("multiprocessing."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "torch.utils.data.dataloader"


def _obey_only(rank: int) -> None:
    """End on the rank's SIGTERM. After anyone else's, carry on for as long as the rank does.

    torch gives each worker a handler of its own, in C, so blocking the signal is the only way.
    """
    sender = signal.sigwaitinfo([signal.SIGTERM]).si_pid
    while sender != rank and os.getppid() == rank:
        if info := signal.sigtimedwait([signal.SIGTERM], 0.05):
            sender = info.si_pid
    os._exit(0)
