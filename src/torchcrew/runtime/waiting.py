"""Waiting for other ranks during setup, and telling the user what goes on."""

import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from torchcrew.text import say

_SLOW_SECONDS = 30.0

_said: set[str] = set()


def polls(timeout: timedelta, slow: Callable[[], str] | None = None) -> Iterator[float]:
    """The seconds waited, until the time is up: often at first, and seldom in a long wait.

    A long wait is explained once, with the text that `slow` returns.
    """
    start = time.monotonic()
    while (waited := time.monotonic() - start) < timeout.total_seconds():
        yield waited
        if slow and waited > _SLOW_SECONDS:
            say_once(slow())
            slow = None
        time.sleep(min(0.001 + waited / 20, 0.2))
    yield waited


def say_once(notice: str) -> None:
    if notice not in _said:
        _said.add(notice)
        say(notice)
