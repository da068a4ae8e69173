"""Gradients that wait for an update, as they do between the batches of an accumulation.

Where a wrapper will average them, their mean stands for every rank's: the rest of the accumulation
adds to it alike under any strategy and at any world size.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchcrew.checkpoint.capture import State, all_parameters, models_in
from torchcrew.checkpoint.failures import CheckpointError
from torchcrew.models.wrapped import is_dtensor, is_sharded, shard_like, unit_of, whole_of
from torchcrew.runtime.checksums import checksum
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.objects import gather_by_rank
from torchcrew.runtime.updates import is_waiting
from torchcrew.torch_private.features import Feature, available
from torchcrew.torch_private.gradients import unreduced_gradients
from torchcrew.torch_private.layers import ignored_by_ddp

_SPARSE = -1  # In place of a checksum.


def waiting_gradients(state: State) -> dict[str, Tensor]:
    """By the parameter's name. Collective. The model's own gradients stay as they are."""
    parameters = all_parameters(state)
    names = {id(parameter): name for name, parameter in parameters.items()}
    waiting: dict[str, Any] = {k: p.grad for k, p in parameters.items() if is_waiting(p.grad)}
    modules = dict.fromkeys(m for model in models_in(state).values() for m in model.modules())
    for sharding in dict.fromkeys(unit.sharding for unit in map(unit_of, modules) if unit):
        modules |= dict.fromkeys(unit.module for unit in [*sharding.units, *sharding.companions])
    unreduced: dict[str, Tensor] = {}
    for module in modules:
        if is_sharded(module):
            unreduced |= {names[k]: each for k, each in _unreduced(module).items() if k in names}
        elif isinstance(module, nn.parallel.DistributedDataParallel) and module.process_group:
            ignored = ignored_by_ddp(module.module)
            reduced = {
                names[id(p)]: p for k, p in module.module.named_parameters() if k not in ignored
            }
            waiting |= _averaged(reduced, waiting, module.process_group)
    for name in sorted(parameters.keys() & set().union(*all_gather(list(unreduced)))):
        mean = _sharded_mean(parameters[name], unreduced.get(name))
        waiting[name] = waiting[name] + mean if name in waiting else mean
    return dict(sorted(waiting.items()))


def has_unreduced(units: Iterable[nn.Module]) -> bool:
    """Whether FSDP is seen to hold gradients that only a collective can make a state of."""
    return available(Feature.FSDP_GRADIENTS) and any(map(unreduced_gradients, units))


def _unreduced(unit: Any) -> dict[int, Tensor]:
    if available(Feature.FSDP_GRADIENTS):
        return unreduced_gradients(unit)
    unit.unshard()
    found = any(not is_dtensor(p) and is_waiting(p.grad) for p in unit.parameters())
    unit.reshard()
    if found:
        raise CheckpointError(
            "this torch hides the gradients that FSDP has accumulated under no_sync. Save right "
            "after optimizer.step(), or upgrade torchcrew"
        )
    return {}


def _averaged(
    parameters: dict[str, Any], waiting: dict[str, Tensor], group: dist.ProcessGroup
) -> dict[str, Tensor]:
    """The means of the gradients that differ between the ranks. A missing one counts as zero."""
    own = {
        k: _SPARSE if g.is_sparse else checksum(g) for k, g in waiting.items() if k in parameters
    }
    sums = gather_by_rank(group, own).values()
    means = {}
    for name, parameter in parameters.items():
        found = {each.get(name) for each in sums}
        if len(found) > 1 or _SPARSE in found:
            total = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
            if name in waiting:
                total += waiting[name]
            dist.all_reduce(total.div_(group.size()), group=group)
            means[name] = total.to_sparse(1) if _SPARSE in found else total
    return means


def _sharded_mean(parameter: Any, gradient: Tensor | None) -> Tensor:
    mesh = parameter.device_mesh
    total = torch.zeros(parameter.shape, dtype=parameter.dtype, device=mesh.device_type)
    if gradient is not None:
        total += whole_of(gradient)
    for dimension in range(mesh.ndim):
        dist.all_reduce(total.div_(mesh.size(dimension)), group=mesh.get_group(dimension))
    return shard_like(total, parameter).to(parameter.device)
