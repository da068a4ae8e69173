"""Stopping all ranks at the same step when the scheduler signals any of them.

Schedulers signal every process of a job. A DataLoader worker that died of it would fail the step
before the rank could save, so forks of a rank are protected from these signals.
"""

import os
import signal
import sys
import threading
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from torchcrew.errors import UsageError
from torchcrew.runtime import activity, groups
from torchcrew.runtime.identity import is_distributed

_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)

_owner = 0  # The process that installed the handlers.
_earlier: dict[int, Any] = {}
_received = 0  # The last signal that this process got.
_protecting = False


def should_stop() -> bool:
    """Whether any rank has received SIGTERM, SIGUSR1 or SIGUSR2: time to save and exit.

    Call it on every rank, once a step. It turns True on all ranks at the same call, and stays so.

    The first call installs the handlers; from then on these signals no longer end the process,
    and handlers that were installed earlier still run. Make that call before the loop too, so
    that the first epoch's DataLoader workers are protected from SIGTERM as well.
    """
    if _owner != os.getpid():
        _install()
    if not activity.stop_signal:
        # On the CPU, so that reading the result does not wait for the device.
        number = torch.tensor([_received], device="cpu")
        if is_distributed():
            dist.all_reduce(number, dist.ReduceOp.MAX, group=groups.cpu_group())
        activity.stop_signal = int(number)
    return bool(activity.stop_signal)


def protect_forks() -> None:
    """Let processes forked from now on outlive the warning signals, which are for the rank."""
    global _protecting
    if not _protecting:
        _protecting = True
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
        signal.signal(number, _record_signal)
    protect_forks()


def _record_signal(number: int, frame: FrameType | None) -> None:
    global _received
    if os.getpid() == _owner:
        _received = number
        if callable(earlier := _earlier[number]):
            earlier(number, frame)


def _in_fork() -> None:
    for number in _WARNINGS:
        if signal.getsignal(number) in (_record_signal, signal.SIG_DFL):
            # Unlike SIG_IGN, this is not handed down to the programs that the fork starts.
            signal.signal(number, lambda number, frame: None)
    if signal.getsignal(signal.SIGTERM) is _record_signal:
        # Process.terminate() must go on working.
        signal.signal(signal.SIGTERM, _earlier[signal.SIGTERM] or signal.SIG_DFL)
        if hasattr(signal, "sigwaitinfo") and _forked_by_loader():  # macOS has no such call.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(
                target=_exit_on_ranks_sigterm, args=(os.getppid(),), daemon=True
            ).start()


def _forked_by_loader() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("multiprocessing."):
        frame = frame.f_back
    while frame and frame.f_globals.get("__name__", "").startswith("multiprocessing."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "torch.utils.data.dataloader"


def _exit_on_ranks_sigterm(rank: int) -> None:
    """End on the rank's SIGTERM. After anyone else's, carry on for as long as the rank does.

    torch gives each worker a handler of its own, in C, so blocking the signal is the only way.
    """
    sender = signal.sigwaitinfo([signal.SIGTERM]).si_pid
    while sender != rank and os.getppid() == rank:
        if info := signal.sigtimedwait([signal.SIGTERM], 0.05):
            sender = info.si_pid
    os._exit(0)
