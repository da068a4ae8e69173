"""Averaging gradients where they lie, without torch's reducer."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from torchcrew.errors import UsageError
from torchcrew.models.ddp.agreement import gather_unless_equal
from torchcrew.models.ddp.buckets import Bucket, ParameterTable
from torchcrew.models.ddp.shm import Reduction, ShmCommunicator
from torchcrew.models.ddp.watcher import Span, Work
from torchcrew.runtime.groups import backends


@dataclass
class Pending:
    """An all-reduce under way, and the copies that bring its result to where it belongs."""

    work: Work
    deliveries: Sequence[tuple[Tensor, Tensor]] = ()  # To, from.
    timeout: float | None = None  # Shared memory keeps its own time.

    def finish(self) -> Span:
        self.work.wait(self.timeout)
        for target, source in self.deliveries:
            target.detach().copy_(source)
        return self.work.span


class Averager:
    """An averager of gradients: through `shm` if given, else through `group`, else not at all."""

    def __init__(
        self,
        table: ParameterTable,
        buckets: list[Bucket],
        group: dist.ProcessGroup | None,
        shm: ShmCommunicator | None,
        timeout: float | None,
    ) -> None:
        self.table = table
        self.buckets = buckets
        self.group = group
        self.shm = shm
        self.timeout = timeout
        # Room for each bucket and each parameter alone. Parts of buckets come and go.
        remember = lru_cache(len(buckets) + len(table.names) + 16)
        self._reduction: Callable[[Bucket], Reduction] = remember(partial(_prepare, shm, table))

    def average(self, bucket: Bucket) -> None:
        """Average the bucket's gradients on this thread."""
        gradients = self.table.gradients(bucket)
        if self.shm is None or gradients[0].is_sparse:
            self.start(bucket, gradients).finish()
        else:
            self.shm.average(self._reduction(bucket), gradients, self.timeout)

    def start(self, bucket: Bucket, tensors: list[Tensor], after: Work | None = None) -> Pending:
        """Begin to average `tensors`, which stand for the bucket's gradients, in place."""
        if self.shm is None or tensors[0].is_sparse:
            return self._start_on_group(tensors)
        return Pending(self.shm.start(self._reduction(bucket), tensors, self.timeout, after))

    def average_held(self, skip: Collection[int] = ()) -> None:
        """Average every gradient that any rank holds. A rank without it counts as zero."""
        if self.group is None:
            return
        held = self._held_anywhere()
        under_way: deque[Pending] = deque()
        for whole in self.buckets:
            if not (bucket := tuple(i for i in whole if held[i] and i not in skip)):
                continue
            if self.shm is not None:
                self.average(bucket)
                continue
            under_way.append(self.start(bucket, self.table.gradients(bucket)))
            if len(under_way) > 2:  # Each is a copy, and two keep the network busy.
                under_way.popleft().finish()
        for pending in under_way:
            pending.finish()

    def _held_anywhere(self) -> list[float]:
        parameters = self.table.parameters
        flags = [parameter.grad is not None for parameter in parameters]
        held = torch.tensor(flags, dtype=torch.float32, device=parameters[0].device)
        if self.shm is None:
            self._start_on_group([held]).finish()
        else:
            self.shm.average(self._reduction(()), [held], self.timeout)
        return held.tolist()

    @torch.no_grad()
    def _start_on_group(self, tensors: list[Tensor]) -> Pending:
        first = tensors[0]
        work = Work(first.device)
        if self.group is None:
            work.complete()
            return Pending(work)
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
        handle = dist.all_reduce(flat.div_(self.group.size()), group=self.group, async_op=True)
        work.follow(handle.get_future())
        return Pending(work, deliveries, self.timeout)


def _prepare(shm: ShmCommunicator | None, table: ParameterTable, bucket: Bucket) -> Reduction:
    """The empty bucket stands for one flag per parameter."""
    assert shm is not None
    if not bucket:
        flags = torch.empty(len(table.names), dtype=torch.float32, device="cpu")
        return shm.prepare("whichever gradients it holds", [flags])
    label = table.names[bucket[0]] + (f" and {len(bucket) - 1} more" if bucket[1:] else "")
    return shm.prepare(label, [table.parameters[index] for index in bucket])


class Registered:
    """The gradients that the user has handed in, with at most `limit` reductions under way."""

    def __init__(self, averager: Averager, limit: int) -> None:
        self._averager = averager
        self._limit = limit
        self._results: list[tuple[int, Tensor, Tensor]] = []  # Index, the user's tensor, the mean.
        self._spans: list[Span] = []
        self.under_way: deque[Pending] = deque()

    def __bool__(self) -> bool:
        return bool(self._results)

    def add(self, index: int, gradient: Tensor) -> None:
        self._check_fit(index, gradient)
        self._wait(leave=self._limit - 1)
        # A copy, since backward may still be reading the original, or adding to it.
        mean = self._averager.table.conform(index, gradient.detach()).clone()
        self.under_way.append(self._averager.start((index,), [mean]))
        self._results.append((index, gradient, mean))

    def collect(self) -> tuple[set[int], list[Span]]:
        """Store each mean as its parameter's gradient. Returns the parameters and the times."""
        results, spans = self.discard()
        table = self._averager.table
        self._check_order([table.names[index] for index, _, _ in results])
        for index, gradient, mean in results:
            parameter = table.parameters[index]
            # An expanded tensor, as the backward of sum() makes, cannot be written to.
            writable = gradient.layout == mean.layout and (
                gradient.is_sparse or 0 not in gradient.stride()
            )
            if writable:
                gradient.detach().copy_(mean)
            if not (writable and parameter.grad is gradient):
                parameter.grad = mean
        return {index for index, _, _ in results}, spans

    def discard(self) -> tuple[list[tuple[int, Tensor, Tensor]], list[Span]]:
        """Wait for everything, and forget it, even if the wait fails."""
        results, spans = self._results, self._spans
        try:
            self._wait(leave=0)
        finally:
            self._results, self._spans = [], []
            self.under_way.clear()
        return results, spans

    def _wait(self, leave: int) -> None:
        while len(self.under_way) > leave:
            self._spans.append(self.under_way.popleft().finish())

    def _check_fit(self, index: int, gradient: object) -> None:
        table = self._averager.table
        name, parameter = table.names[index], table.parameters[index]
        if _describe(gradient) != _describe(parameter):
            raise UsageError(
                f"register_gradient_async({name!r}, ...) got {_describe(gradient)}. Pass "
                f"{_describe(parameter)}, such as the parameter's .grad after backward"
            )

    def _check_order(self, names: list[str]) -> None:
        """A process group adds up whatever it is given. Shared memory has compared the names."""
        group = self._averager.group
        if not names or group is None or self._averager.shm is not None:
            return
        if orders := gather_unless_equal(group, names):
            seen = "; ".join(f"rank {rank}: {', '.join(order)}" for rank, order in orders.items())
            raise UsageError(
                f"The ranks are out of step ({seen}). Every rank must call "
                "register_gradient_async() in the same order and with the same names"
            )


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return "None" if value is None else f"a {type(value).__name__}"
    return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
