"""The ways in which backward reduces gradients: in shared memory, or by torch's reducer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from torchcrew.errors import UsageError
from torchcrew.models.ddp.averager import Averager, Pending
from torchcrew.models.ddp.config import OverlapConfig
from torchcrew.models.ddp.watcher import Stamp, UnusedParameters, Watcher, Work, stamp, unused_error
from torchcrew.runtime.awake import stay_awake
from torchcrew.runtime.groups import backends
from torchcrew.runtime.identity import get_local_world_size
from torchcrew.torch_private.autograd import after_backward, in_backward, may_share_memory, untraced
from torchcrew.torch_private.reducer import is_finalized

# Gloo hands a reduction from thread to thread. If the rank sleeps meanwhile, waking them and it can
# take longer than a small reduction itself.
_AWAKE_SECONDS = 0.01


class HeldRoute:
    """The route for graphs that leave parameters out: it averages what exists after backward."""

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
                "checkpoints alone: compute the loss from tensors that forward returns"
            )


class SharedRoute:
    """The route through shared memory: on another thread while backward runs, then on this one."""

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
                    f"{self._averager.table.names[index]} got a second gradient while its first "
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
        if self._averager.table.sparse[bucket[0]]:
            return False
        gradients = self._averager.table.gradients(bucket)
        # A gradient can be a view of one that backward has yet to read.
        safe = [g.detach().clone() if may_share_memory(g) else g for g in gradients]
        previous = self._started[-1].work if self._started else None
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
        watcher, shm = self._watcher, self._averager.shm
        assert shm is not None
        since = watcher.now()
        ready, self._ready = self._ready, set()
        started, self._started = self._started, []
        watcher.route, watcher.iteration_open = None, False
        watcher.timeline.works = [pending.finish() for pending in started]
        if any(self._missing):
            unused = [name for i, name in enumerate(watcher.table.names) if i not in ready]
            shm.give_up(unused, self._averager.timeout)
        for bucket in self._buckets[len(started) :]:
            self._averager.average(bucket)
        watcher.reduced(since)


class ReducerRoute:
    """The route through torch's reducer. It checks after backward that the reducer finished."""

    def __init__(self, watcher: Watcher, reducer: dist.Reducer, config: OverlapConfig) -> None:
        self._watcher = watcher
        self._reducer = reducer
        self._config = config
        self._everything = set(range(len(watcher.table.names)))
        self._marks: list[int] = []
        self._since: Stamp = None
        self.hook: CommHook | None = None
        self.tolerant = False  # The reducer expects unused parameters.

    def arm(self) -> None:
        # The reducer notes when each gradient arrives, so no hook of ours has to.
        self._marks = self._reducer.get_backward_stats()

    def has_begun(self) -> bool:
        """Whether a gradient has arrived since `arm`."""
        return self._reducer.get_backward_stats() != self._marks

    def gradient_ready(self, index: int) -> None:
        pass

    def backward_ended(self, final: bool) -> None:
        watcher = self._watcher
        self._since = watcher.now()
        if self.hook is None or not watcher.measuring:
            watcher.timeline.works = None
        if self.hook is not None:
            self.hook.finish()
        if final:  # Queued from here, it runs after the reducer's own callback.
            after_backward(self._after_reducer)

    @untraced
    def _after_reducer(self) -> None:
        self._check(self._since, self._config.detect_unused_parameters)

    def settle(self) -> None:
        self._check(None, strict=True)

    def require_finished(self) -> None:
        """Raise if a backward pass that no hook has followed left the reduction half done."""
        if not is_finalized(self._reducer):
            self._watcher.reductions.catch_up()
            raise self._unused(is_counted=True)

    def _check(self, since: Stamp, strict: bool) -> None:
        watcher = self._watcher
        if not is_finalized(self._reducer):
            if strict:
                raise self._unused()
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

    def _unused(self, *, is_counted: bool = False) -> UnusedParameters:
        watcher, unmarked = self._watcher, self._unmarked()
        watcher.route, watcher.iteration_open = None, False
        if not self.tolerant:
            self._complete(unmarked)
        if not (self.tolerant or is_counted):
            watcher.reductions.add()  # As on the ranks that left nothing out.
        watcher.used = self._everything - set(unmarked)
        unused = {dist.get_rank(): [watcher.table.names[index] for index in unmarked]}
        return unused_error(unused, self.tolerant)

    def _complete(self, unmarked: list[int]) -> None:
        """Give the reducer zeros, so that no peer is left waiting and the model stays usable."""
        table, timeline = self._watcher.table, self._watcher.timeline
        unmarked = [index for index in unmarked if table.parameters[index].requires_grad]
        parameters = [table.parameters[index] for index in unmarked]
        absent = [parameter for parameter in parameters if parameter.grad is None]
        if parameters:
            torch.autograd.backward(parameters, [table.zeros(index) for index in unmarked])
        for parameter in absent:
            parameter.grad = None
        self._watcher.timeline = timeline


@dataclass(frozen=True)
class UserHook:
    """The arguments of register_comm_hook()."""

    function: Callable[[Any, dist.GradBucket], "Future[Tensor]"]
    state: Any


class CommHook:
    """The one comm hook that torch's reducer takes, with the user's chained behind it.

    It times reductions, bounds them, holds them back until backward has finished, and keeps a CPU
    rank awake for them. It costs a pass over the gradients, so it is only installed for whoever
    needs one of these.
    """

    def __init__(
        self, group: dist.ProcessGroup, config: OverlapConfig, watcher: Watcher, is_everywhere: bool
    ) -> None:
        self._group = group
        self._is_everywhere = is_everywhere  # Every rank of a group over Gloo has it.
        self._received: dict[object, Tensor] = {}  # New memory would cost page faults.
        self._config = config
        self._watcher = watcher
        self._held: list[tuple[dist.GradBucket, Future[Tensor]]] = []
        self._works: list[Work] = []
        self._must_wait = False
        # Ends the last bucket's reduction on the CPU. A callback would have to wait for the GIL.
        self._conclude: Callable[[], None] | None = None
        self._local_ranks = get_local_world_size()
        self._user: UserHook | None = None
        self.joining = False

    def chain(self, user: UserHook, device: torch.device) -> None:
        """Have the user's hook do the reducing."""
        self._user = user
        # PowerSGD starts collectives from callbacks, and on Gloo those of two buckets interleave.
        is_power_sgd = any(kind.__name__ == "PowerSGDState" for kind in type(user.state).__mro__)
        self._must_wait = is_power_sgd and backends(self._group).get(device.type) == "gloo"

    @untraced
    def __call__(self, state: None, bucket: dist.GradBucket) -> "Future[Tensor]":
        is_unfollowed = self._config.enabled and not self._is_watched() and in_backward()
        if not (self._watcher.running or is_unfollowed):
            # A joined rank, or the first step of a static graph: the caller waits next.
            future = self._launch(bucket)
            if self._config.sync_timeout_secs is not None or bucket.is_last():
                self.finish()
            return future
        if bucket.is_last():
            # This runs just before the reducer's own wait, which may be in a nested backward.
            after_backward(self.finish)
        # Joined ranks reduce the buckets before the map of used parameters, which follows the last.
        if self._config.enabled or (self.joining and bucket.is_last()):
            self._release()
            return self._launch(bucket)
        device = bucket.buffer().device
        promise: Future[Tensor] = Future(devices=None if device.type == "cpu" else [device])
        self._held.append((bucket, promise))
        return promise

    @untraced
    def finish(self) -> None:
        """Start what was held back, and wait for all of it."""
        self._release()
        conclude, self._conclude = self._conclude, None
        if conclude is not None:
            conclude()
        works, self._works = self._works, []
        for work in works:
            work.wait(self._config.sync_timeout_secs)
        if (spans := self._watcher.timeline.works) is not None:
            spans += [work.span for work in works]

    def _release(self) -> None:
        held, self._held = self._held, []
        for bucket, promise in held:
            _forward(self._launch(bucket), promise)

    def _launch(self, bucket: dist.GradBucket) -> "Future[Tensor]":
        buffer = bucket.buffer()
        work = Work(buffer.device) if self._is_watched() else None
        if self._user is None:
            future = self._average(buffer, bucket.is_last())
        else:
            future = self._user.function(self._user.state, bucket)
        if work is not None:
            work.follow(future)
            self._works.append(work)
        if self._must_wait and work is not None:
            work.wait(self._config.sync_timeout_secs)
        elif self._must_wait:
            future.wait()
        if work is not None and self._watcher.running:
            self._watcher.timeline.pauses.append((work.span[0], stamp(buffer.device)))
        return future

    def _average(self, buffer: Tensor, is_last: bool) -> "Future[Tensor]":
        """The same arithmetic as torch's, since other ranks may be running without this hook."""
        group = self._group
        buffer.mul_(1 / group.size())
        # Under join(), a rank that has had no input has no hook.
        if self._is_everywhere and group.size() == 2 and not self._watcher.reductions.is_irregular:
            handle, addend = self._swap(buffer), buffer
        else:
            handle, addend = dist.all_reduce(buffer, group=group, async_op=True), None

        def sum_of(done: "Future[list[Tensor]]") -> Tensor:
            return done.value()[0] if addend is None else addend.add_(done.value()[0])

        if not (is_last and buffer.is_cpu) or self._is_watched():
            return handle.get_future().then(sum_of)
        promise: Future[Tensor] = Future()

        def conclude() -> None:
            stay_awake(handle.is_completed, _AWAKE_SECONDS, self._local_ranks)
            handle.wait()
            promise.set_result(sum_of(handle.get_future()))

        self._conclude = conclude
        return promise

    def _swap(self, buffer: Tensor) -> dist.Work:
        """Get the other rank's in one round. Gloo's all_reduce sends as many bytes in several."""
        # Not by its index, which is 0 for all buckets in the first step of a static graph.
        bucket = buffer.data_ptr(), buffer.numel(), buffer.dtype
        if (theirs := self._received.get(bucket)) is None:
            theirs = self._received[bucket] = torch.empty_like(buffer)
        sizes = [buffer.numel()] * 2
        sizes[self._group.rank()] = 0
        return self._group.alltoall_base(theirs, buffer, sizes, sizes)

    def _is_watched(self) -> bool:
        return self._watcher.measuring or self._config.sync_timeout_secs is not None


def _forward(source: "Future[Tensor]", promise: "Future[Tensor]") -> None:
    def fulfil(done: "Future[Tensor]") -> None:
        try:
            promise.set_result(done.value())
        except RuntimeError as error:
            promise.set_exception(error)  # type: ignore[arg-type]

    source.add_done_callback(fulfil)
