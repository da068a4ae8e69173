"""The thread that samples where a rank's time goes, and tells the hub once a second.

All ranks sample at the same random instants by the wall clock. So the samples do not fall in step
with a loop, and ranks that do the same thing get the same figures.
"""

import _thread
import os
import signal
import threading
from collections.abc import Callable
from time import sleep, time

from torchcrew.protocol import messages as m
from torchcrew.rank.device_waits import DeviceWaits
from torchcrew.rank.main_thread import MainThread
from torchcrew.rank.pace import FAST_RATE, RATE, Pace
from torchcrew.rank.waits import calls_made
from torchcrew.system.processes import name_watcher_thread
from torchcrew.torch_private import c10d_hooks

_MOST_MISSED = 10  # Beyond so many seconds, the clock was set or the rank was suspended.
_FAST_SECONDS = 30


class Sampler:
    """Samples the thread that makes it. It does nothing while another thread holds `working`."""

    def __init__(
        self, spawn: m.Spawn, working: threading.Lock, send: Callable[[m.Timing], None]
    ) -> None:
        self._working, self._send = working, send
        self._device = DeviceWaits(spawn.recorder)
        self._main = MainThread(self._device)
        self._pace = Pace(spawn.rank, spawn.cwd, self._device, time())
        self._is_alone = os.environ.get("WORLD_SIZE", "1") == "1"
        self._fast_until = 0.0

    def sample_faster(self) -> None:
        self._fast_until = time() + _FAST_SECONDS

    def start(self) -> None:
        c10d_hooks.note_optimizer_steps(self._pace.updates)
        _thread.start_new_thread(self._run, ())

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        name_watcher_thread()
        rate, done = RATE, int(time() * RATE)
        while True:
            # A lone rank waits for nobody, so it only needs its timing.
            sleep(1.0 if self._is_alone else min(max(instant(done + 1, rate) - time(), 0.0), 1.0))
            now = time()
            due = int(now * rate)
            due -= instant(due, rate) > now
            with self._working:
                if not self._is_alone and 0 < due - done <= _MOST_MISSED * rate:
                    self._sample(range(done + 1, due + 1), now)
                if due // rate != done // rate:
                    self._send(self._timing(now))
                    self._pace.rate = FAST_RATE if now < self._fast_until else RATE
            done, rate = (due + 1) * self._pace.rate // rate - 1, self._pace.rate

    def _timing(self, now: float) -> m.Timing:
        if self._device.name:
            self._pace.on_calls(calls_made(), now)
        timing = self._pace.timing(now)
        if timing.period:
            queued = min(self._main.newly_queued(), timing.period.seconds)
            timing.period.queued, timing.period.cpus = queued, self._main.cpus()
        return timing

    def _sample(self, slots: range, now: float) -> None:
        """There are several if the script has held the GIL, most likely at the line it is at."""
        line = self._main.working_at()
        if self._pace.is_relative and not self._device.is_idle():
            line = None
        self._pace.on_sample(slots, now, line, self._main.batch)
        if not self._pace.has_optimizer:
            self._pace.on_calls(calls_made(), now)


def instant(slot: int, rate: int) -> float:
    """When the sample of this slot is due. A tuple of integers hashes alike in every process."""
    return (slot + hash((slot, slot >> 3)) % 1009 / 1009) / rate
