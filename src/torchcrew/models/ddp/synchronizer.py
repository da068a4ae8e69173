"""Everything that is built around one of torch's reducers, and replaced with it."""

import functools
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchcrew.errors import UsageError
from torchcrew.models.ddp.averager import Averager, Registered
from torchcrew.models.ddp.buckets import ParameterTable, assign, bytes_of
from torchcrew.models.ddp.config import MIB, Choices
from torchcrew.models.ddp.routes import CommHook, HeldRoute, ReducerRoute, SharedRoute, UserHook
from torchcrew.models.ddp.shm import ShmCommunicator
from torchcrew.models.ddp.watcher import Route, Timeline, Watcher
from torchcrew.models.reductions import Reductions
from torchcrew.runtime.groups import backends
from torchcrew.torch_private.autograd import in_backward, untraced
from torchcrew.torch_private.reducer import install_hook, is_finalized

# A parameter that is never used shows in the first step. After these, torch's reducer runs alone.
_CHECKED_STEPS = 5
# Up to this size, Gloo's time goes mostly to waiting, and the comm hook saves more than it costs.
_SMALL_BYTES = 4 * MIB

# Those whose latest backward pass runs without hooks, and is checked before an optimizer's step.
_unfollowed: "weakref.WeakSet[ReducerRoute]" = weakref.WeakSet()


class Synchronizer:
    """The chooser of each backward pass's route. Without a group there is no reducer either."""

    def __init__(
        self,
        table: ParameterTable,
        choices: Choices,
        group: dist.ProcessGroup | None,
        reducer: dist.Reducer | None,
        shm: ShmCommunicator | None,
        reductions: Reductions,
        is_replaceable: bool,
    ) -> None:
        overlap = choices.overlap
        self.table = table
        self.group = group
        self.buckets = assign(table, choices.limits)
        self.watcher = watcher = Watcher(table, reductions)
        self.user_hook: UserHook | None = None
        self.has_builtin_hook = False
        self.is_attached = True
        self._choices = choices
        self._reducer = reducer
        self._averager = Averager(table, self.buckets, group, shm, overlap.sync_timeout_secs)
        self.registered = Registered(self._averager, overlap.max_pending_syncs)
        self._held = HeldRoute(watcher, self._averager)
        self._shared = SharedRoute(watcher, self._averager, overlap)
        self._by_reducer = None if reducer is None else ReducerRoute(watcher, reducer, overlap)
        self._always_hooked = not overlap.enabled or overlap.sync_timeout_secs is not None
        # Only a new reducer gets rid of a hook, as join() and a built-in hook may have to.
        self._is_small = is_replaceable and _is_small_over_gloo(table, group)
        # The hooks sit on the module, which may outlive its wrapper and be wrapped again.
        self._close = weakref.finalize(self, watcher.close)
        self._close.atexit = False

    @property
    def has_miscounted_reducer(self) -> bool:
        """A reducer that expects unused parameters counts gradients even while it is bypassed."""
        return self._held.has_run

    @property
    def has_unasked_hook(self) -> bool:
        return self._is_small and self._by_reducer is not None and bool(self._by_reducer.hook)

    @property
    def is_new(self) -> bool:
        return self.watcher.reduced_steps < _CHECKED_STEPS

    def is_armed(self) -> bool:
        """Whether a reduction is waiting for gradients."""
        if self.watcher.reductions.is_expected or self.watcher.route is not None:
            return True
        return self._reducer is not None and not is_finalized(self._reducer)

    def seek_unused_from(self, losses: list[Tensor]) -> None:
        """The reducer has looked from the outputs, and a loss may reach more, as a penalty does."""
        is_waiting = self.watcher.route is self._by_reducer
        if is_waiting and self._reducer is not None and is_finalized(self._reducer):
            self._reducer.prepare_for_backward(losses)

    def succeed(self, earlier: "Synchronizer") -> None:
        """Carry on from where `earlier` was."""
        earlier.detach()
        self.watcher.iteration = earlier.watcher.iteration
        self.watcher.iteration_open = earlier.watcher.iteration_open
        self.watcher.measuring = earlier.watcher.measuring
        if earlier.user_hook is not None:
            self.chain(earlier.user_hook)

    def detach(self) -> None:
        """Stop following backward."""
        self.is_attached = False
        if self._by_reducer is not None:
            _unfollowed.discard(self._by_reducer)
        self.watcher.reductions.catch_up()
        self._close()

    def chain(self, hook: UserHook) -> None:
        if self.user_hook is not None or self.has_builtin_hook:
            raise UsageError("This model already has a comm hook: register_comm_hook() takes one")
        self.user_hook = hook
        self.watcher.reductions.is_custom = not _keeps_replicas_equal(hook, self.group)
        if self._by_reducer is not None:
            self._install_hook().chain(hook, self.watcher.device)

    def _install_hook(self) -> CommHook:
        route: Any = self._by_reducer
        if route.hook is None:
            assert self.group is not None and self._reducer is not None
            route.hook = CommHook(self.group, self._choices.overlap, self.watcher, self._is_small)
            install_hook(self._reducer, route.hook)
        hook: CommHook = route.hook
        return hook

    def settle(self) -> None:
        """Before forward: raise if the last backward pass was left half reduced."""
        self.watcher.running = False  # It stays set when backward raises.
        self.watcher.reductions.catch_up()
        if self.watcher.route is not None:
            self.watcher.route.settle()
        elif self._by_reducer is not None and self._by_reducer in _unfollowed:
            _unfollowed.discard(self._by_reducer)
            self._by_reducer.require_finished()

    def expect_backward(
        self, output: object, *, reduce: bool, bypass: bool, tolerant: bool, joining: bool
    ) -> None:
        """After forward. A `tolerant` model may leave parameters unused."""
        if not self.is_attached:
            return
        watcher = self.watcher
        is_asked = self._choices.has_overlap_config or watcher.measuring or self.user_hook
        if not (bypass or tolerant or is_asked or self.is_new or watcher.reductions.is_due):
            watcher.skip_backward(reduce)
            if reduce and (route := self._by_reducer) is not None:
                route.arm()
                watcher.reductions.expect(route.has_begun)
                _check_before_steps()
                _unfollowed.add(route)
            return
        if bypass or tolerant:
            watcher.watch_gradients()
        watcher.watch_output(output)
        if not watcher.iteration_open:
            watcher.start_iteration()
        if reduce:
            watcher.reductions.expect(None)
            watcher.route = self._route(bypass, tolerant, joining)
            watcher.route.arm()

    def _route(self, bypass: bool, tolerant: bool, joining: bool) -> Route:
        route = self._by_reducer
        if route is None or (bypass and tolerant):
            return self._held
        if bypass:
            return self._shared
        route.tolerant = tolerant
        wants_hook = self._always_hooked or self._is_small or self.watcher.measuring
        if wants_hook and not (self._choices.divides_by_active_ranks or self.has_builtin_hook):
            self._install_hook()
        if route.hook is not None:
            route.hook.joining = joining
        return route

    def sync_gradients(self) -> None:
        watcher = self.watcher
        since = watcher.now()
        done, works = self.registered.collect()
        self._averager.average_held(skip=done)
        backward, watcher.timeline = watcher.timeline.backward, Timeline()
        watcher.timeline.backward = backward
        watcher.timeline.works = works
        watcher.reduced(since, disarm=False)


@functools.cache
def _check_before_steps() -> None:
    @untraced
    def before_step(optimizer: object, args: Any, kwargs: Any) -> None:
        for route in () if in_backward() else list(_unfollowed):
            route.require_finished()

    register_optimizer_step_pre_hook(before_step)


def _is_small_over_gloo(table: ParameterTable, group: dist.ProcessGroup | None) -> bool:
    is_dense = all(each.is_cpu for each in table.parameters) and not any(table.sparse)
    is_gloo = group is not None and group.size() > 1 and backends(group).get("cpu") == "gloo"
    return is_dense and is_gloo and sum(map(bytes_of, table.parameters)) <= _SMALL_BYTES


def _keeps_replicas_equal(user_hook: UserHook, group: Any) -> bool:
    """Whether it is one of torch's hooks that give all ranks of `group` the same gradient."""
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as plain
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    hook, state = user_hook.function, user_hook.state
    if hook in (power.powerSGD_hook, power.batched_powerSGD_hook):
        state = getattr(state, "process_group", state)
    elif hook not in (plain.allreduce_hook, plain.fp16_compress_hook, plain.bf16_compress_hook):
        return False
    return (dist.group.WORLD if state is None else state) is group
