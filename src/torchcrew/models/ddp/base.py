"""The part of DistributedDataParallel that follows each step. Nothing here is public."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchcrew.errors import UsageError
from torchcrew.models import weighting
from torchcrew.models.ddp import agreement
from torchcrew.models.ddp.buckets import Bucket, ParameterTable, assign
from torchcrew.models.ddp.config import MIB, Choices
from torchcrew.models.ddp.shm import ShmCommunicator
from torchcrew.models.ddp.synchronizer import Synchronizer
from torchcrew.models.ddp.watcher import accumulator_of
from torchcrew.models.wrapped import bare_name
from torchcrew.torch_private.groups import keep
from torchcrew.torch_private.reducer import BucketPlan, ControlledDDP, buckets_of


class Base(ControlledDDP):
    """A DDP with a Synchronizer beside torch's reducer. It rebuilds both when they are stale."""

    _choices: Choices
    _shm: ShmCommunicator | None = None
    _built: Synchronizer | None = None
    _stale = False
    _weighs_samples = False

    def _start(
        self,
        module: nn.Module,
        options: dict[str, Any],
        choices: Choices,
        group: dist.ProcessGroup | None,
    ) -> None:
        self._choices = choices
        if group is None:
            self._start_alone(module, options)
            return
        keep(group)
        if choices.has_bucket_config:  # torch.compile cuts its graphs by this.
            options = {**options, "bucket_cap_mb": choices.bucket_bytes[-1] / MIB}
        super().__init__(module, **options)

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
        self._built = Synchronizer(table, self._choices, group, reducer, self._shm)
        if earlier is not None:
            self._built.succeed(earlier)
        self._trainable = [parameter.requires_grad for parameter in self._managed]
        self._dtype = parameters[0].dtype
        self._stale = False

    def _before_forward(self, inputs: Any, kwargs: Any) -> tuple[Any, Any]:
        if self._built is not None and torch.is_grad_enabled() and not self._is_traceable:
            self._built.settle()
            if self._is_out_of_date():
                self._rebuild()
        if self._weighs_samples:
            return weighting.before_forward(self, inputs, kwargs) or (inputs, kwargs)
        return inputs, kwargs

    def _after_forward(self, output: Any, bypass: bool) -> Any:
        if self._built is not None and torch.is_grad_enabled() and not self._is_traceable:
            self._built.expect_backward(
                output,
                reduce=self.require_backward_grad_sync,
                bypass=bypass,
                tolerant=self.find_unused_parameters or self.static_graph,
                joining=self._is_joining,
            )
        return weighting.after_forward(self, (), output) if self._weighs_samples else output

    def _bypasses_reducer(self) -> bool:
        return self.process_group is None or (
            self._shm is not None
            and not (self._sync.user_hook or self._sync.has_builtin_hook)
            and not (self._is_joining or self._is_traceable)
            and "buffer_hook" not in vars(self)
        )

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
        parameters = self.module.named_parameters()
        present = [id(p) for name, p in parameters if name not in self.parameters_to_ignore]
        hooked = zip(sync.table.parameters, sync.watcher.accumulators, strict=True)
        return (
            sync.is_attached
            and present == [id(parameter) for parameter in self._managed]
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
        self._build_again()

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
        if self._sync.has_miscounted_reducer:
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
        state.pop("_built", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        agreement.check_torch()
        super().__setstate__(state)
