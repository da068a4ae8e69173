"""The part of DistributedDataParallel that follows each step. Nothing here is public."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchcrew.errors import UsageError
from torchcrew.models.batchnorm import is_synchronised
from torchcrew.models.ddp import agreement
from torchcrew.models.ddp.buckets import Bucket, ParameterTable, assign
from torchcrew.models.ddp.config import MIB, Choices
from torchcrew.models.ddp.reach import follow_losses
from torchcrew.models.ddp.shm import ShmCommunicator
from torchcrew.models.ddp.synchronizer import Synchronizer
from torchcrew.models.ddp.unexpected import UnexpectedGradients
from torchcrew.models.ddp.watcher import accumulator_of
from torchcrew.models.losses import marking, terms
from torchcrew.models.reductions import Reductions, can_train
from torchcrew.models.wrapped import bare_name
from torchcrew.runtime.nested import leaves, map_leaves
from torchcrew.torch_private.autograd import in_backward, untraced
from torchcrew.torch_private.groups import keep
from torchcrew.torch_private.reducer import BucketPlan, ControlledDDP, buckets_of, module_in


class Base(ControlledDDP):
    """A DDP with a Synchronizer beside torch's reducer. It rebuilds both when they are stale."""

    _choices: Choices
    _shm: ShmCommunicator | None = None
    _built: Synchronizer | None = None
    _stale = False
    _weighs_samples = False
    _is_ready = False
    _has_equal_buffers = False
    _holds_back = False  # The latest step began under no_sync().
    _is_reached = False  # The script has taken a part of the model since the last forward.
    _has_other_paths = False  # Gradients have come in other ways than once from each forward.
    _hides_parameters = False  # Its graph does not show all that backward will reach.
    _may_have_changed = False
    _NOT_COPIED = ("_built", "_reductions", "_unexpected", "_is_ready", "_inputs")

    def _start(
        self,
        module: nn.Module,
        options: dict[str, Any],
        choices: Choices,
        group: dist.ProcessGroup | None,
    ) -> None:
        self._choices = choices
        if choices.has_bucket_config:  # torch.compile cuts its graphs by this.
            options = {**options, "bucket_cap_mb": choices.bucket_bytes[-1] / MIB}
        with self._starting(module):
            if group is None:
                self._start_alone(module, options)
            else:
                keep(group)
                super().__init__(module, **options)
        if hasattr(module, "dim"):  # A common name in models. torch's only serves scatter().
            vars(self).pop("dim", None)

    @contextmanager
    def _starting(self, module: nn.Module) -> Iterator[None]:
        """torch builds no reducer for a frozen model, so one parameter is unfrozen meanwhile."""
        self._reductions = Reductions()
        self._unexpected = UnexpectedGradients(self._is_unexpected, self._reduce_unexpected)
        parameters = list(filter(can_train, agreement.managed_parameters(module).values()))
        is_frozen = not any(parameter.requires_grad for parameter in parameters)
        smallest = min(parameters, key=lambda parameter: parameter.numel())
        smallest.requires_grad_(smallest.requires_grad or is_frozen)
        try:
            yield
        finally:
            smallest.requires_grad_(smallest.requires_grad and not is_frozen)
        self._reductions.is_irregular = self._is_traceable or self._delays_parameters
        self._is_ready = True

    @property
    def _sync(self) -> Synchronizer:
        if self._built is None:
            raise UsageError("delay_all_reduce_named_params left this model nothing to reduce")
        return self._built

    def _table(self, parameters: list[Tensor], sparse: list[bool]) -> ParameterTable:
        names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        return ParameterTable(
            [bare_name(self.module, names[id(p)]) for p in parameters], parameters, sparse
        )

    def _plan_buckets(self, parameters: list[Tensor], sparse: list[bool]) -> BucketPlan | None:
        if self._choices.leaves_buckets_to_torch:
            return None
        limits = self._choices.limits
        return assign(self._table(parameters, sparse), limits), limits

    def _on_build(self, parameters: list[Tensor], sparse: list[bool]) -> None:
        earlier, group = self._built, self.process_group
        reducer = None if group is None else self.reducer
        table = self._table(parameters, sparse)
        is_replaceable = self._obstacle_to_rebuilding() is None
        self._built = Synchronizer(
            table, self._choices, group, reducer, self._shm, self._reductions, is_replaceable
        )
        if earlier is not None:
            self._built.succeed(earlier)
        self._trainable = [parameter.requires_grad for parameter in self._managed]
        self._dtype = parameters[0].dtype
        self._stale = False
        self._has_equal_buffers = _only_joined_statistics(self.module, group)
        if self._unexpected:
            self._unexpected.watch(self._managed)

    def _before_forward(self, inputs: Any, kwargs: Any) -> tuple[Any, Any]:
        if self._built is not None and torch.is_grad_enabled() and not self._is_traceable:
            self._built.settle()
            self._look_for_changes()
            if self._is_out_of_date():
                self._rebuild()
            self._begin_step()
            vars(self)["_is_reached"] = False
            self._reductions.before_forward((inputs, kwargs))
        if self._weighs_samples:
            marking.before_forward(self, inputs, kwargs, self._managed[-1].requires_grad)
            vars(self)["_inputs"] = inputs
        return inputs, kwargs

    def _look_at(self, output: Any) -> None:
        """The reducer would take the parameters inside a reentrant checkpoint for unused."""
        seeks_unused = self.find_unused_parameters and not self.static_graph
        if seeks_unused and self._built and self._built.is_new and not self._bypasses_reducer():
            nodes = terms.walk([tensor.grad_fn for tensor in leaves(output)], set())
            self._hides_parameters = any(terms.kind_of(n) == "CheckpointFunction" for n in nodes)

    def _arm(self, arm: Callable[[Any], Any], output: Any) -> Any:
        """torch would find no tensor in an object of the model's own class."""
        follows_graph = self.find_unused_parameters or self.static_graph
        tensors = {id(t): t for t in leaves(output) if t.requires_grad} if follows_graph else {}
        if not tensors:
            return arm(output)
        armed = dict(zip(tensors, arm(list(tensors.values())), strict=True))
        return map_leaves(lambda tensor: armed.get(id(tensor), tensor), output)

    def _after_forward(self, output: Any, bypass: bool) -> Any:
        if self._built is not None and torch.is_grad_enabled() and not self._is_traceable:
            self._built.expect_backward(
                output,
                reduce=self.require_backward_grad_sync,
                bypass=bypass,
                tolerant=self.find_unused_parameters or self.static_graph,
                joining=self._is_joining,
            )
            if self._weighs_samples and self._built.is_new and not self.static_graph:
                follow_losses(self._built, self.find_unused_parameters)
        if not self._weighs_samples:
            return output
        return marking.after_forward(self, vars(self).pop("_inputs", ()), output)

    def will_sync_module_buffers(self) -> bool:
        """Where there is nothing to overwrite, one rank alone can evaluate."""
        is_needless = self._weighs_samples and self._has_equal_buffers
        return not is_needless and super().will_sync_module_buffers()

    def _begin_step(self) -> None:
        holds_back = vars(self)["_holds_back"] = not self.require_backward_grad_sync
        self._reductions.is_held_back |= holds_back
        self._unexpected.forget()
        is_wanted = self._is_reached or self._has_other_paths or self._sync.is_new
        if self.process_group is None or not is_wanted:
            self._unexpected.close()
        elif not self._unexpected:
            self._unexpected.watch(self._managed)

    @untraced
    def _expect_other_paths(self, changed: bool = False) -> None:
        """The script has a part of the model in hand, and may train it without forward."""
        vars(self).update(_is_reached=True, _may_have_changed=True)
        if self._built is None or self._is_traceable or in_backward():
            return
        self._begin_step()
        if changed and self._unexpected:
            self._unexpected.watch(self.module.parameters())

    def _is_unexpected(self, is_repeat: bool) -> bool:
        """A backward pass through `unwrap(model)` is not: one rank alone may be running it."""
        sync = self._sync
        is_wanted = self.require_backward_grad_sync and not self._holds_back
        if not (is_wanted and sync.is_attached):
            return False
        if is_repeat and self.static_graph:  # That reducer counts each parameter's gradients.
            return False
        if sync.is_armed():
            return is_repeat
        is_from_forward = sync.watcher.is_below_output or sync.watcher.has_made_graph
        return self._is_reached or self._has_other_paths or is_from_forward

    def _reduce_unexpected(self) -> None:
        if self._is_joining:
            raise UsageError(
                "With join(), each backward pass must follow one call of the model itself, and "
                "reach each parameter once. Move the work of other methods into forward, add up "
                "the losses before backward, and pass use_reentrant=False to checkpoint()"
            )
        self._has_other_paths = True
        self._reduce_now()
        if self.find_unused_parameters and not self._bypasses_reducer():
            self._stale = True  # The reducer would count these parameters as used in its next step.

    def _reduce_now(self) -> None:
        self._sync.settle()
        self._catch_up()
        self._sync.sync_gradients()
        self.require_forward_param_sync = True

    def _catch_up(self) -> None:
        """Outside forward, a rebuild must not drop anything that is under way."""
        sync = self._sync
        if not (sync.registered or sync.watcher.route or sync.watcher.running or in_backward()):
            self._look_for_changes()
            if self._is_out_of_date():
                self._rebuild()

    def _look_for_changes(self) -> None:
        if self._may_have_changed and any(p.requires_grad for p in self.module.parameters()):
            self._may_have_changed = False
            if self._has_other_parameters():
                self._rebuild()

    def _has_other_parameters(self) -> bool:
        parameters = self.module.named_parameters()
        present = [id(p) for name, p in parameters if name not in self.parameters_to_ignore]
        return present != [id(parameter) for parameter in self._managed]

    def _all_same(self, message: bytes) -> bool:
        """Collective. Whether all ranks have this `message`. False if that is not cheap to know."""
        timeout = self._choices.overlap.sync_timeout_secs
        return self._shm is not None and self._shm.all_same(message, timeout)

    def _bypasses_reducer(self) -> bool:
        return self.process_group is None or (
            (self._shm is not None or self._hides_parameters)
            and not (self._sync.user_hook or self._sync.has_builtin_hook)
            and not (self._is_joining or self._is_traceable)
            and "buffer_hook" not in vars(self)
        )

    def _reduces_all_at_once(self) -> bool:
        return self._built is not None and len(self._built.buckets) == 1

    def _is_out_of_date(self) -> bool:
        """Whether the reducer no longer fits the parameters. Cheap enough to ask in every step."""
        trainable = [parameter.requires_grad for parameter in self._managed]
        if not any(trainable):  # As a GAN's critic is, for the generator's turn.
            return False
        if self._stale or self._sync.table.parameters[0].dtype != self._dtype:
            return True
        if trainable == self._trainable:
            return False
        thawed = any(now > then for now, then in zip(trainable, self._trainable, strict=True))
        return thawed or self.static_graph or not self.find_unused_parameters

    def _hooks_are_in_place(self) -> bool:
        """The thorough check. Moving or converting a parameter drops the hooks that it had."""
        sync = self._sync
        hooked = zip(sync.table.parameters, sync.watcher.accumulators, strict=True)
        return (
            sync.is_attached
            and not self._has_other_parameters()
            and all(accumulator_of(p) is node for p, node in hooked if p.requires_grad)
        )

    def _rebuild(self) -> None:
        """Collective, since a reducer that differed between ranks would mix up gradients."""
        self._require_rebuildable()
        if self._sync.registered:
            raise UsageError(
                "The model's buckets or trainable parameters changed while gradients from "
                "register_gradient_async() were waiting: call sync_gradients() before the change"
            )
        options = {
            "find_unused_parameters": self.find_unused_parameters,
            "static_graph": self.static_graph,
            "broadcast_buffers": False,
        }
        agreement.agree(
            self.process_group, agreement.facts_about(self.module, options, self._choices)
        )
        known = {id(parameter): parameter for parameter in self._managed}
        self._build_again()
        if (group := self.process_group) is not None:  # A new layer starts from the first rank's.
            for parameter in (p for p in self._managed if id(p) not in known):
                values = parameter.data.contiguous()
                dist.broadcast(values, dist.get_global_rank(group, 0), group)
                parameter.data.copy_(values)

    def _obstacle_to_rebuilding(self) -> str | None:
        obstacles = {
            "mixed_precision": self.mixed_precision is not None,
            "delay_all_reduce_named_params": self._delays_parameters,
            "the Python reducer": self._is_traceable,
            "a built-in comm hook": self._built is not None and self._built.has_builtin_hook,
        }
        return next((name for name, is_used in obstacles.items() if is_used), None)

    def _require_rebuildable(self) -> None:
        if obstacle := self._obstacle_to_rebuilding():
            raise UsageError(
                f"With {obstacle}, the buckets and the trainable parameters cannot change after "
                "wrapping. Make the change to model.module, and wrap that again"
            )

    def _buckets_in_use(self) -> list[Bucket]:
        table = self._sync.table
        # The reducer cannot list a sparse bucket until it has seen a gradient for it.
        if self._bypasses_reducer() or (any(table.sparse) and not self._has_regrouped):
            return self._sync.buckets
        index_of = {id(parameter): index for index, parameter in enumerate(table.parameters)}
        return [tuple(index_of[id(p)] for p in bucket) for bucket in buckets_of(self.reducer)]

    def _before_builtin_hook(self) -> None:
        sync = self._sync
        if sync.has_miscounted_reducer or (sync.has_unasked_hook and not sync.user_hook):
            self._rebuild()
        self._sync.has_builtin_hook = True

    def _on_hooks_removed(self) -> None:
        self._sync.detach()

    def _on_new_group(self) -> None:
        self._shm = None
        self._sync.watcher.route = None
        self._stale = True

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in self._NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        agreement.check_torch()
        with self._starting(module_in(state)):
            super().__setstate__(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Base":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin._start_as_copy(self, memo)
        with twin._starting(twin.module):
            twin._build_again()
        return twin


def _only_joined_statistics(module: nn.Module, group: dist.ProcessGroup | None) -> bool:
    """Whether all its buffers are those of BatchNorm layers that span the group."""
    return all(
        is_synchronised(layer) and getattr(layer, "process_group", None) in (None, group)
        for layer in module.modules()
        if next(layer.buffers(recurse=False), None) is not None
    )
