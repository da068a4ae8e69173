"""The ways in which backward reduces gradients: in shared memory, or by torch's reducer."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable

from torchcrew.errors import UsageError
from torchcrew.models.ddp.averager import Averager, Pending
from torchcrew.models.ddp.comm_hook import CommHook
from torchcrew.models.ddp.config import OverlapConfig
from torchcrew.models.ddp.timeline import Stamp
from torchcrew.models.ddp.unused import UnusedParameters, unused_error
from torchcrew.models.ddp.watcher import Watcher, untraced


class HeldRoute:
    """After backward, average whichever gradients exist. For graphs that leave some out."""

    def __init__(self, watcher: Watcher, averager: Averager) -> None:
        self._watcher = watcher
        self._averager = averager
        self._begun = False
        self.has_run = False

    def arm(self) -> None:
        pass

    def gradient_ready(self, index: int) -> None:
        self._begun = True

    def backward_ended(self, final: bool) -> None:
        if self._begun and final:
            self._begun, self.has_run = False, True
            since = self._watcher.now()
            self._averager.average_held()
            self._watcher.reduced(since)

    def settle(self) -> None:
        if self._begun:
            self._begun = False
            raise UsageError(
                "The last backward pass was not reduced. It raised, or it was made of reentrant "
                "checkpoints alone: return tensors from forward, alone or in lists, tuples, dicts "
                "or dataclasses"
            )


class SharedRoute:
    """Average each bucket in shared memory: on another thread while backward runs, then here."""

    def __init__(self, watcher: Watcher, averager: Averager, config: OverlapConfig) -> None:
        self._watcher = watcher
        self._averager = averager
        self._config = config
        self._buckets = averager.buckets
        self._bucket_of = {i: number for number, bucket in enumerate(self._buckets) for i in bucket}
        self._ready: set[int] = set()
        self._missing: list[int] = []  # How many gradients each bucket still lacks.
        self._started: list[Pending] = []

    def arm(self) -> None:
        self._missing = [len(bucket) for bucket in self._buckets]

    def gradient_ready(self, index: int) -> None:
        number = self._bucket_of[index]
        if index in self._ready:
            if number < len(self._started):
                raise UsageError(
                    f"{self._averager.roster.names[index]} got a second gradient while its first "
                    "was being reduced. Pass use_reentrant=False to checkpoint(), or "
                    "static_graph=True to DistributedDataParallel"
                )
            return
        # The engine still holds this gradient, so its own bucket starts with the next one.
        while self._config.enabled and not self._missing[len(self._started)]:
            if not self._start_next():
                break
        self._ready.add(index)
        self._missing[number] -= 1

    def _start_next(self) -> bool:
        bucket = self._buckets[len(self._started)]
        if self._averager.roster.sparse[bucket[0]]:
            return False
        gradients = self._averager.roster.gradients(bucket)
        # A gradient can be a view of one that backward has yet to read.
        safe = [g.detach().clone() if _may_share_memory(g) else g for g in gradients]
        previous = self._started[-1].flight if self._started else None
        pending = self._averager.start(bucket, safe, after=previous)
        pending.deliveries = [(g, s) for g, s in zip(gradients, safe, strict=True) if g is not s]
        self._started.append(pending)
        return True

    def backward_ended(self, final: bool) -> None:
        is_complete = not any(self._missing)
        if self._ready and (is_complete or (final and self._config.detect_unused_parameters)):
            self._finish()

    def settle(self) -> None:
        if self._ready:
            self._finish()

    def _finish(self) -> None:
        watcher, link = self._watcher, self._averager.link
        assert link is not None
        since = watcher.now()
        ready, self._ready = self._ready, set()
        started, self._started = self._started, []
        watcher.route, watcher.iteration_open = None, False
        watcher.timeline.flights = [pending.finish() for pending in started]
        if any(self._missing):
            unused = [name for i, name in enumerate(watcher.roster.names) if i not in ready]
            link.give_up(unused, self._averager.timeout)
        for bucket in self._buckets[len(started) :]:
            self._averager.average(bucket)
        watcher.reduced(since)


class ReducerRoute:
    """Leave the work to torch's reducer, and check after backward that it has finished."""

    def __init__(self, watcher: Watcher, reducer: dist.Reducer, config: OverlapConfig) -> None:
        self._watcher = watcher
        self._reducer = reducer
        self._config = config
        self._everything = set(range(len(watcher.roster.names)))
        self._marks: list[int] = []
        self._since: Stamp = None
        self.hook: CommHook | None = None
        self.tolerant = False  # The reducer expects unused parameters.

    def arm(self) -> None:
        # The reducer notes when each gradient arrives, so no hook of ours has to.
        self._marks = self._reducer.get_backward_stats()

    def gradient_ready(self, index: int) -> None:
        pass

    def backward_ended(self, final: bool) -> None:
        watcher = self._watcher
        self._since = watcher.now()
        if self.hook is None or not watcher.measuring:
            watcher.timeline.flights = None
        if self.hook is not None:
            self.hook.finish()
        if final:  # Queued from here, it runs after the reducer's own callback.
            Variable._execution_engine.queue_callback(self._after_reducer)

    @untraced
    def _after_reducer(self) -> None:
        self._check(self._since, self._config.detect_unused_parameters)

    def settle(self) -> None:
        self._check(None, strict=True)

    def _check(self, since: Stamp, strict: bool) -> None:
        watcher = self._watcher
        try:
            self._reducer._check_reducer_finalized()
        except RuntimeError:
            if strict:
                raise self._unused() from None
            watcher.used = self._everything - set(self._unmarked())
            return
        # The first step of a static graph leaves no marks.
        if self._reducer.get_backward_stats() != self._marks or (self.tolerant and watcher.used):
            if not watcher.sees_gradients:
                watcher.used = self._everything
            watcher.reduced(since)

    def _unmarked(self) -> list[int]:
        marks = zip(self._marks, self._reducer.get_backward_stats(), strict=True)
        return [index for index, (before, now) in enumerate(marks) if before == now]

    def _unused(self) -> UnusedParameters:
        watcher, unmarked = self._watcher, self._unmarked()
        watcher.route, watcher.iteration_open = None, False
        if not self.tolerant:
            self._complete(unmarked)
        watcher.used = self._everything - set(unmarked)
        unused = {dist.get_rank(): [watcher.roster.names[index] for index in unmarked]}
        return unused_error(unused, self.tolerant)

    def _complete(self, unmarked: list[int]) -> None:
        """Give the reducer zeros, so that no peer is left waiting and the model stays usable."""
        roster, timeline = self._watcher.roster, self._watcher.timeline
        unmarked = [index for index in unmarked if roster.parameters[index].requires_grad]
        parameters = [roster.parameters[index] for index in unmarked]
        absent = [parameter for parameter in parameters if parameter.grad is None]
        if parameters:
            torch.autograd.backward(parameters, [roster.zeros(index) for index in unmarked])
        for parameter in absent:
            parameter.grad = None
        self._watcher.timeline = timeline


def _may_share_memory(tensor: Tensor) -> bool:
    return _ONE_USER is None or _users_of(tensor) > _ONE_USER


def _users_of(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


# The CPU builds of torch 2.6 cannot count a storage's users.
_ONE_USER = (
    _users_of(torch.empty(1, device="cpu")) if hasattr(torch._C, "_storage_Use_Count") else None
)
