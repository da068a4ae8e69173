"""The forward passes of wrapped models, to which a loss is traced back."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from torchcrew.models.losses import exchange, terms
from torchcrew.models.losses.backward import Roots
from torchcrew.runtime import shares


@dataclass
class MarkedForward:
    """A forward pass of a wrapped model, as the graph remembers it."""

    model: "weakref.ref[nn.Module]"
    groups: Sequence[exchange.Group]
    by_store: exchange.StoreExchange | None  # None for a sharded model.
    share: shares.Share
    samples: int
    is_synced: bool  # False under DDP's no_sync.
    has_graph: bool
    is_recent: bool = True  # Whether no backward pass has run since.
    is_spent: bool = False  # DDP reduces once for each forward pass.

    @property
    def ranks(self) -> int:
        return math.prod(map(dist.get_world_size, self.groups))


latest: "weakref.WeakKeyDictionary[nn.Module, MarkedForward]" = weakref.WeakKeyDictionary()


def waiting_for(roots: Roots) -> MarkedForward | None:
    """The forward pass that waits for a loss which reaches its parameters, but no output."""
    waiting = [pair for pair in list(latest.items()) if pair[1].is_recent and pair[1].is_synced]
    nodes = list(terms.walk([root.grad_fn for root, _ in roots], set())) if waiting else []
    reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    for model, forward in waiting:
        if forward.has_graph and not reached.isdisjoint(map(id, model.parameters())):
            return forward
        if not forward.has_graph and any(_recomputes(node, model) for node in nodes):
            return forward
    return None


def _recomputes(node: Any, model: nn.Module) -> bool:
    """Whether the node is a reentrant checkpoint of the model, or of what may call it."""
    function = getattr(node, "run_function", None)
    owner = getattr(function, "__self__", function)
    is_layer = isinstance(owner, nn.Module) and model not in owner.modules()
    return function is not None and not is_layer
