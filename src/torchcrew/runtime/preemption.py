"""Stopping all ranks at the same step when a scheduler or the user signals any of them.

Schedulers and terminals signal every process of a job. A DataLoader worker that died of it would
fail the step before the rank could save, so forks of a rank are protected from these signals.
"""

import _thread
import atexit
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any

from torchcrew.errors import UsageError
from torchcrew.runtime import activity, groups, step_values, stop_status
from torchcrew.runtime.identity import is_distributed, is_main
from torchcrew.system.processes import FORWARDED
from torchcrew.text import say, signal_name, stopped_early

_FROM_TERMINAL = (signal.SIGHUP, signal.SIGINT)
_ECHO_SECONDS = 0.5  # A wrapper may pass on a Ctrl-C that the terminal has sent here too.
# How long a call is waited for, at least: after the one before a Ctrl-C, and after another signal.
_CTRL_C_SECONDS, _SIGNAL_SECONDS = 10.0, 20.0
_GAPS_AWAITED = 3
_SHARE_OF_GRACE = 2 / 3  # The rest of the launcher's --shutdown-timeout is left for saving.

_owner = 0  # The process that installed the handlers.
_earlier: dict[int, Any] = {}
_received = 0  # The last signal that this process got.
_interrupting: set[int] = {signal.SIGINT}  # The signals that do not wait for ever for a call.
_overdue = ""  # Why the script is about to be interrupted.
_ctrl_c_at: float | None = None
_called_at = _longest_gap = 0.0
_protecting = _protecting_workers = False


def should_stop() -> bool:
    """Whether any rank has been told to stop: time to save and exit.

    That is by SIGTERM, SIGUSR1, SIGUSR2, a first Ctrl-C, or SIGHUP unless it is ignored. Call it
    on every rank, once a step. It turns True on all ranks at the same call, and stays so.

    The first call installs the handlers; from then on these signals no longer end the process,
    and handlers that were installed earlier still run. Make that call before the loop too, so
    that the first epoch's DataLoader workers are protected as well.
    """
    listen()
    if not activity.stop_signal:
        number = received()
        if is_distributed():
            [number] = step_values.highest([number], groups.cpu_group(), "calls should_stop()")
        activity.stop_signal = number
        if activity.stop_signal and not activity.launch:
            stop_status.replace_zero(128 + activity.stop_signal)
    return bool(activity.stop_signal)


def listen(*, interrupting: bool = False) -> None:
    """Note a call at which the script can stop. The first one installs the handlers.

    Ctrl-C raises KeyboardInterrupt after all if no such call comes in time, as once the loop has
    ended. With `interrupting`, so do SIGTERM and SIGHUP.
    """
    global _called_at, _longest_gap
    now = time.monotonic()
    if _owner == os.getpid():
        _longest_gap = max(_longest_gap, now - _called_at)
    else:
        _install()
    _called_at = now
    if interrupting:
        _interrupting.update((signal.SIGTERM, signal.SIGHUP))


def received() -> int:
    """The last signal that this process has got since it listens, or 0."""
    return _received


def protect_forks() -> None:
    """Let processes forked from now on outlive the warning signals, which are for the rank."""
    global _protecting
    if not _protecting:
        _protecting = True
        os.register_at_fork(after_in_child=_in_fork)


def protect_loader_workers() -> None:
    """Let DataLoader workers forked from now on outlive every signal that stops the rank."""
    global _protecting_workers
    _protecting_workers = True
    protect_forks()


def _install() -> None:
    global _owner, _received, _ctrl_c_at
    if threading.current_thread() is not threading.main_thread():
        raise UsageError(
            "Python installs signal handlers only in the main thread: "
            "make the first call of should_stop() or autosave() there"
        )
    _owner, _received, _ctrl_c_at = os.getpid(), 0, None
    # nohup ignores SIGHUP. In a notebook or at a prompt, Ctrl-C leaves the state in memory.
    heeded = [each for each in _FROM_TERMINAL if signal.getsignal(each) is not signal.SIG_IGN]
    if hasattr(sys, "ps1") and signal.SIGINT in heeded:
        heeded.remove(signal.SIGINT)
    for number in (signal.SIGTERM, *FORWARDED, *heeded):
        if (earlier := signal.signal(number, _record_signal)) is not _record_signal:
            _earlier[number] = earlier
    protect_loader_workers()
    if not activity.launch and is_main():  # Our launcher says it, and knows about a requeue.
        atexit.register(_say_how_to_go_on, _owner)


def _say_how_to_go_on(owner: int) -> None:
    if activity.stop_signal and not activity.cut_short and owner == os.getpid():
        with suppress(OSError):  # The terminal may have been closed.
            say(stopped_early(activity.stop_signal))


def _record_signal(number: int, frame: FrameType | None) -> None:
    global _received, _overdue, _ctrl_c_at
    if os.getpid() != _owner:
        return
    now, earlier = time.monotonic(), _earlier[number]
    if _overdue:
        reason, _overdue = _overdue, ""
        raise KeyboardInterrupt(reason)
    if earlier is signal.default_int_handler:
        _ctrl_c_at = _ctrl_c_at or now
        if now > min(_ctrl_c_at + _ECHO_SECONDS, _deadline(number, now)):
            raise KeyboardInterrupt
    is_news, _received = number != _received, number
    if callable(earlier) and earlier is not signal.default_int_handler:
        earlier(number, frame)
    elif is_news and number in _interrupting:
        # Not a threading.Thread, whose locks the interrupted code may hold.
        _thread.start_new_thread(_interrupt_if_late, (number, _deadline(number, now)))


def _deadline(number: int, now: float) -> float:
    """Until when a signal that comes now waits for a call."""
    grace = now + _SHARE_OF_GRACE * activity.launch.grace if activity.launch else None
    steps = _GAPS_AWAITED * _longest_gap
    if number == signal.SIGINT:
        usual = _called_at + max(_CTRL_C_SECONDS, steps)
        return min(usual, grace or usual)
    return grace or now + max(_SIGNAL_SECONDS, steps)


def _interrupt_if_late(number: int, deadline: float) -> None:
    global _overdue
    began, main = time.monotonic(), threading.main_thread()
    if number == signal.SIGINT and not activity.launch and is_main():
        with suppress(OSError):
            say("stopping after this step, with time to save. Another Ctrl-C interrupts it now")
    while (now := time.monotonic()) < deadline or activity.expected_waits:
        if activity.expected_waits:  # Such as a save, after which the loop's body may end at once.
            deadline = max(deadline, now + 1)
        time.sleep(0.1)
    if main.ident and main.is_alive() and not (activity.stop_signal or activity.cut_short):
        waited = time.monotonic() - began
        _overdue = (
            f"the script reached no step's end in the {waited:.0f} s after {signal_name(number)}"
        )
        signal.pthread_kill(main.ident, number)


def _in_fork() -> None:
    is_worker = _protecting_workers and _forked_by_loader()
    for number in (signal.SIGTERM, *_FROM_TERMINAL):
        # Process.terminate() must go on working, and Ctrl-C must end the script's own children.
        if signal.getsignal(number) is _record_signal:
            signal.signal(number, _earlier[number] or signal.SIG_DFL)
    for number in (*FORWARDED, *_FROM_TERMINAL) if is_worker else FORWARDED:
        if signal.getsignal(number) in (_record_signal, signal.SIG_DFL, signal.default_int_handler):
            # Unlike SIG_IGN, this is not handed down to the programs that the fork starts.
            signal.signal(number, lambda number, frame: None)
    if is_worker and hasattr(signal, "sigwaitinfo"):  # macOS has no such call.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_ranks_sigterm, args=(os.getppid(),), daemon=True).start()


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
