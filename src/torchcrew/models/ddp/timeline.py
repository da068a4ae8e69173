"""Where the time of the latest backward pass and its reductions went."""

import time
from collections.abc import Iterable
from typing import Any

import torch

Stamp = Any  # Seconds on the CPU, and an event of the current stream on an accelerator.
Span = tuple[Stamp, Stamp]


def stamp(device: torch.device) -> Stamp:
    """The moment at which `device` finishes the work that has been queued so far."""
    if device.type == "cpu":
        return time.perf_counter()
    event = torch.get_device_module(device).Event(enable_timing=True)
    event.record()
    return event


class Timeline:
    """Spans of time by kind. Nothing is worked out until someone asks."""

    def __init__(self) -> None:
        self.backward: Span | None = None
        self.pauses: list[Span] = []  # Backward stood still for a comm hook.
        self.waits: list[Span] = []  # The training loop waited, after backward.
        self.flights: list[Span] | None = []  # None where they could not be seen.

    def summary(self) -> dict[str, float | None]:
        """Milliseconds, and the share of the communication that backward hid."""
        backward = communication = exposed = ratio = None
        if self.backward:
            backward = _covered([self.backward, *self.pauses]) - _covered(self.pauses)
        if self.waits:
            exposed = _covered(self.pauses + self.waits)
            if self.flights is not None:
                communication = _covered(self.pauses + self.waits + self.flights)
                ratio = max(0.0, 1 - exposed / communication) if communication else None
        return {
            "backward_ms": backward,
            "communication_ms": communication,
            "exposed_communication_ms": exposed,
            "overlap_ratio": ratio,
        }


def _covered(spans: list[Span]) -> float:
    """The milliseconds that lie in at least one of `spans`."""
    if not spans:
        return 0.0
    origin = spans[0][0]
    return _union((_since(origin, start), _since(origin, end)) for start, end in spans)


def _since(origin: Stamp, moment: Stamp) -> float:
    if isinstance(moment, float):
        return float(moment - origin) * 1000
    origin.synchronize()
    moment.synchronize()
    return float(origin.elapsed_time(moment))


def _union(spans: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
