"""What FSDP2 lacks or gets wrong before torch 2.11, mostly on CPU. This module imports torch.

Those releases no longer change, so their version tells which names they have.
"""

import functools
import math
from contextlib import ExitStack
from typing import Any

import torch


@functools.cache
def enable_on_cpu() -> None:
    """Its CPU streams have no events, and it averages with an operation that Gloo lacks."""
    if torch.__version__ >= "2.8":
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

    def sum_then_divide(shards: Any, replicas: Any, *_: Any, **__: Any) -> tuple[int, int]:
        return 1, math.prod(group.size() for group in (shards, replicas) if group is not None)

    collectives: Any = _fsdp_collectives
    collectives._get_gradient_divide_factors = sum_then_divide
    stream: Any = torch.cpu.Stream
    stream.record_event = lambda self: torch.cpu.Event()
    stream.wait_event = lambda self, event: None
    # It asks CUDA to wait for a prefetch that was not needed. On CPU, none overlaps anyway.
    group: Any = _fsdp_param_group.FSDPParamGroup
    group._backward_prefetch = lambda self: None
    if torch.__version__ < "2.7":
        _hide_gathers_from_autograd()


@functools.cache
def gather_for_recomputation() -> None:
    """A checkpointed block that was called twice is resharded before its second recomputation."""
    if torch.__version__ >= "2.11":
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_state

    kind: Any = _fsdp_state.FSDPState
    pre_forward = kind._pre_forward

    @torch.compiler.disable
    def gather_first(state: Any, *args: Any) -> Any:
        if state._training_state.name == "PRE_BACKWARD" and (group := state._fsdp_param_group):
            group.unshard()
            group.wait_for_unshard()
        return pre_forward(state, *args)

    kind._pre_forward = gather_first


@functools.cache
def average_by_summing() -> None:
    """Asked for a mean, the reduce-scatter of torch 2.8's Gloo returns the sum, without a word."""
    if not torch.__version__.startswith("2.8."):
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    collectives: Any = _fsdp_collectives
    factors = collectives._get_gradient_divide_factors

    def summing(
        shards: Any, replicas: Any, dtype: Any, device: str, factor: Any, sums: bool
    ) -> Any:
        is_gloo = device == "cpu" or torch.distributed.get_backend(shards) == "gloo"
        return factors(shards, replicas, dtype, device, factor, sums or is_gloo)

    collectives._get_gradient_divide_factors = summing


def _hide_gathers_from_autograd() -> None:
    """On CPU, gathering the weights again for backward counts as changing them in place."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    module: Any = _fsdp_param_group
    copy_out = module.foreach_all_gather_copy_out

    def copy_out_unseen(result: Any, parameters: Any, group: Any) -> None:
        with ExitStack() as stack:
            for output in (each for own in parameters for each in own.all_gather_outputs):
                stack.enter_context(torch.autograd._unsafe_preserve_version_counter(output))
            copy_out(result, parameters, group)

    module.foreach_all_gather_copy_out = copy_out_unseen
