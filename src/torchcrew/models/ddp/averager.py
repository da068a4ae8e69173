"""Averaging gradients where they lie, without torch's reducer."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from torchcrew.errors import UsageError
from torchcrew.models.ddp.buckets import Bucket, Roster
from torchcrew.models.ddp.flight import Flight
from torchcrew.models.ddp.link import Link, Reduction
from torchcrew.models.ddp.timeline import Span
from torchcrew.runtime.groups import backends


@dataclass
class Pending:
    """A flight, and the copies that bring its result to where it belongs."""

    flight: Flight
    deliveries: Sequence[tuple[Tensor, Tensor]] = ()  # To, from.
    timeout: float | None = None  # Shared memory keeps its own time.

    def finish(self) -> Span:
        self.flight.wait(self.timeout)
        for target, source in self.deliveries:
            target.detach().copy_(source)
        return self.flight.span


class Averager:
    """Averages through `link` where there is one, else through `group`, else not at all."""

    def __init__(
        self,
        roster: Roster,
        buckets: list[Bucket],
        group: dist.ProcessGroup | None,
        link: Link | None,
        timeout: float | None,
    ) -> None:
        self.roster = roster
        self.buckets = buckets
        self.group = group
        self.link = link
        self.timeout = timeout
        # Room for each bucket and each parameter alone. Parts of buckets come and go.
        remember = lru_cache(len(buckets) + len(roster.names) + 16)
        self._reduction: Callable[[Bucket], Reduction] = remember(partial(_prepare, link, roster))

    def average(self, bucket: Bucket) -> None:
        """Average the bucket's gradients on this thread."""
        gradients = self.roster.gradients(bucket)
        if self.link is None or gradients[0].is_sparse:
            self.start(bucket, gradients).finish()
        else:
            self.link.average(self._reduction(bucket), gradients, self.timeout)

    def start(self, bucket: Bucket, tensors: list[Tensor], after: Flight | None = None) -> Pending:
        """Begin to average `tensors`, which stand for the bucket's gradients, in place."""
        if self.link is None or tensors[0].is_sparse:
            return self._start_on_group(tensors)
        return Pending(self.link.start(self._reduction(bucket), tensors, self.timeout, after))

    def average_held(self, skip: Collection[int] = ()) -> None:
        """Average every gradient that any rank holds. A rank without it counts as zero."""
        if self.group is None:
            return
        held = self._held_anywhere()
        under_way: deque[Pending] = deque()
        for whole in self.buckets:
            if not (bucket := tuple(i for i in whole if held[i] and i not in skip)):
                continue
            if self.link is not None:
                self.average(bucket)
                continue
            under_way.append(self.start(bucket, self.roster.gradients(bucket)))
            if len(under_way) > 2:  # Each is a copy, and two keep the network busy.
                under_way.popleft().finish()
        for pending in under_way:
            pending.finish()

    def _held_anywhere(self) -> list[float]:
        parameters = self.roster.parameters
        flags = [parameter.grad is not None for parameter in parameters]
        held = torch.tensor(flags, dtype=torch.float32, device=parameters[0].device)
        if self.link is None:
            self._start_on_group([held]).finish()
        else:
            self.link.average(self._reduction(()), [held], self.timeout)
        return held.tolist()

    @torch.no_grad()
    def _start_on_group(self, tensors: list[Tensor]) -> Pending:
        first = tensors[0]
        flight = Flight(first.device)
        if self.group is None:
            flight.land()
            return Pending(flight)
        if not first.is_sparse:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
            parts = flat.split([tensor.numel() for tensor in tensors])
            deliveries = [(t, part.view(t.shape)) for t, part in zip(tensors, parts, strict=True)]
        elif backends(self.group).get(first.device.type) == "gloo":
            flat, deliveries = first, []
        else:
            raise UsageError(
                "Only Gloo reduces sparse gradients: build the embedding with sparse=False"
            )
        work = dist.all_reduce(flat.div_(self.group.size()), group=self.group, async_op=True)
        flight.follow(work.get_future())
        return Pending(flight, deliveries, self.timeout)


def _prepare(link: Link | None, roster: Roster, bucket: Bucket) -> Reduction:
    """The empty bucket stands for one flag per parameter."""
    assert link is not None
    if not bucket:
        flags = torch.empty(len(roster.names), dtype=torch.float32, device="cpu")
        return link.prepare("whichever gradients it holds", [flags])
    label = roster.names[bucket[0]] + (f" and {len(bucket) - 1} more" if bucket[1:] else "")
    return link.prepare(label, [roster.parameters[index] for index in bucket])
