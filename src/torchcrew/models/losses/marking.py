"""Mark a wrapped model's outputs, so that a loss which comes from them is weighed."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchcrew.models.batchnorm import Groups, prepare_for_padding
from torchcrew.models.losses import exchange, terms, weighting
from torchcrew.models.losses.backward import is_running
from torchcrew.models.losses.forwards import MarkedForward, latest
from torchcrew.models.losses.tracing import tracer
from torchcrew.runtime import shares
from torchcrew.runtime.nested import leaves
from torchcrew.torch_private.autograd import untraced


def weigh_by_hooks(model: nn.Module, peers: Groups | None = None) -> None:
    """For FSDP and torch's DDP. Our DDP calls the two functions itself, and needs no hook."""
    if peers is not None:
        vars(model)["_weighed_over"] = peers
    model.register_forward_pre_hook(before_forward, with_kwargs=True, prepend=True)
    model.register_forward_hook(after_forward)


@untraced
def before_forward(model: nn.Module, args: Any, kwargs: Any, is_trainable: bool = False) -> None:
    """A caller that knows of a trainable parameter saves the search for one."""
    if not dist.is_initialized():
        return
    if tracer.is_stacked:
        tracer.pause()
    inputs = leaves((args, kwargs))
    share = shares.take_step(inputs)
    if share.padded:
        prepare_for_padding(model)
    # A reentrant checkpoint runs a training step's forward pass without a graph at first.
    is_waiting = model in latest and latest[model].is_recent and latest[model].has_graph
    if not torch.is_grad_enabled() and (is_waiting or not model.training):
        return
    if not (is_trainable or any(parameter.requires_grad for parameter in model.parameters())):
        latest.pop(model, None)  # Its backward pass does not communicate.
        return
    if model not in latest:
        weighting.install()
        tracer.look_again()
    samples = share.samples
    if samples is None:
        samples = next((each.size(0) for each in inputs if each.dim()), 1)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        group = model.process_group
        groups = [None if group is dist.group.WORLD else group]
        by_store, reduces = exchange.store_exchange_of(group), model.require_backward_grad_sync
    else:
        groups = vars(model).get("_weighed_over", Groups([None])).groups
        by_store, reduces = None, True
    latest[model] = MarkedForward(
        weakref.ref(model), groups, by_store, share, samples, reduces, torch.is_grad_enabled()
    )
    if (tracer.passes or tracer.watched) and torch.is_grad_enabled() and not is_running():
        tracer.enter_model(model, inputs, share, samples)


@untraced
def after_forward(model: nn.Module, args: Any, output: Any) -> Any:
    if torch.is_grad_enabled() and (forward := latest.get(model)):
        for tensor in leaves(output):
            if tensor.grad_fn is not None:
                terms.mark(tensor.grad_fn, forward)
        for tensor in leaves(args):  # A gradient penalty's graph leads here, past the outputs.
            if type(tensor) is Tensor and tensor.is_leaf and tensor.requires_grad:
                terms.mark(torch.autograd.graph.get_gradient_edge(tensor).node, forward)
        if (tracer.passes or tracer.watched) and not is_running():
            tracer.leave_model(leaves(output))
    elif tracer.passes or tracer.watched:
        tracer.resume()
    return output
