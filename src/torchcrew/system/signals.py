"""Whether a signal would end a process, and how a process outlives one without a handler."""

import signal
from collections.abc import Iterable
from pathlib import Path


def has_handler(pid: int, number: int) -> bool:
    """Whether the process catches, blocks or awaits the signal. True where /proc does not tell."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
        masks = {line[:6]: int(line[7:], 16) for line in lines if line[:6] in ("SigCgt", "SigBlk")}
        caught, blocked = masks.get("SigCgt", -1), masks.get("SigBlk", 0)
        if blocked >> (signal.SIGSEGV - 1) & 1:  # All are, for the moment of starting a child.
            blocked = 0
        if (caught | blocked) >> (number - 1) & 1:
            return True
        # While it is in sigwait, the signals that it awaits do not show as blocked.
        waits_in = Path(f"/proc/{pid}/wchan")
        return waits_in.exists() and "sigtimedwait" in waits_in.read_text()
    except OSError:
        return True


def ignore_quietly(numbers: Iterable[int]) -> None:
    """Ignore these signals until the script handles them.

    `signal.getsignal` does not show it, since Lightning then would not install its handler.
    """
    import ctypes

    for number in numbers:
        if signal.getsignal(number) is signal.SIG_DFL:
            ctypes.CDLL(None).signal(number, ctypes.c_void_p(signal.SIG_IGN))
