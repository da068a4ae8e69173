"""DistributedDataParallel's constructor and public methods."""

import difflib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn
from torch.distributed.algorithms.join import JoinHook

from torchcrew.errors import UsageError
from torchcrew.models.ddp import agreement
from torchcrew.models.ddp.attributes import PassThrough
from torchcrew.models.ddp.buckets import assign, bytes_of
from torchcrew.models.ddp.config import (
    MIB,
    BucketConfig,
    BucketInfo,
    GradientSyncStats,
    OverlapConfig,
    choose,
    group_of,
    torch_options,
)
from torchcrew.models.ddp.gradient_check import GradientConsistency, compare_gradients
from torchcrew.models.ddp.routes import UserHook
from torchcrew.models.ddp.shm import connect
from torchcrew.models.wrapped import bare_name
from torchcrew.runtime.groups import backends
from torchcrew.torch_private.autograd import untraced


class DistributedDataParallel(PassThrough):
    """torch's DistributedDataParallel, with all its arguments, that shows what it does.

    Build it on every rank of the group. In a single process it needs no group. Parameters go by
    their names in the module that was wrapped. Freezing and unfreezing them later is fine, if
    every rank does it. Attributes, methods and items that the wrapper lacks are the model's.

    Args:
        bucket_config: How gradients are grouped, in place of `bucket_cap_mb`.
        overlap_config: When they are reduced, and what is checked.
        shared_memory: CPU ranks on one host reduce through shared memory unless this is False.
            True adds a warning where that is not possible.
    """

    def __init__(
        self,
        module: nn.Module,
        *args: Any,
        bucket_config: BucketConfig | None = None,
        overlap_config: OverlapConfig | None = None,
        shared_memory: bool | None = None,
        **kwargs: Any,
    ) -> None:
        options = torch_options(args, kwargs)
        group = group_of(options)
        facts: agreement.Facts | UsageError
        try:
            choices = choose(options, bucket_config, overlap_config, shared_memory)
            agreement.check_module(module, options, group)
            facts = agreement.facts_about(module, options, choices)
        except UsageError as error:
            facts = error
        agreement.agree(group, facts)
        if choices.wants_shared_memory and group is not None and group.size() > 1:
            self._shm = connect(module, options, group, asked=shared_memory is True)
        self._start(module, options, choices, group)

    @untraced
    def sync_gradients(self) -> None:
        """Average the gradients over the ranks now, as after `no_sync()`. Call it on every rank.

        A gradient that only some ranks hold counts as zero on the others, and one that none
        holds stays None. It waits for `register_gradient_async`, and uses no comm hook.
        """
        self._reduce_now()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As torch's: gradients stay on their rank until the first backward pass outside."""
        self._reductions.is_held_back = True
        with super().no_sync():
            yield

    def register_gradient_hooks(self) -> None:
        """Make sure that the backward of every later forward reduces the gradients by itself.

        It does so from the start, and then this changes nothing. Call it on every rank after
        adding or replacing parameters, or to undo `require_backward_grad_sync = False`.
        """
        self.require_backward_grad_sync = True
        if not self._hooks_are_in_place():
            self._rebuild()

    @untraced
    def register_gradient_async(self, name: str, gradient: Tensor) -> None:
        """Start to average `gradient`, that of the parameter `name`, and return at once.

        Every rank must hand in the same names in the same order, usually under `no_sync()`.
        With `max_pending_syncs` under way, it first waits for the oldest. `sync_gradients()`
        then writes the mean to `gradient` and to the parameter's `.grad`.
        """
        self._catch_up()
        self._sync.registered.add(self._index_of(name), gradient)

    def start_iteration(self) -> None:
        """Begin an iteration here rather than at the next forward, and time it.

        It forgets which parameters were used, and tracks that exactly from now on.
        """
        watcher = self._sync.watcher
        watcher.measuring = True
        watcher.watch_gradients()
        watcher.start_iteration()

    def check_unused_parameters(self) -> list[str]:
        """The trainable parameters that this rank's backward has not reached in this iteration."""
        table = self._sync.table
        unused = self._sync.watcher.unused()
        return [table.names[i] for i in unused if table.parameters[i].requires_grad]

    def has_gradients(self) -> bool:
        """Whether any parameter holds a gradient on this rank."""
        return any(parameter.grad is not None for parameter in self.parameters())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and drop those that `register_gradient_async` was given."""
        if self._built is not None and self._built.registered:
            self._built.registered.discard()
        super().zero_grad(set_to_none)

    def get_sync_stats(self) -> GradientSyncStats:
        """Counts of this rank's trainable parameters, their gradients and the buckets."""
        parameters = self._trainable_by_name().values()
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        return GradientSyncStats(
            total_parameters=len(parameters),
            parameters_with_grad=len(gradients),
            total_gradient_size_mb=sum(map(bytes_of, gradients)) / MIB,
            num_buckets=len(self.get_bucket_info()),
            world_size=1 if self.process_group is None else self.process_group.size(),
        )

    def get_overlap_stats(self) -> dict[str, Any]:
        """The settings, the iteration, and the times of its latest backward on this rank.

        Beside OverlapConfig's fields, the keys are `transport`, `iteration`, `used_parameters`,
        `total_parameters`, `pending_syncs`, `backward_ms`, `communication_ms`,
        `exposed_communication_ms` (the part that training waited for) and `overlap_ratio` (the
        share that it did not). A time is None where nothing was measured. Timing a process
        group slows it, so that only begins with the first call of this or `start_iteration()`.
        """
        sync, total = self._sync, len(self._trainable_by_name())
        sync.watcher.measuring = True
        times = sync.watcher.timeline.summary()
        if self.process_group is None:
            times.update(communication_ms=None, exposed_communication_ms=None, overlap_ratio=None)
        return {
            **asdict(self._choices.overlap),
            "transport": self._transport(),
            "iteration": sync.watcher.iteration,
            "used_parameters": len(sync.table.names) - len(sync.watcher.unused()),
            "total_parameters": total,
            "pending_syncs": len(sync.registered.under_way),
            **times,
        }

    def get_bucket_info(self) -> list[BucketInfo]:
        """The buckets, in the order in which they are reduced.

        torch's reducer regroups them once, at the second forward, in the order of the first
        backward. Without a `bucket_config`, it has a single bucket until then.
        """
        if self._is_out_of_date():
            table = self._table(*self._reducible())
            buckets = assign(table, self._choices.limits)
        else:
            table, buckets = self._sync.table, self._buckets_in_use()
        return [
            BucketInfo(
                index=index,
                size_mb=sum(bytes_of(table.parameters[member]) for member in bucket) / MIB,
                num_parameters=len(bucket),
                parameter_names=[table.names[member] for member in bucket],
            )
            for index, bucket in enumerate(buckets)
        ]

    def set_bucketing_enabled(self, enabled: bool) -> None:
        """Group gradients, or reduce each by itself, from the next forward. Call on every rank."""
        if not isinstance(enabled, bool):
            raise UsageError(f"set_bucketing_enabled takes True or False, not {enabled!r}")
        if enabled != self._choices.bucketing:
            self._require_rebuildable()
            self._choices.bucketing = enabled
            self._stale = True

    def check_gradient_consistency(self) -> GradientConsistency:
        """Compare the gradients of all ranks bit for bit. Call it on every rank.

        The result is falsy if any differs or holds a NaN. Its `mismatches` maps those
        parameters' names to the ranks at fault, and it prints as a sentence.
        """
        return compare_gradients(self._trainable_by_name(), self.process_group)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As torch's. The hook does the reducing, so shared memory is no longer used.

        torch's bf16 hooks and PowerSGD work over Gloo too.
        """
        if self._is_traceable:
            super().register_comm_hook(state, hook)
            return
        # torch refuses these by name unless it was built with NCCL, though Gloo can add bfloat16.
        if not (self.device_type == "cpu" and getattr(hook, "__name__", "").startswith("bf16_")):
            self._validate_hook(hook)
        self._sync.chain(UserHook(hook, state))
        if self._sync.has_miscounted_reducer:
            self._stale = True

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """As torch's. Gradients go through the process group from the first `join()` on."""
        if self.process_group is None:
            return JoinHook()
        self._reductions.is_irregular = True
        by_active = not kwargs.get("divide_by_initial_world_size", True)
        if by_active != self._choices.divides_by_active_ranks:
            self._choices.divides_by_active_ranks = by_active
            self._stale = self._stale or self._obstacle_to_rebuilding() is None
        # Now, since a rank without inputs never reaches a forward.
        if self._built and (self._is_out_of_date() or self._built.has_miscounted_reducer):
            self._rebuild()
        hook: JoinHook = super().join_hook(**kwargs)
        return hook

    def join(self, *args: Any, **kwargs: Any) -> Any:
        """As torch's: a context in which the ranks may take different numbers of steps."""
        return nullcontext() if self.process_group is None else super().join(*args, **kwargs)

    def _transport(self) -> str | None:
        if self.process_group is None:
            return None
        if self._shm is not None and self._bypasses_reducer():
            return "shared memory"
        return backends(self.process_group)[self.device_type]

    def _trainable_by_name(self) -> dict[str, Tensor]:
        parameters = agreement.managed_parameters(self.module).items()
        return {bare_name(self.module, name): p for name, p in parameters if p.requires_grad}

    def _index_of(self, name: str) -> int:
        table = self._sync.table
        if name in table.names:
            return table.names.index(name)
        # A tied weight has several names, and the wrapper's own begin with "module.".
        for long_name, parameter in self.named_parameters(remove_duplicate=False):
            if name in (long_name, bare_name(self, long_name)):
                for index, member in enumerate(table.parameters):
                    if member is parameter:
                        return index
                raise UsageError(f"{name} is frozen or ignored, so it has no gradient to reduce")
        close = difflib.get_close_matches(str(name), table.names) or table.names[:3]
        raise UsageError(f"The model has no parameter {name!r}. It has {', '.join(close)}, ...")
