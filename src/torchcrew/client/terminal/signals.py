"""Signals as a descriptor, for a client that waits on several at once."""

import os
import signal
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any


class SignalPipe:
    """A descriptor that turns readable when a signal has come, or another thread has news."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.reader, self._writer = os.pipe()
        os.set_blocking(self.reader, False)
        os.set_blocking(self._writer, False)
        self._caught: list[int] = []
        self._before: dict[int, Any] = {}
        self._closing = threading.Lock()
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                # What the caller handles or ignores, as nohup does SIGHUP, stays that way.
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._before[number] = signal.signal(number, self._catch)

    def _catch(self, number: int, _: object) -> None:
        self._caught.append(number)
        self.wake()

    def wake(self) -> None:
        if self._closing.acquire(blocking=False):
            with suppress(OSError):
                os.write(self._writer, b".")
            self._closing.release()

    def take(self) -> list[int]:
        with suppress(BlockingIOError):
            os.read(self.reader, 4096)
        return [self._caught.pop(0) for _ in range(len(self._caught))]

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        self._closing.acquire()  # For good: a late wake must not write to a reused descriptor.
        os.close(self.reader)
        os.close(self._writer)
