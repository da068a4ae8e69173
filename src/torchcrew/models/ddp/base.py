"""Where our DistributedDataParallel meets the insides of torch's. Nothing here is public."""

import sys
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Joinable

from torchcrew.errors import UsageError
from torchcrew.models.ddp import agreement
from torchcrew.models.ddp.buckets import Bucket, Roster, assign
from torchcrew.models.ddp.choices import Choices
from torchcrew.models.ddp.link import Link
from torchcrew.models.ddp.peers import Unavailable
from torchcrew.models.ddp.synchronizer import Synchronizer
from torchcrew.models.ddp.watcher import accumulator_of, untraced
from torchcrew.models.wrapped import bare_name
from torchcrew.torch_private.groups import keep


class Base(nn.parallel.DistributedDataParallel):
    """Keeps a Synchronizer beside torch's reducer, and rebuilds both when they go out of date."""

    _choices: Choices
    _module_parameters: list[nn.Parameter]
    _built: Synchronizer | None = None
    _stale = False
    _use_python_reducer = False  # torch 2.6 sets it only after it has built the reducer.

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
            options = {**options, "bucket_cap_mb": choices.bucket_bytes[-1] / (1 << 20)}
        super().__init__(module, **options)

    def _start_alone(self, module: nn.Module, options: dict[str, Any]) -> None:
        """Set what torch's forward and no_sync read. Its constructor would demand a group."""
        nn.Module.__init__(self)
        Joinable.__init__(self)
        self.module = module
        self._module_parameters = list(agreement.managed_parameters(module).values())
        device = self._module_parameters[0].device
        vars(self).update(
            device=device,
            device_type=device.type,
            device_ids=[device.index] if options.get("device_ids") else None,
            process_group=None,
            parameters_to_ignore=set(getattr(module, "_ddp_params_and_buffers_to_ignore", ())),
            find_unused_parameters=options.get("find_unused_parameters", False),
            static_graph=options.get("static_graph", False),
            gradient_as_bucket_view=options.get("gradient_as_bucket_view", False),
            bucket_bytes_cap=sys.maxsize,
            mixed_precision=None,
            require_backward_grad_sync=True,
            require_forward_param_sync=True,
            use_side_stream_for_tensor_copies=False,
            _delay_all_reduce_params=[],
            _delay_all_reduce_all_params=False,
        )
        self._build()

    @property
    def _sync(self) -> Synchronizer:
        if self._built is None:
            raise UsageError("delay_all_reduce_named_params left this model nothing to reduce")
        return self._built

    def _build(self) -> None:
        parameters, sparse = self._build_params_for_reducer()
        if self.process_group is None:
            self._adopt(self._roster(parameters, sparse), None)
            return
        names = self._build_debug_param_to_name_mapping(parameters)
        self._ddp_init_helper(parameters, sparse, names, self.static_graph)
        if self.static_graph:
            self.reducer._set_static_graph()
            self._static_graph_delay_allreduce_enqueued = False
        if any(hasattr(parameter, "_in_backward_optimizers") for parameter in parameters):
            self.reducer._set_optimizer_in_backward()  # type: ignore[attr-defined]
        self._has_rebuilt_buckets = False

    def _ddp_init_helper(
        self, parameters: list[Tensor], sparse: list[bool], names: dict[int, str], static: bool
    ) -> None:
        super()._ddp_init_helper(parameters, sparse, names, static)
        roster = self._roster(parameters, sparse)
        if not (self._choices.leaves_buckets_to_torch or self._use_python_reducer):
            self._replace_reducer(roster, names, static)
        self._adopt(roster, self.reducer)

    def _roster(self, parameters: list[Tensor], sparse: list[bool]) -> Roster:
        names = {id(parameter): name for name, parameter in self.module.named_parameters()}
        return Roster(
            [bare_name(self.module, names[id(p)]) for p in parameters], parameters, sparse
        )

    def _replace_reducer(self, roster: Roster, names: dict[int, str], static: bool) -> None:
        """torch has no argument for the first size, and makes the first step one bucket."""
        limits = self._choices.limits
        buckets = [list(bucket) for bucket in assign(roster, limits)]
        newer = ("skip_all_reduce_unused_params", "batched_grad_copy")
        self.logger = None
        del self.reducer  # First, so that its buckets are freed.
        self.reducer = dist.Reducer(
            roster.parameters,
            buckets,
            [limits[-1]] * len(buckets),
            self.process_group,
            roster.sparse,
            limits[-1],
            self.find_unused_parameters,
            self.gradient_as_bucket_view,
            names,
            limits[0],
            **{name: True for name in newer if getattr(self, name, False)},  # type: ignore[arg-type]
        )
        self.logger = dist.Logger(self.reducer)
        self.reducer.set_logger(self.logger)
        self.logger.set_construction_data_and_log(
            type(self.module).__name__,
            self.device_ids or [],
            -1 if self.output_device is None else self.output_device,
            self.broadcast_buffers,
            any(isinstance(layer, nn.SyncBatchNorm) for layer in self.module.modules()),
            static,
        )

    def _adopt(self, roster: Roster, reducer: dist.Reducer | None) -> None:
        earlier = self._built
        self._built = Synchronizer(roster, self._choices, self.process_group, reducer)
        if earlier is not None:
            self._built.succeed(earlier)
        self._trainable = [parameter.requires_grad for parameter in self._module_parameters]
        self._dtype = roster.parameters[0].dtype
        self._stale = False

    def _is_out_of_date(self) -> bool:
        """Cheap enough to ask in every step."""
        trainable = [parameter.requires_grad for parameter in self._module_parameters]
        if not any(trainable):  # As a GAN's critic is, for the generator's turn.
            return False
        if self._stale or self._sync.roster.parameters[0].dtype != self._dtype:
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
        hooked = zip(sync.roster.parameters, sync.watcher.accumulators, strict=True)
        return (
            sync.is_attached
            and present == [id(parameter) for parameter in self._module_parameters]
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
        self._module_parameters = list(agreement.managed_parameters(self.module).values())
        if self.process_group is not None:
            self.reducer._remove_autograd_hooks()
        self._build()

    def _obstacle_to_rebuilding(self) -> str | None:
        obstacles = {
            "mixed_precision": self.mixed_precision is not None,
            "delay_all_reduce_named_params": bool(self._delay_all_reduce_params),
            "the Python reducer": self._use_python_reducer,
            "a built-in comm hook": self._built is not None and self._built.has_builtin_hook,
        }
        return next((name for name, is_used in obstacles.items() if is_used), None)

    def _require_rebuildable(self) -> None:
        if obstacle := self._obstacle_to_rebuilding():
            raise UsageError(
                f"With {obstacle}, the buckets and the trainable parameters cannot change after "
                "wrapping. Make the change to model.module, and wrap that again"
            )

    def _bypasses_reducer(self) -> bool:
        return self.process_group is None or (
            self._sync.can_bypass_reducer()
            and not self._join_config.enable
            and "buffer_hook" not in vars(self)
        )

    def _buckets_in_use(self) -> list[Bucket]:
        roster = self._sync.roster
        # The reducer cannot list a sparse bucket until it has seen a gradient for it.
        if self._bypasses_reducer() or (any(roster.sparse) and not self._has_rebuilt_buckets):
            return self._sync.buckets
        index_of = {id(parameter): index for index, parameter in enumerate(roster.parameters)}
        return [
            tuple(index_of[id(parameter)] for parameter in bucket.parameters())
            for bucket in self.reducer._get_zeros_like_grad_buckets()
        ]

    @untraced
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._built is not None and torch.is_grad_enabled() and not self._use_python_reducer:
            self._built.settle()
            if self._is_out_of_date():
                self._rebuild()
        if self.process_group is not None:
            return super()._pre_forward(*inputs, **kwargs)
        if self.device_ids:
            (inputs,), (kwargs,) = self.to_kwargs(inputs, kwargs, self.device_ids[0])
        return inputs, kwargs

    @untraced
    def _post_forward(self, output: Any) -> Any:
        if self._built is None or self._use_python_reducer:
            return super()._post_forward(output)
        training, bypass = torch.is_grad_enabled(), self._bypasses_reducer()
        reduce = training and self.require_backward_grad_sync
        if not bypass:
            output = super()._post_forward(output)  # This is what arms torch's reducer.
        elif self.require_forward_param_sync != reduce:
            self.require_forward_param_sync = reduce
        if training:
            self._built.expect_backward(
                output,
                reduce=reduce,
                bypass=bypass,
                tolerant=self.find_unused_parameters or self.static_graph,
                joining=self._join_config.enable,
            )
        return output

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        if self._sync.has_miscounted_reducer:
            self._rebuild()
        super()._register_builtin_comm_hook(comm_hook_type)
        self._sync.has_builtin_hook = True

    def _remove_autograd_hooks(self) -> None:
        super()._remove_autograd_hooks()
        self._sync.detach()

    def _update_process_group(self, new_process_group: Any) -> None:
        super()._update_process_group(new_process_group)
        keep(self.process_group)
        self._choices.link = None
        self._sync.watcher.route = None
        self._stale = True

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self) if self.process_group is None else super().__getstate__())
        state.pop("_built", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "process_group" in state:  # torch leaves out any real group.
            nn.Module.__setstate__(self, state)
            self._build()
        else:
            super().__setstate__(state)
            self._static_graph_delay_allreduce_enqueued = False


def connect(
    module: nn.Module, options: dict[str, Any], group: dist.ProcessGroup, asked: bool
) -> Link | None:
    """Collective. The fast path if it applies. If it was `asked` for and does not, say why."""
    parameters = agreement.managed_parameters(module).values()
    try:
        if not all(p.is_cpu and type(p.data) is Tensor for p in parameters):
            raise Unavailable("the parameters are not plain CPU tensors")
        if options.get("delay_all_reduce_named_params") or options.get("mixed_precision"):
            raise Unavailable("delayed reduction and mixed_precision need torch's reducer")
        return Link(group)
    except Unavailable as reason:
        if asked:
            message = f"shared_memory=True, but {reason}. Gradients go through the process group"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return None
