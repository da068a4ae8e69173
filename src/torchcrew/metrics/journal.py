"""The values that one rank holds between two flushes."""

import copy
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchcrew.errors import UsageError
from torchcrew.metrics import scalars
from torchcrew.metrics.merge import Entry, RankMetrics, condense
from torchcrew.metrics.scalars import Scalar

_HUGE = 2**60


class Journal:
    """What one rank has logged since the last flush, and the step that it has reached."""

    def __init__(self) -> None:
        self._step = 0  # The highest so far.
        self._at_step: set[str] = set()  # To log one of these again is to begin the next step.
        self.updates = 0
        self._latest = 0  # The step of the latest update, which may have named a lower one.
        self._names: set[str] = set()  # Those that have passed their check.
        # Updates that have yet to be given their steps. After a training step the caches are
        # cold, and that work is several times cheaper when it is done for many at once.
        self._unplaced: list[tuple[dict[str, Scalar], int | None, Scalar, float]] = []
        self.clear()

    @property
    def step(self) -> int:
        self._assign_steps()
        return self._step

    @property
    def at_step(self) -> set[str]:
        self._assign_steps()
        return self._at_step

    def clear(self) -> None:
        self._assign_steps()
        self._entries: list[tuple[int, Scalar, dict[str, Scalar]]] = []
        self._times: dict[int, float] = {}
        self._timers: dict[str, tuple[float, int]] = {}
        self._waiting: list[tuple[str, float]] = []  # Durations that have no step yet.

    def update(self, metrics: Mapping[str, Any], step: int | None, weight: Any) -> None:
        """Record all of the metrics or, if anything is refused, none."""
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            kind = type(metrics).__name__
            raise UsageError(f'update takes a mapping such as {{"loss": loss}}, not a {kind}')
        if not self._names.issuperset(metrics):
            self.admit(metrics)
        if type(weight) not in (int, float) or not 0 <= weight < _HUGE:
            weight = scalars.capture(weight)
            if isinstance(weight, float) and not scalars.is_weight(weight):
                raise UsageError(scalars.bad_weight(weight))
        values = scalars.capture_all(metrics)
        if step is not None:
            step = scalars.check_step(step)
        self._unplaced.append((values, step, weight, time.time()))
        self.updates += 1

    def _assign_steps(self) -> None:
        updates, self._unplaced = self._unplaced, []
        for values, step, weight, when in updates:
            self._move(values, step)
            self._times.setdefault(self._latest, when)
            self._add(values, float(weight) if type(weight) is int else weight)
            self._place_waiting()

    def admit(self, names: Iterable[str]) -> None:
        for name in names:
            scalars.check_name(name)
            self._names.add(name)

    def add_duration(self, name: str, seconds: float, updates_at_start: int) -> None:
        """A duration takes the step of the first update since its timer began."""
        self._assign_steps()
        total, calls = self._timers.get(name, (0.0, 0))
        self._timers[name] = (total + seconds, calls + 1)
        if self.updates > updates_at_start:
            self._add({name: seconds}, 1.0)
        else:
            self._waiting.append((name, seconds))

    def share(self) -> tuple[RankMetrics, str | None]:
        """This rank's part of a flush, and an error if a weight on a device proved bad."""
        self._assign_steps()
        self._place_waiting()
        entries = self._flatten()
        bad = next((entry for entry in entries if not scalars.is_weight(entry[3])), None)
        good = [entry for entry in entries if scalars.is_weight(entry[3])] if bad else entries
        share = RankMetrics(socket.gethostname(), *condense(good), self._times, self._timers)
        return share, bad and f"step {bad[0]}: {scalars.bad_weight(bad[3])}"

    def state(self) -> dict[str, Any]:
        self._assign_steps()
        return {
            "entries": [list(entry) for entry in self._flatten()],
            "times": [list(pair) for pair in self._times.items()],
            "timers": [[name, *totals] for name, totals in self._timers.items()],
            "waiting": [list(pair) for pair in self._waiting],
            "updates": self.updates,
        }

    def copy_later(self) -> Callable[[], "Journal"]:
        """Returns what makes a copy of the journal as it is now, however long it is."""
        self._assign_steps()
        twin, entries, times = copy.copy(self), len(self._entries), len(self._times)
        twin._at_step, twin._timers = set(self._at_step), dict(self._timers)
        twin._waiting, twin._unplaced = list(self._waiting), []

        def finish() -> Journal:
            # These two only grow, until they are replaced.
            twin._entries = twin._entries[:entries]
            twin._times = dict(list(twin._times.items())[:times])
            return twin

        return finish

    def restore(self, state: Mapping[str, Any]) -> None:
        self._assign_steps()
        self._entries = [(step, w, {name: value}) for step, name, value, w in state["entries"]]
        self._times = dict(state["times"])
        self._timers = {name: (seconds, calls) for name, seconds, calls in state["timers"]}
        self._waiting = [(name, seconds) for name, seconds in state["waiting"]]
        self.updates = state["updates"]

    def first_step(self) -> int:
        """The earliest step that the next flush is likely to hold."""
        self._assign_steps()
        return min(self._times, default=self._step + bool(self._at_step))

    def catch_up(self, step: int, names: Iterable[str]) -> None:
        """Join the ranks that have logged `names` at `step`, unless this one is further on."""
        self._assign_steps()
        if step >= self._step:
            self._move((), step)
            self._at_step.update(names)

    def _move(self, names: Iterable[str], step: int | None) -> None:
        if step is None:
            step = self._step if self._at_step.isdisjoint(names) else self._step + 1
        if step > self._step:
            self._step, self._at_step = step, set()
        self._latest = step

    def _add(self, values: dict[str, Scalar], weight: Scalar) -> None:
        step = self._latest
        if step == self._step:
            self._at_step.update(values)
        self._entries.append((step, weight, values))
        if step not in self._times:
            self._times[step] = time.time()

    def _place_waiting(self) -> None:
        for name, seconds in self._waiting:
            if not self.updates:  # With nothing else to go by, the timers count the steps.
                self._move([name], None)
            self._add({name: seconds}, 1.0)
        self._waiting = []

    def _flatten(self) -> list[Entry]:
        fetched = scalars.fetch(
            value for _, weight, values in self._entries for value in (weight, *values.values())
        )

        def plain(value: Scalar) -> float:
            return value if isinstance(value, float) else fetched[id(value)]

        return [
            (step, str(name), plain(value), plain(weight))
            for step, weight, values in self._entries
            for name, value in values.items()
        ]
