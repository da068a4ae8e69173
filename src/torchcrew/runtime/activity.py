"""What the training code in this process tells the launcher's monitor, if there is one.

These are plain attributes, so they cost nothing when nobody reads them.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

exchanges: "weakref.WeakSet[Exchange]" = weakref.WeakSet()
expected_waits = 0
stop_signal = 0  # The signal for which should_stop() has returned True.
# Where a rank may pause for the debugger, the probe lengthens a timeout, and the hub enforces it.
lift_timeout: Callable[[timedelta], timedelta] = lambda timeout: timeout  # noqa: E731


class Exchange:
    """A series of collectives that torch's flight recorder does not see.

    Every member uses the same `name`, adds one to `started` when it enters a collective and one
    to `finished` when it leaves.
    """

    def __init__(self, name: str, ranks: Sequence[int], operation: str = "all_reduce") -> None:
        self.name = name
        self.ranks = tuple(ranks)  # Global ranks.
        self.operation = operation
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
