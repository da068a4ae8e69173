"""Losses that reach other parameters than the outputs do, which is all that a reducer knows of.

A penalty on the weights reaches more of them. A penalty on a derivative reaches fewer: it does not
depend on the last bias.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from torchcrew.models.ddp.synchronizer import Synchronizer
from torchcrew.models.losses import terms
from torchcrew.models.losses.backward import Roots, Run, around_backward

# With whether its reducer looks for unused parameters.
_followed: "weakref.WeakKeyDictionary[Synchronizer, bool]" = weakref.WeakKeyDictionary()


def follow_losses(sync: Synchronizer, seeks_unused: bool) -> None:
    _install()
    _followed[sync] = seeks_unused


@functools.cache
def _install() -> None:
    around_backward(_show_loss, first=False)


def _show_loss(roots: Roots, options: dict[str, Any], run: Run) -> None:
    gaps: dict[Synchronizer, list[Tensor]] = {}
    for sync, seeks_unused in list(_followed.items()):
        if seeks_unused:
            sync.seek_unused_from([root for root, _ in roots])
        elif sync.watcher.has_made_graph and options.get("inputs") is None:
            gaps[sync] = _unreached(sync, roots)
    if not gaps:
        run()
        return
    unreached = [parameter for parameters in gaps.values() for parameter in parameters]
    absent = [parameter for parameter in unreached if parameter.grad is None]
    for parameter in unreached:
        with torch.enable_grad():
            roots.append((parameter.view_as(parameter), torch.zeros_like(parameter)))
    run()
    for sync in filter(gaps.get, gaps):
        sync.settle()  # The pass may have gone by no output, where it would have been seen.
    for parameter in absent:  # An optimizer skips it, unless another rank has reached it.
        if parameter.grad is not None and not parameter.grad.any():
            parameter.grad = None


def _unreached(sync: Synchronizer, roots: Roots) -> list[Tensor]:
    """The parameters for which a waiting reduction needs zeros."""
    if not sync.is_armed():
        return []
    nodes = list(terms.walk([root.grad_fn for root, _ in roots], set()))
    reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    table = sync.table
    is_hidden = any(terms.kind_of(node) == "CheckpointFunction" for node in nodes)
    if is_hidden or reached.isdisjoint(map(id, table.parameters)):
        return []
    return [
        parameter
        for parameter, is_sparse in zip(table.parameters, table.sparse, strict=True)
        if id(parameter) not in reached and parameter.requires_grad and not is_sparse
    ]
