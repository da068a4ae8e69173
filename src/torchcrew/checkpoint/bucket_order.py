"""Carry the grouping of DDP's gradients over a restart.

torch's reducer regroups the gradients after its first step, in the order in which they arrived.
With three or more ranks, a number's place in its bucket decides the order in which the ranks'
values are added. So a resumed run's first step would round differently from the same step of an
uninterrupted run, unless the new reducer has been shown that order.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchcrew.checkpoint.capture import State, models_in
from torchcrew.models.ddp import DistributedDataParallel
from torchcrew.models.wrapped import bare_name

Orders = dict[str, list[str]]  # For each DDP model, its parameters in the order of its buckets.


def bucket_orders(state: State) -> Orders:
    """Collective."""
    orders = {}
    for key, model in _regrouping(state):
        # What its next forward would do, if only one step has been taken.
        model._has_rebuilt_buckets |= model.reducer._rebuild_buckets()
        if model._has_rebuilt_buckets:
            names = {id(parameter): name for name, parameter in _parameters(model).items()}
            buckets = model.reducer._get_zeros_like_grad_buckets()
            orders[key] = [names[id(p)] for b in buckets for p in b.parameters() if id(p) in names]
    return orders


def replay_bucket_order(state: State, orders: Orders) -> None:
    """Collective. Take a backward pass in which zeros arrive in the saved order."""
    for key, model in _regrouping(state):
        parameters = _parameters(model)
        if model._has_rebuilt_buckets or sorted(orders.get(key, ())) != sorted(parameters):
            continue
        gradients = [parameter.grad for parameter in parameters.values()]
        for parameter in parameters.values():
            parameter.grad = None
        with torch.enable_grad():
            model._pre_forward(None)
            # Backward begins with the term that was made last.
            terms = [parameters[name].sum().real.float() * 0 for name in reversed(orders[key])]
            model._post_forward(sum(terms)).backward()
        for parameter, gradient in zip(parameters.values(), gradients, strict=True):
            parameter.grad = gradient


def _regrouping(state: State) -> Iterator[tuple[str, Any]]:
    for name, root in models_in(state).items():
        for path, module in root.named_modules():
            if isinstance(module, nn.parallel.DistributedDataParallel) and _regroups(module):
                yield f"{name}.{bare_name(root, path)}".rstrip("."), module


def _regroups(model: Any) -> bool:
    if isinstance(model, DistributedDataParallel) and model._bypasses_reducer():
        return False  # Shared memory adds in the order of the ranks.
    # A static graph would take the replay for its graph, and zeros cannot stand in for a
    # sparse gradient.
    unusual = (
        model.static_graph
        or model.mixed_precision is not None
        or model._use_python_reducer
        or model._delay_all_reduce_params
        or any(getattr(layer, "sparse", False) is True for layer in model.modules())
    )
    return model.process_group.size() > 2 and not model.find_unused_parameters and not unusual


def _parameters(model: Any) -> dict[str, nn.Parameter]:
    known = {id(parameter) for parameter in model._module_parameters}
    return {
        bare_name(model, name): parameter
        for name, parameter in model.named_parameters()
        if id(parameter) in known and parameter.requires_grad
    }
