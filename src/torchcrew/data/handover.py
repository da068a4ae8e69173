"""Which batches the loop has taken from the queue that a prefetcher's thread fills."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from torchcrew.data.callers import reachable_queues
from torchcrew.data.steps import on_main_thread


class Handover:
    """Build it in that thread. `draws` counts the loader's draws, and `work` the loop's work."""

    def __init__(self, draws: Callable[[], int], work: Callable[[], int]) -> None:
        self.thread = threading.current_thread()
        self._draws, self._work = draws, work
        # The draws up to the item last taken, those before it, and the work done by then.
        self._taken: tuple[int, int, int] | None = None
        for each in reachable_queues():
            self._follow(each)

    @property
    def has_queue(self) -> bool:
        """Whether the loop has taken a batch from one."""
        return self._taken is not None

    def latest(self, *, worked_on: bool) -> int:
        """The latest draw that can have reached the loop, or that it can have worked on."""
        if self._taken is None:
            return self._draws()
        number, before, work = self._taken
        return before if worked_on and work == self._work() else number

    def _follow(self, items: "queue.Queue[Any]") -> None:
        """Replace the two methods that Queue leaves to its subclasses, and calls under its lock."""
        waiting = items.queue  # A reference to the Queue would keep its batches alive in a cycle.
        numbers: deque[int] = deque()  # For the latest items. Another thread's have 0.

        def put(item: object) -> None:
            numbers.append(self._draws() if threading.current_thread() is self.thread else 0)
            waiting.append(item)

        def get() -> object:
            while len(numbers) > len(waiting):  # The script has cleared the queue.
                numbers.popleft()
            number = numbers.popleft() if len(numbers) == len(waiting) else 0
            if number and on_main_thread():
                self._taken = number, self._taken[0] if self._taken else number - 1, self._work()
            return waiting.popleft()

        with items.mutex:
            vars(items).update(_put=put, _get=get)
