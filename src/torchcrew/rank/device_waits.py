"""How long a rank's GPU waits for the others.

Under NCCL the CPU only queues work, so what it does says nothing about that. But a GPU that waits
in a collective stays busy, while that of a late rank runs out of work. And if the user has torch
time the collectives on the device, the time of one includes the wait for the last rank.
"""

import bisect
import ctypes
import sys
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from torchcrew.text import grouped
from torchcrew.torch_private import recorder
from torchcrew.torch_private.used_devices import used_devices

IN_USE_SECONDS = 10.0
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class DeviceWaits:
    """The rank's GPU, once its script has used one. `path` is its flight recorder's socket."""

    def __init__(self, path: str) -> None:
        self.name = self.uuid = ""
        self.is_timed = False  # It has lately finished collectives.
        self.is_stuck = False  # It has been in one collective since the last reading.
        self.finished_at = 0.0  # The last collective that has been counted.
        self._path = path
        self._marks: list[Hashable] = []
        self._counted = -1
        self._has_any = self._in_collective = False

    def find(self) -> None:
        """A script may touch another rank's GPU too. Its own has the most of its memory."""
        every = used_devices()
        used, self._has_any = [name for name in every if name.startswith("cuda")], bool(every)
        if used and used != [self.name]:
            cuda = _cuda()
            _leave_captures_alone()
            with suppress(*recorder.CHANGED):
                self.name = max(used, key=cuda.memory_reserved)
                cuda.set_device(self.name)  # For this thread, which must not start the first GPU.
                self.uuid = str(cuda.get_device_properties(self.name).uuid)

    @property
    def can_be_asked(self) -> bool:
        return bool(self.name) and not _may_capture()

    def is_idle(self) -> bool:
        """While it has work, a wait of the CPU costs nothing."""
        if self.can_be_asked:
            with suppress(RuntimeError):  # The script will hear of the device's error by itself.
                return bool(_cuda().default_stream(self.name).query())
        return not self._has_any  # One that cannot be asked may be busy.

    def read(self, step_ends: Sequence[float], now: float) -> dict[int, float]:
        """The wait in each step that it has finished since, by the step's first collective."""
        marks = recorder.progress_marks() if self.can_be_asked else []
        waits = {}
        if marks != self._marks and recorder.is_timed():
            self._marks = marks
            entries = recorder.timed_entries(self._path)
            self._in_collective = any(each.state == "started" for each in entries)
            waits = self._count(entries, step_ends)
        self.is_stuck = self._in_collective and not waits and self.is_timed
        self.is_timed = self.is_stuck or now - self.finished_at < IN_USE_SECONDS
        return waits

    def _count(self, entries: list[recorder.Entry], step_ends: Sequence[float]) -> dict[int, float]:
        ends = step_ends or _step_ends(entries)

        def step_of(entry: recorder.Entry) -> int:
            return bisect.bisect(ends, entry.time_created_ns / 1e9) if ends else entry.record_id

        done = [e for e in entries if e.record_id > self._counted and e.duration_ms is not None]
        waits = {}
        for step in grouped(done, step_of)[:-1]:  # The last may not be whole.
            self._counted, self.finished_at = step[-1].record_id, step[-1].last_change
            waits[step[0].collective_seq_id] = _waited(step)
        return waits


def _step_ends(entries: Sequence[recorder.Entry]) -> list[float]:
    """Without an optimizer, the rarest collective of the backward passes comes once in each."""
    in_backward = (entry for entry in entries if entry.is_of_backward)
    kinds = grouped(in_backward, lambda entry: (entry.profiling_name, str(entry.input_sizes)))
    rarest = min((kind for kind in kinds if len(kind) > 2), key=len, default=[])
    return [entry.time_created_ns / 1e9 for entry in rarest]


def _waited(step: Sequence[recorder.Entry]) -> float:
    """The longest collective of each pass, forward or backward, which the threads tell apart.

    Collectives overlap with computation, so a rank that is a little ahead is early at every one.
    Their sum would count that lead many times.
    """
    longest: list[float] = []
    for before, entry in zip([None, *step], step, strict=False):
        if before is None or before.thread_id != entry.thread_id:
            longest.append(0.0)
        longest[-1] = max(longest[-1], entry.duration_ms or 0.0)
    return sum(longest) / 1000


def _cuda() -> Any:
    return sys.modules["torch.cuda"]


def _leave_captures_alone() -> None:
    """By default, a question from this thread spoils another thread's capture of a CUDA graph."""
    with suppress(OSError, AttributeError):  # Not NVIDIA's driver.
        mode = ctypes.c_int(_RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def _may_capture() -> bool:
    """Once a script is known to capture CUDA graphs, its device is asked nothing more."""
    return getattr(_cuda().graph, "default_capture_stream", None) is not None
