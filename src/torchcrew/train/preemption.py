"""Stopping all ranks at the same step when the scheduler asks for the machines back."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

import torch
import torch.distributed as dist

from torchcrew.core import activity
from torchcrew.core.errors import UsageError
from torchcrew.train.groups import cpu_group
from torchcrew.train.identity import is_distributed

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_owner = 0  # The process that installed the handlers. Its forks inherit them.
_received = 0
_agreed = 0


def should_stop() -> bool:
    """Whether any rank has received SIGTERM, SIGUSR1 or SIGUSR2: time to save and exit.

    Call it on every rank, once a step. It turns True on all ranks at the same call, and stays so.
    The first call installs the handlers; from then on these signals no longer end the process.
    Handlers that were installed earlier still run.
    """
    global _agreed
    if _owner != os.getpid():
        _install()
    if not _agreed:
        _agreed = _highest(_received) if is_distributed() else _received
        activity.stop_signal = _agreed
    return bool(_agreed)


def _highest(number: int) -> int:
    flag = torch.tensor([number], device="cpu")
    dist.all_reduce(flag, dist.ReduceOp.MAX, group=cpu_group())
    return int(flag)


def _install() -> None:
    global _owner, _received, _agreed
    if threading.current_thread() is not threading.main_thread():
        raise UsageError(
            "Python installs signal handlers only in the main thread: "
            "make the first call of should_stop() there"
        )
    _owner, _received, _agreed = os.getpid(), 0, 0
    for number in _SIGNALS:
        signal.signal(number, _handler(signal.getsignal(number)))


def _handler(earlier: object) -> Callable[[int, FrameType | None], None]:
    owner = os.getpid()

    def note(number: int, frame: FrameType | None) -> None:
        global _received
        if os.getpid() == owner:
            _received = number
            if callable(earlier):
                earlier(number, frame)

    return note
