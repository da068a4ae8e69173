"""A reduction that is under way."""

import threading
import time
from typing import Any

import torch

from torchcrew.errors import PeerLost
from torchcrew.models.ddp.timeline import Span, stamp

_POLL_SECONDS = 0.0005


class Flight:
    """One thread lands it, and another waits for that."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._future: torch.futures.Future[Any] | None = None
        self._start = self._end = stamp(device)
        self.error: Exception | None = None
        self.landed = threading.Event()
        self.is_awaited = False

    @property
    def span(self) -> Span:
        return self._start, self._end

    def take_off(self) -> None:
        """Leave out the time that it has spent in a queue."""
        self._start = stamp(self._device)

    def land(self, error: Exception | None = None) -> None:
        self._end = stamp(self._device)
        self.error = error
        self.landed.set()

    def follow(self, future: "torch.futures.Future[Any]") -> None:
        """Land with a process group's `future`."""
        self._future = future
        future.add_done_callback(lambda _: self.land())

    def wait(self, timeout: float | None = None) -> None:
        """Raise what it raised. Without a `timeout`, an accelerator waits and the CPU does not."""
        self.is_awaited = True
        if timeout is not None and not self._arrives_within(timeout):
            raise PeerLost(
                f"Reducing gradients timed out after {timeout:g} s, the sync_timeout_secs of "
                "OverlapConfig: another rank is slow, or is not reducing the same gradients"
            )
        if self._future is not None:
            self._future.wait()
        self.landed.wait()
        if self.error is not None:
            raise self.error

    def _arrives_within(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        if not self.landed.wait(timeout):
            return False
        # An accelerator's future is done as soon as its kernel is queued.
        while self._device.type != "cpu" and not self._end.query():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True
