"""A rank's steps, with the samples that fall into each, summed up for the hub."""

import bisect
import itertools
from collections import deque
from collections.abc import Sequence

from torchcrew.diagnosis.observations import Frame
from torchcrew.diagnosis.sources import to_stack
from torchcrew.diagnosis.stragglers import Period, Tally
from torchcrew.protocol import messages as m
from torchcrew.rank.device_waits import IN_USE_SECONDS, DeviceWaits
from torchcrew.rank.main_thread import Line
from torchcrew.torch_private import recorder

RATE, FAST_RATE = 20, 80  # Samples a second: usually, and while the hub is in doubt.
_DEVICE_SECONDS = 2  # Between readings of the device's waits.
_MOST_LINES = 12
_KEPT_STEPS = 4096  # More than the CPU can be ahead of its device.
_USUAL_PART = 0.78  # So what happens at every fifth step is rare, and at every fourth is not.

_Seconds = dict[Line | None, float]  # At each line. None stands for waiting.


class _Lengths:
    """The lengths of the latest steps, which say what a rare one is."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=200)

    def limit(self, new: Sequence[float]) -> float:
        """Add these, and return the length above which a step is rare."""
        self._latest.extend(new)
        return 1.25 * sorted(self._latest)[int(_USUAL_PART * (len(self._latest) - 1))]


class Pace:
    """A step is one of the busiest optimizer. Until one has stepped, each collective is a step."""

    def __init__(self, rank: int, cwd: str, device: DeviceWaits, now: float) -> None:
        self._rank, self._cwd, self._device = rank, cwd, device
        self.rate = RATE
        self.has_optimizer = False
        # Whether all the time in which its GPU is busy counts as waiting, for want of a timing.
        # GPUs compute equally long, so the differences between ranks are still those of the waits.
        self.is_relative = False
        self._optimizer = 0  # The one whose steps count.
        self._others: set[int] = set()  # Those that have stepped since it has.
        self._updated = 0  # Its steps.
        self._batch = (0, 0, 0)  # The last that was awaited: its loader, its number, and the step.
        self._feeder = 0  # The loader that has yielded a batch for each step.
        self._unfed = 0.0  # The seconds of this period in which that one was awaited.
        self._called_at = self._period_seconds = 0.0
        self.updates: deque[tuple[float, int]] = deque(maxlen=1 << 16)  # Time and optimizer.
        self._step_ends: deque[float] = deque(maxlen=_KEPT_STEPS)  # Of the optimizer's steps.
        self._calls = 0
        self._new_calls: list[tuple[float, int]] = []  # When, and how many.
        self._samples: list[tuple[float, Line | None, float]] = []
        self._waits: dict[int, float] = {}  # By slot.
        self._lengths, self._device_lengths = _Lengths(), _Lengths()
        self._frames: dict[Line, Sequence[Frame]] = {}
        self._timed_at = self._read_at = now
        self._step_began = self._period_began = 0.0  # Until the first step has ended.
        # The step that has not ended, and the ones that have ended in this period.
        self._open: _Seconds = {}
        self._usual: _Seconds = {}
        self._rare: _Seconds = {}
        self._steps = 0

    def on_calls(self, count: int, now: float) -> None:
        if count > self._calls:
            self._called_at = now
            if not self.has_optimizer:
                self._new_calls.append((now, count - self._calls))
        self._calls = count

    def on_sample(
        self, slots: range, now: float, line: Line | None, batch: tuple[int, int] | None = None
    ) -> None:
        self._samples.append((now, line, len(slots) / self.rate))
        if line is None:
            self._waits.update({slot * FAST_RATE // self.rate: 1 / self.rate for slot in slots})
        elif batch and self._feeds_steps(*batch):
            self._unfed += len(slots) / self.rate

    def _feeds_steps(self, loader: int, number: int) -> bool:
        """Whether that loader advances with the steps, as one for an evaluation does not."""
        step = self._updated + sum(each == self._optimizer for _, each in self.updates.copy())
        before, its_number, its_step = self._batch
        if loader == before and step > its_step:
            self._feeder = loader if number - its_number >= step - its_step else 0
        self._batch = loader, number, step
        return loader == self._feeder

    def timing(self, now: float) -> m.Timing:
        device, seconds = self._device, max(now - self._timed_at, 0.0)
        waits, self._waits, self._timed_at = self._waits, {}, now
        waited = sum(waits.values())
        self._close_steps(self._new_steps())
        device.find()
        on_device: dict[int, float] = {}
        if device.name and now // _DEVICE_SECONDS != self._read_at // _DEVICE_SECONDS:
            self._read_at, on_device = now, device.read(list(self._step_ends), now)
        if device.is_timed:
            waits, period = on_device, self._device_period(list(on_device.values()))
            waited = seconds if device.is_stuck else waited + sum(on_device.values())
        else:
            period = self._period(self._step_began, self._steps)
        was_relative = self.is_relative
        meets_others = now - self._called_at < max(IN_USE_SECONDS, 2 * self._period_seconds)
        self.is_relative = device.can_be_asked and meets_others and not recorder.is_timed()
        if was_relative:  # A GPU's short rests between kernels would pass for moving delays.
            waits = {}
        return m.Timing(self._rank, seconds, waited, waits, period, device.uuid, was_relative)

    def _new_steps(self) -> list[tuple[float, int]]:
        """When steps have ended, and how many at each time."""
        calls, self._new_calls = self._new_calls, []
        updates = [self.updates.popleft() for _ in range(len(self.updates))]
        if not updates:
            return calls
        if not self.has_optimizer:  # What came before was the script's start.
            self.has_optimizer, self._step_began = True, 0.0
        ends = []
        for end, optimizer in updates:
            if optimizer == self._optimizer or optimizer in self._others or not self._optimizer:
                self._optimizer, self._others = optimizer, set()
                ends.append(end)
            else:
                self._others.add(optimizer)
        self._updated += len(ends)
        self._step_ends.extend(ends)
        return [(end, 1) for end in ends]

    def _close_steps(self, steps: list[tuple[float, int]]) -> None:
        samples, self._samples = self._samples, []
        if steps and not self._step_began:
            self._step_began = self._period_began = steps.pop(0)[0]
            self._open, self._usual, self._rare, self._steps = {}, {}, {}, 0
            samples = [each for each in samples if each[0] > self._step_began]
        ends, sums = [end for end, _ in steps], []
        if steps:
            spans = itertools.pairwise([self._step_began, *ends])
            lengths = [(b - a) / count for (a, b), (_, count) in zip(spans, steps, strict=True)]
            limit = self._lengths.limit(lengths)
            sums = [self._rare if length > limit else self._usual for length in lengths]
            for line, seconds in self._open.items():
                sums[0][line] = sums[0].get(line, 0.0) + seconds
            self._open, self._step_began = {}, ends[-1]
            self._steps += sum(count for _, count in steps)
        sums.append(self._open)
        for when, line, seconds in samples:
            own = sums[bisect.bisect_left(ends, when)]
            own[line] = own.get(line, 0.0) + seconds

    def _device_period(self, waits: Sequence[float]) -> Period | None:
        if not waits:
            return None
        limit = self._device_lengths.limit(waits)
        for waited in waits:
            own = self._rare if waited > limit else self._usual
            own[None] = own.get(None, 0.0) + waited
        return self._period(self._device.finished_at, len(waits))

    def _period(self, end: float, steps: int) -> Period | None:
        if not (steps and self._period_began):
            return None
        # A CPU that gains on its device has worked for more steps than these.
        scale = min(steps / self._steps, 1.0) if self._steps else 1.0
        usual, rare = (self._tally(each, scale) for each in (self._usual, self._rare))
        if self.is_relative:
            # The CPUs run ahead, so they disagree on the rare steps. Only a rest tells whose it is.
            rest = sum(each for line, each in self._rare.items() if line)
            usual.waited, rare.waited = usual.waited + rare.waited + rest, -rest
        seconds, self._period_began = end - self._period_began, end
        period = Period(seconds, steps, usual, rare, unfed=self._unfed)
        self._usual, self._rare, self._steps, self._unfed = {}, {}, 0, 0.0
        self._period_seconds = seconds
        return period if seconds > 0 else None

    def _tally(self, seconds: _Seconds, scale: float) -> Tally:
        lines = sorted(((each, line) for line, each in seconds.items() if line), reverse=True)
        tally = Tally(seconds.get(None, 0.0))
        for each, line in lines[:_MOST_LINES]:
            if line not in self._frames:
                self._frames[line] = to_stack([line], self._cwd)
            tally.lines += [(frame, each * scale) for frame in self._frames[line]]
        return tally
