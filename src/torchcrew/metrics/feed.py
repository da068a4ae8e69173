"""The threads that feed the trackers, one each, so that none can end or stall training."""

import atexit
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from torchcrew.metrics.formats import Row
from torchcrew.metrics.trackers import BUILT_IN, Tracker, TrackerContext
from torchcrew.text import say

BACKLOG = 20_000  # Steps that may wait for one tracker. Without a limit, memory would grow.
CLOSE_SECONDS = 30.0  # Seconds that the end of a run waits for the trackers.

_Batch = list[tuple[dict[str, float], int]]


class _Feed:
    """One tracker, with the thread and the queue that feed it."""

    def __init__(self, tracker: str | Tracker, context: TrackerContext) -> None:
        self._built_in = isinstance(tracker, str)
        self._name = tracker if isinstance(tracker, str) else type(tracker).__name__
        self._tracker: Any = tracker
        self._batches: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()
        self._sent = self._taken = 0  # Each is written by one thread alone.
        self._said: set[str] = set()
        self._thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        if self._built_in and not self._attempt(self._build, context):
            return
        self._thread.start()

    def send(self, rows: Sequence[Row]) -> None:
        if not self._thread.is_alive():
            return
        if self._sent - self._taken >= BACKLOG:
            self._say_once("behind", "has fallen behind, and misses steps until it catches up")
            return
        self._sent += len(rows)
        self._batches.put([({n: s.mean for n, s in row.metrics.items()}, row.step) for row in rows])

    def end(self) -> None:
        self._batches.put(None)

    def wait(self, deadline: float) -> None:
        if self._thread.is_alive():
            self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            missing = self._sent - self._taken
            self._say_once(
                "stuck", f"did not finish in {CLOSE_SECONDS:g} s, with {missing} steps left"
            )

    def _build(self, context: TrackerContext) -> None:
        self._tracker = BUILT_IN[self._name][0](context)

    def _work(self) -> None:
        if self._built_in and not self._attempt(self._tracker.start):
            return
        while (batch := self._batches.get()) is not None:
            for metrics, step in batch:
                self._attempt(self._tracker.log, metrics, step)
                self._taken += 1
            if self._built_in and hasattr(self._tracker, "commit"):
                self._attempt(self._tracker.commit)
        if hasattr(self._tracker, "close"):
            self._attempt(self._tracker.close)

    def _attempt(self, call: Callable[..., object], *arguments: object) -> bool:
        try:
            call(*arguments)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the edge of someone else's code
            self._say_once("failed", f"failed, and training goes on: {error!r}")
            return False
        return True

    def _say_once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            say(f"the tracker {self._name} {message}")


class Feeds:
    """The trackers of one run, from its first flush until it is finalized or the process ends."""

    def __init__(self, trackers: Sequence[str | Tracker], context: TrackerContext) -> None:
        self._feeds = [_Feed(tracker, context) for tracker in trackers]
        self._pid = os.getpid()
        atexit.register(self.close)

    def send(self, rows: Sequence[Row]) -> None:
        for feed in self._feeds:
            feed.send(rows)

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() != self._pid:
            return
        deadline = time.monotonic() + CLOSE_SECONDS
        for feed in self._feeds:
            feed.end()
        for feed in self._feeds:
            feed.wait(deadline)
