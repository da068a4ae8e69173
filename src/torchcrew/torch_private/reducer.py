"""Control of the reducer inside torch's DistributedDataParallel. This module imports torch.

Everything here needs Feature.REDUCER_CONTROL when it is called, and nothing does on import.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Joinable
from torch.utils.hooks import RemovableHandle

from torchcrew.torch_private.autograd import after_backward, untraced
from torchcrew.torch_private.groups import keep
from torchcrew.torch_private.layers import ignored_by_ddp

# The indices of each bucket's parameters, and the bytes at which successive buckets close.
BucketPlan = tuple[Sequence[Sequence[int]], Sequence[int]]


class ControlledDDP(nn.parallel.DistributedDataParallel):
    """torch's class, with a reducer that a subclass can watch, replace and bypass.

    Without a process group it has no reducer, and reduces nothing.
    """

    _use_python_reducer = False  # torch 2.6 sets it only after it has built the reducer.

    # What a subclass provides.

    _NOT_COPIED: tuple[str, ...] = ()  # Attributes that copies and pickles make anew.

    def _plan_buckets(self, parameters: list[Tensor], sparse: list[bool]) -> BucketPlan | None:
        """The buckets of a new reducer, or None to leave them to torch."""
        raise NotImplementedError

    def _on_build(self, parameters: list[Tensor], sparse: list[bool]) -> None:
        """These parameters are reduced from now on, by a new reducer if there is a group."""
        raise NotImplementedError

    def _look_at(self, output: Any) -> None:
        """The module's forward has returned, and the reducer is not armed yet."""

    def _bypasses_reducer(self) -> bool:
        """Whether the next backward pass is reduced in another way."""
        raise NotImplementedError

    def _reduces_all_at_once(self) -> bool:
        """Whether it is sure that nothing is reduced before backward has ended."""
        raise NotImplementedError

    def _before_forward(self, inputs: Any, kwargs: Any) -> tuple[Any, Any]:
        raise NotImplementedError

    def _after_forward(self, output: Any, bypass: bool) -> Any:
        raise NotImplementedError

    def _arm(self, arm: Callable[[Any], Any], output: Any) -> Any:
        """Call `arm`, which arms the reducer for the tensors that it is given, and returns them."""
        raise NotImplementedError

    def _before_builtin_hook(self) -> None:
        raise NotImplementedError

    def _on_hooks_removed(self) -> None:
        raise NotImplementedError

    def _on_new_group(self) -> None:
        raise NotImplementedError

    # What a subclass may ask.

    @property
    def _managed(self) -> list[nn.Parameter]:
        """The parameters that were not ignored at the latest build, frozen ones included."""
        return self._module_parameters

    @property
    def _is_traceable(self) -> bool:
        """Whether torch reduces from Python, for the compiler to see, and not by the reducer."""
        return self._use_python_reducer

    @property
    def _delays_parameters(self) -> bool:
        return bool(self._delay_all_reduce_params)

    @property
    def _is_joining(self) -> bool:
        return bool(self._join_config.enable)

    @property
    def _has_regrouped(self) -> bool:
        return self._has_rebuilt_buckets

    def _reducible(self) -> tuple[list[Tensor], list[bool]]:
        """The parameters that a new reducer would take, and whether each gradient is sparse."""
        return self._build_params_for_reducer()  # type: ignore[no-any-return]

    def _validate_hook(self, hook: Callable[..., Any]) -> None:
        self._check_comm_hook(hook)

    def _start_alone(self, module: nn.Module, options: dict[str, Any]) -> None:
        """Set what torch's forward and no_sync read. Its constructor would demand a group."""
        nn.Module.__init__(self)
        Joinable.__init__(self)
        self.module = module
        self.parameters_to_ignore = set(ignored_by_ddp(module))
        self._list_parameters()
        device = self._managed[0].device
        vars(self).update(
            device=device,
            device_type=device.type,
            device_ids=[device.index] if options.get("device_ids") else None,
            process_group=None,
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
        self._on_build(*self._reducible())

    def _build_again(self) -> None:
        """Replace the reducer by one for the parameters that are trainable now."""
        self._list_parameters()
        parameters, sparse = self._reducible()
        if self.process_group is None:
            self._on_build(parameters, sparse)
            return
        if "reducer" in vars(self):  # A new copy has none.
            self.reducer._remove_autograd_hooks()
        names = self._build_debug_param_to_name_mapping(parameters)
        self._ddp_init_helper(parameters, sparse, names, self.static_graph)
        if self.static_graph:
            self.reducer._set_static_graph()
            self._static_graph_delay_allreduce_enqueued = False
        if any(hasattr(parameter, "_in_backward_optimizers") for parameter in parameters):
            self.reducer._set_optimizer_in_backward()  # type: ignore[attr-defined]
        self._has_rebuilt_buckets = False

    def _start_as_copy(self, original: "ControlledDDP", memo: dict[int, Any]) -> None:
        """torch copies by its pickle, which refuses any group but the default."""
        shared = {k: v for k, v in vars(original).items() if k in ("process_group", "device_mesh")}
        left_out = {*shared, "reducer", "logger", *self._NOT_COPIED}
        state = {name: value for name, value in vars(original).items() if name not in left_out}
        nn.Module.__setstate__(self, copy.deepcopy(state, memo) | shared)

    def _list_parameters(self) -> None:
        parameters, ignored = self.module.named_parameters(), ignored_by_ddp(self.module)
        self._module_parameters = [value for name, value in parameters if name not in ignored]

    def _replace_reducer(
        self,
        plan: BucketPlan,
        parameters: list[Tensor],
        sparse: list[bool],
        names: dict[int, str],
        static: bool,
    ) -> None:
        """torch has no argument for the first size, and makes the first step one bucket."""
        buckets, limits = plan
        newer = ("skip_all_reduce_unused_params", "batched_grad_copy")
        self.logger = None
        vars(self)["reducer"] = None  # First, so that its buckets are freed.
        self.reducer = dist.Reducer(
            parameters,
            [list(bucket) for bucket in buckets],
            [limits[-1]] * len(buckets),
            self.process_group,
            sparse,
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

    # Overrides of torch's own methods.

    def _ddp_init_helper(
        self,
        parameters: list[Tensor],
        expect_sparse_gradient: list[bool],
        param_to_name_mapping: dict[int, str],
        static_graph: bool,
    ) -> None:
        arguments = parameters, expect_sparse_gradient, param_to_name_mapping, static_graph
        super()._ddp_init_helper(*arguments)
        plan = self._plan_buckets(parameters, expect_sparse_gradient)
        if plan and not self._use_python_reducer:
            self._replace_reducer(plan, *arguments)
        self._on_build(parameters, expect_sparse_gradient)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """As torch's, which takes the time to label each call even when no profiler runs."""
        is_observed = torch.compiler.is_compiling() or torch.autograd._profiler_enabled()
        if is_observed or self._delay_all_reduce_all_params:
            return super().forward(*inputs, **kwargs)
        inputs, kwargs = self._pre_forward(*inputs, **kwargs)
        # torch tells the compiler to cut its graphs between buckets by setting an attribute of the
        # class. That empties Python's cache of all the others.
        run = self.module if self._reduces_all_at_once() else self._run_ddp_forward
        return self._post_forward(run(*inputs, **kwargs))

    @untraced
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs = self._before_forward(inputs, kwargs)
        if self.process_group is not None:
            return super()._pre_forward(*inputs, **kwargs)
        if self.device_ids:
            (inputs,), (kwargs,) = self.to_kwargs(inputs, kwargs, self.device_ids[0])
        return inputs, kwargs

    @untraced
    def _post_forward(self, output: Any) -> Any:
        self._look_at(output)
        bypass = self._bypasses_reducer()
        if bypass:
            reduce = torch.is_grad_enabled() and self.require_backward_grad_sync
            if self.require_forward_param_sync != reduce:  # Setting a module's attribute is slow.
                self.require_forward_param_sync = reduce
        else:
            output = self._arm(super()._post_forward, output)
        return self._after_forward(output, bypass)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        self._before_builtin_hook()
        super()._register_builtin_comm_hook(comm_hook_type)

    def _remove_autograd_hooks(self) -> None:
        super()._remove_autograd_hooks()
        self._on_hooks_removed()

    def _update_process_group(self, new_process_group: Any) -> None:
        super()._update_process_group(new_process_group)
        keep(self.process_group)
        self._on_new_group()

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self) if self.process_group is None else super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "process_group" in state:  # torch leaves out any real group.
            nn.Module.__setstate__(self, state)
            self._on_build(*self._reducible())
        else:
            super().__setstate__(state)
            self._static_graph_delay_allreduce_enqueued = False


def module_in(state: dict[str, Any]) -> nn.Module:
    """The model in the state of a pickled wrapper."""
    return state["_modules"]["module"]  # type: ignore[no-any-return]


def install_hook(reducer: dist.Reducer, hook: Any) -> None:
    """Give the reducer its one comm hook, without torch's checks of the hook's signature."""
    dist._register_comm_hook(reducer, None, hook)


def after_whole_backward(callback: Callable[[], None]) -> None:
    """Call this when the outermost backward pass has ended, and its reductions with it.

    It needs Feature.BACKWARD_CALLBACK.
    """
    handles: list[RemovableHandle] = []

    def queue(*_: object) -> None:
        while handles:
            handles.pop().remove()
        after_backward(pass_ended)

    def pass_ended() -> None:
        # A reentrant checkpoint runs a pass of its own, within a node of the enclosing one.
        node = torch._C._current_autograd_node()
        if following := [each for each, _ in node.next_functions if each] if node else []:
            handles.extend(each.register_prehook(queue) for each in following)
        else:
            after_backward(callback)  # Queued from here, it runs after the reducer's callback.

    queue()


def is_finalized(reducer: dist.Reducer) -> bool:
    """Whether no reduction has begun and still lacks gradients."""
    try:
        reducer._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def buckets_of(reducer: dist.Reducer) -> list[list[Tensor]]:
    """The parameters in each of the reducer's buckets."""
    return [bucket.parameters() for bucket in reducer._get_zeros_like_grad_buckets()]


# The rest takes torch's own class too.


def can_replay(model: Any) -> bool:
    """Whether the reducer regroups its buckets once, and a backward of zeros can lead it to."""
    if isinstance(model, ControlledDDP) and model._bypasses_reducer():
        return False
    # A static graph would take the replay for its graph, and zeros cannot stand in for a
    # sparse gradient.
    return not (
        model.static_graph
        or model.find_unused_parameters
        or model.mixed_precision is not None
        or model._use_python_reducer
        or model._delay_all_reduce_params
        or any(getattr(layer, "sparse", False) is True for layer in model.modules())
    )


def reduced_parameters(model: Any) -> list[nn.Parameter]:
    return [parameter for parameter in model._module_parameters if parameter.requires_grad]


def regrouped_order(model: Any) -> list[Tensor] | None:
    """Collective. The parameters in the order of their buckets, or None before the first step."""
    # What its next forward would do, if only one step has been taken.
    model._has_rebuilt_buckets |= model.reducer._rebuild_buckets()
    if not model._has_rebuilt_buckets:
        return None
    return [parameter for bucket in buckets_of(model.reducer) for parameter in bucket]


def seen_order(model: Any) -> list[Tensor]:
    """The order that the reducer has or is going to have, or none before the first step."""
    if model._has_rebuilt_buckets:
        return [parameter for bucket in buckets_of(model.reducer) for parameter in bucket]
    arrivals, parameters = model.reducer.get_backward_stats(), model._build_params_for_reducer()[0]
    order = sorted(range(len(arrivals)), key=arrivals.__getitem__) if all(arrivals) else []
    return [parameters[index] for index in order]


def replay_order(model: Any, parameters: Sequence[Tensor]) -> None:
    """Collective. Unless the reducer has regrouped, give it zero gradients in this order."""
    if model._has_rebuilt_buckets:
        return
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    with torch.enable_grad():
        model._pre_forward(None)
        # Backward begins with the term that was made last.
        terms = [parameter.sum().real.float() * 0 for parameter in reversed(parameters)]
        model._post_forward(sum(terms)).backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
