"""The one comm hook that torch's reducer takes, with the user's chained behind it.

A Python hook slows every step, so it is only installed for whoever needs something from it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable
from torch.futures import Future

from torchcrew.models.ddp.config import OverlapConfig
from torchcrew.models.ddp.flight import Flight
from torchcrew.models.ddp.timeline import stamp
from torchcrew.models.ddp.watcher import Watcher
from torchcrew.runtime.groups import backends


@dataclass(frozen=True)
class UserHook:
    function: Callable[[Any, dist.GradBucket], "Future[Tensor]"]
    state: Any


class CommHook:
    """Times reductions, bounds them, and holds them back until backward has finished."""

    def __init__(self, group: dist.ProcessGroup, config: OverlapConfig, watcher: Watcher) -> None:
        self._group = group
        self._config = config
        self._watcher = watcher
        self._held: list[tuple[dist.GradBucket, Future[Tensor]]] = []
        self._flights: list[Flight] = []
        self._must_wait = False
        self._user: UserHook | None = None
        self.joining = False

    def chain(self, user: UserHook, device: torch.device) -> None:
        """Have the user's hook do the reducing."""
        self._user = user
        # PowerSGD starts collectives from callbacks, and on Gloo those of two buckets interleave.
        is_power_sgd = any(kind.__name__ == "PowerSGDState" for kind in type(user.state).__mro__)
        self._must_wait = is_power_sgd and backends(self._group).get(device.type) == "gloo"

    def __call__(self, state: None, bucket: dist.GradBucket) -> "Future[Tensor]":
        if not self._watcher.running:
            # A joined rank, or the first step of a static graph: the caller waits next.
            future = self._launch(bucket)
            if self._config.sync_timeout_secs is not None or bucket.is_last():
                self.finish()
            return future
        if bucket.is_last():
            # This runs just before the reducer's own wait, which may be in a nested backward.
            Variable._execution_engine.queue_callback(self.finish)
        # Joined ranks reduce the buckets before the map of used parameters, which follows the last.
        if self._config.enabled or (self.joining and bucket.is_last()):
            self._release()
            return self._launch(bucket)
        device = bucket.buffer().device
        promise: Future[Tensor] = Future(devices=None if device.type == "cpu" else [device])
        self._held.append((bucket, promise))
        return promise

    def finish(self) -> None:
        """Start what was held back, and wait for all of it."""
        self._release()
        flights, self._flights = self._flights, []
        for flight in flights:
            flight.wait(self._config.sync_timeout_secs)
        if (spans := self._watcher.timeline.flights) is not None:
            spans += [flight.span for flight in flights]

    def _release(self) -> None:
        held, self._held = self._held, []
        for bucket, promise in held:
            _forward(self._launch(bucket), promise)

    def _launch(self, bucket: dist.GradBucket) -> "Future[Tensor]":
        buffer = bucket.buffer()
        flight = Flight(buffer.device) if self._is_watched() else None
        if self._user is None:
            # The same arithmetic as torch's, since other ranks may be running without this hook.
            buffer.mul_(1 / self._group.size())
            work = dist.all_reduce(buffer, group=self._group, async_op=True)
            future = work.get_future().then(lambda done: done.value()[0])
        else:
            future = self._user.function(self._user.state, bucket)
        if flight is not None:
            flight.follow(future)
            self._flights.append(flight)
        if self._must_wait and flight is not None:
            flight.wait(self._config.sync_timeout_secs)
        elif self._must_wait:
            future.wait()
        if flight is not None and self._watcher.running:
            self._watcher.timeline.pauses.append((flight.span[0], stamp(buffer.device)))
        return future  # type: ignore[no-any-return]

    def _is_watched(self) -> bool:
        return self._watcher.measuring or self._config.sync_timeout_secs is not None


def _forward(source: "Future[Tensor]", promise: "Future[Tensor]") -> None:
    def fulfil(done: "Future[Tensor]") -> None:
        try:
            promise.set_result(done.value())
        except RuntimeError as error:
            promise.set_exception(error)  # type: ignore[arg-type]

    source.add_done_callback(fulfil)
