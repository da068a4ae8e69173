"""When `Checkpointer.autosave` saves, and when it ends the script."""

import itertools
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from torchcrew.checkpoint import saving
from torchcrew.checkpoint.agreement import Bid, current_agreement
from torchcrew.checkpoint.failures import say_on_main
from torchcrew.data.loader import ShardedLoader, call_after_body, will_end_body
from torchcrew.runtime import activity, preemption, updates
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.identity import is_distributed, is_main
from torchcrew.text import signal_name

FIRST_SECONDS = 20.0  # Early, so that a folder that cannot be written to shows at once.
LEAST_SECONDS, MOST_SECONDS = 60.0, 30 * 60.0
_TIMES_ITS_COST = 150  # Under 1% of the run, even if the next save takes half as long again.
_AGREEING_SECONDS, _AGREEING_STEPS = 5.0, 2  # From proposing a save until its call, at most.
_MOST_RECENT = 64  # A script may build a new Checkpointer for each step.

_calls = itertools.count(1)
_numbers = itertools.count()  # For schedules, in the order of their first calls on any rank.
_due: set[int] = set()  # Those whose save the ranks have agreed on.
# Those that were called last, by number. Weak references would end at another call on each rank.
_recent: "dict[int, Schedule]" = {}
_signal = 0  # For which the ranks have saved, and are about to exit.


def interval(cost: float, step: float, pause: float) -> float:
    """Seconds from the start of a save that took `cost` until the next one is due.

    Calls come each `step` seconds, and have been as much as `pause` apart, as for an evaluation.
    """
    latest = MOST_SECONDS - _AGREEING_SECONDS - _AGREEING_STEPS * step
    latest -= min(pause, MOST_SECONDS / 2)  # One night in a debugger must not make every call save.
    return min(max(LEAST_SECONDS, _TIMES_ITS_COST * cost), latest)


class Schedule:
    """Decides, alike on every rank, what each call of one Checkpointer's `autosave` does."""

    def __init__(self, directory: Path, loaders: Iterable[ShardedLoader] = ()) -> None:
        self._directory, self._loaders = directory, weakref.WeakSet(loaders)
        self._has_loaders = bool(self._loaders)
        self._number: int | None = None
        self._call = 0  # The latest, among those of all schedules.
        self._step: int | None = None
        self._since = time.monotonic()  # The start of the latest save.
        self._cost: float | None = None  # Its seconds: in the call, and then in its thread.
        self._writer: saving.SaveThread | None = None
        self._returned: float | None = None  # From the latest call.
        self._gaps = deque([0.0], maxlen=2)  # Before the latest calls. One may be an evaluation.
        self._longest_gap = 0.0
        self._proposed = False
        # A save that waits: its step, the optimizers' steps by then, and the method that makes it.
        self._waiting: tuple[int, int, weakref.WeakMethod[Any]] | None = None
        self._stopped_at: int | None = None  # The step that it has saved since the signal.
        self._exits = False  # It has left the exit to the body's end.
        preemption.protect_loader_workers()  # The first epoch's start before the first call.

    def follow(
        self, step: int, every: int | None, save: Callable[..., None], *, late: bool = False
    ) -> None:
        """Do what this call is to do: nothing, `save(step, blocking=...)`, or that and exit.

        If any rank says `late`, the save waits for the end of the loop's body. If that will not
        show, it waits for the next call.
        """
        preemption.listen(interrupting=True)
        if self._number is None:
            self._number = next(_numbers)
        _recent[self._number] = _recent.pop(self._number, self)
        if len(_recent) > _MOST_RECENT:
            del _recent[next(iter(_recent))]
        self._measure()
        before, self._call = self._call, next(_calls)
        previous, self._step = step - 1 if self._step is None else self._step, step
        agreed = self._agree(self._number, by_clock=every is None)
        _due.update(agreed.due)
        if number := activity.stop_signal or _signal or agreed.signal:
            self._stop(step, save, before, number, late)
        elif self._waiting:  # The body's end has not come.
            self._save(step, save)
        elif self._number in _due or (every and step // every != previous // every):
            self._proposed = False
            _due.discard(self._number)
            if not self._put_off(step, save, late):
                self._save(step, save)
        self._returned = time.monotonic()

    def _save(self, step: int, save: Callable[..., None]) -> None:
        self._since, self._waiting = time.monotonic(), None
        save(step, blocking=bool(_signal))
        self._cost = time.monotonic() - self._since
        self._writer = saving.background_save(self._directory)
        if _signal:
            with suppress(OSError):  # The terminal may have been closed.
                say_on_main(f"saved step {step} in {self._directory}, after {signal_name(_signal)}")

    def _put_off(self, step: int, save: Callable[..., None], late: bool) -> bool:
        """Collective. Returns whether the save is left to the body's end, or to the next call."""
        if not self._has_loaders:
            return False
        looping = list(filter(will_end_body, self._loaders))
        are_late, are_looping = zip(*all_gather((late, bool(looping))), strict=True)
        if any(are_late) and not any(are_looping):
            assert self._number is not None
            self._waiting = None
            _due.add(self._number)
            return True
        if not (any(are_late) and all(are_looping)):
            return False
        self._waiting = step, updates.total, weakref.WeakMethod(save)
        for loader in looping:
            call_after_body(loader, self._save_waiting)
        return True

    def _save_waiting(self, loader: ShardedLoader) -> None:
        if self._waiting:
            step, steps_then, reference = self._waiting
            if steps_then == updates.total and (save := reference()):
                self._save(step, save)

    def _measure(self) -> None:
        if self._returned is not None:
            self._gaps.append(time.monotonic() - self._returned)
            self._longest_gap = max(self._longest_gap, self._gaps[-1])
        if self._writer and not self._writer.is_alive():
            self._cost = (self._cost or 0) + self._writer.seconds
            self._writer = None

    def _agree(self, number: int, *, by_clock: bool) -> Bid:
        writing = saving.background_save(self._directory)
        failed = bool(writing and writing.error)  # The next save raises it, on every rank.
        wanted = not self._proposed and (failed or (by_clock and self._is_time()))
        if not is_distributed():
            return Bid(signal=preemption.received(), due=frozenset([number] if wanted else []))
        agreement = current_agreement()
        agreed = agreement.arrive()
        if wanted and number not in agreed.due and number not in _due:
            self._proposed = True
            agreement.propose(number)
        return agreed

    def _is_time(self) -> bool:
        """By rank 0's clock, since its thread is the last to finish a save."""
        elapsed = time.monotonic() - self._since
        if self._cost is None:
            return elapsed >= FIRST_SECONDS - self._longest_gap and is_main()
        cost = math.inf if self._writer else self._cost
        return elapsed >= interval(cost, min(self._gaps), self._longest_gap) and is_main()

    def _stop(
        self, step: int, save: Callable[..., None], before: int, number: int, late: bool
    ) -> None:
        """Save. Exit once the loop's other Checkpointers, called since `before`, hold this step.

        A resume begins with the next batch, so the rest of the loop's body runs first.
        """
        global _signal
        earlier = activity.stop_signal
        activity.stop_signal = _signal = number
        in_loop = [e for e in _recent.values() if (e._call > before if before else e._step == step)]
        held, self._stopped_at = self._stopped_at, step
        # A later call waits only for those that count steps as it does, and so will catch up.
        are_alike = all(e._stopped_at in (None, held, step) and not e._exits for e in in_loop)
        may_wait = held is None or are_alike
        if not (may_wait and self._put_off(step, save, late)):
            self._save(step, save)
        elif not self._waiting:
            self._stopped_at, activity.stop_signal = None, earlier
            return
        if not may_wait:
            self._exit()
        if all(each._stopped_at == step for each in in_loop):
            self._exits = True
            looping = [loader for e in in_loop for loader in e._loaders if will_end_body(loader)]
            if not all(all_gather(bool(looping))):
                self._exit()
            for loader in looping:
                call_after_body(loader, self._exit)
        activity.stop_signal = earlier  # Until then, the signal can interrupt a long evaluation.

    def _exit(self, loader: ShardedLoader | None = None) -> NoReturn:
        activity.stop_signal = _signal
        raise SystemExit(128 + _signal)
