"""Carry the grouping of DDP's gradients over a restart.

torch's reducer regroups the gradients after its first step, in the order in which they arrived.
With three or more ranks, a number's place in its bucket decides the order in which the ranks'
values are added. So a resumed run's first step would round differently from the same step of an
uninterrupted run, unless the new reducer has been shown that order.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from torchcrew.checkpoint.capture import State, models_in
from torchcrew.models.wrapped import bare_name
from torchcrew.runtime.collectives import all_gather
from torchcrew.torch_private import reducer
from torchcrew.torch_private.features import Feature, available

Orders = dict[str, list[str]]  # For each DDP model, its parameters in the order of its buckets.


def bucket_orders(state: State) -> Orders:
    """Collective."""
    found = ((key, model, reducer.regrouped_order(model)) for key, model in _regrouping(state))
    return {key: _named(model, order) for key, model, order in found if order}


def seen_orders(state: State) -> Orders | None:
    """The same without a collective, or None while a model has yet to reduce its gradients."""
    models = _replayable(state) if available(Feature.REDUCER_CONTROL) else ()
    orders = {key: _named(model, reducer.seen_order(model)) for key, model in models}
    return orders if all(orders.values()) else None


def _named(model: Any, order: Sequence[Tensor]) -> list[str]:
    names = {id(parameter): name for name, parameter in _parameters(model).items()}
    return [names[id(parameter)] for parameter in order if id(parameter) in names]


def replay_bucket_order(state: State, orders: Orders) -> None:
    """Collective. Take a backward pass in which zeros arrive in the saved order."""
    for key, model in _regrouping(state):
        parameters = _parameters(model)
        if key in orders and sorted(orders[key]) == sorted(parameters):
            reducer.replay_order(model, [parameters[name] for name in orders[key]])


def _regrouping(state: State) -> Iterator[tuple[str, Any]]:
    """Collective."""
    if all(all_gather(available(Feature.REDUCER_CONTROL))):
        yield from _replayable(state)


def _replayable(state: State) -> Iterator[tuple[str, Any]]:
    """The DDP models whose order can matter. Shared memory has none of its own."""
    for name, root in models_in(state).items():
        for path, module in root.named_modules():
            is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
            if is_ddp and reducer.can_replay(module) and module.process_group.size() > 2:
                yield f"{name}.{bare_name(root, path)}".rstrip("."), module


def _parameters(model: Any) -> dict[str, nn.Parameter]:
    known = set(map(id, reducer.reduced_parameters(model)))
    return {bare_name(model, name): p for name, p in model.named_parameters() if id(p) in known}
