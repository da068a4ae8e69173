"""Taking the state of the user's objects apart, into tensors and a description."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchcrew.checkpoint.failures import CheckpointError
from torchcrew.checkpoint.values import KeyPath, dotted, encode
from torchcrew.models.wrapped import bare_name, reshard, unit_of
from torchcrew.runtime import updates
from torchcrew.torch_private.layers import batchnorm_layers, ignored_by_ddp

State = Mapping[str, Any]  # The user's objects, by name.


def kind_of(value: object) -> str:
    if isinstance(value, nn.Module):
        return "model"
    return "optimizer" if isinstance(value, Optimizer) else "object"


def is_history(value: object) -> bool:
    """Also of a subclass. The metrics are a layer above this one, and may not be loaded."""
    return isinstance(value, getattr(sys.modules.get("torchcrew.metrics.history"), "History", ()))


def models_in(state: State) -> dict[str, nn.Module]:
    return {name: value for name, value in state.items() if isinstance(value, nn.Module)}


def optimizers_in(state: State) -> dict[str, Optimizer]:
    return {name: value for name, value in state.items() if isinstance(value, Optimizer)}


def update_count(optimizers: Iterable[Optimizer]) -> int:
    return max((updates.counts.get(each, 0) for each in optimizers), default=0)


def model_parameters(state: State) -> dict[str, Tensor]:
    """Each parameter once, by a name that holds under every wrapper and in any order."""
    found: dict[int, tuple[str, Tensor]] = {}
    for owner, model in sorted(models_in(state).items()):
        reshard(model)
        for key, parameter in model.named_parameters():
            found.setdefault(id(parameter), (f"{owner}.{bare_name(model, key)}", parameter))
    return dict(found.values())


def named_groups(optimizer: Optimizer, state: State) -> list[dict[str, Tensor]]:
    """Each group's parameters. One that is in none of the models goes by its position."""
    names = {id(parameter): name for name, parameter in model_parameters(state).items()}
    return [
        {names.get(id(p), f"group{number}[{index}]"): p for index, p in enumerate(group["params"])}
        for number, group in enumerate(optimizer.param_groups)
    ]


def all_parameters(state: State) -> dict[str, Tensor]:
    """Those of the models, and those that only an optimizer holds."""
    found = model_parameters(state)
    for owner, optimizer in optimizers_in(state).items():
        for group in named_groups(optimizer, state):
            found |= {f"{owner}.{key}": p for key, p in group.items() if key not in found}
    return found


def local_optimizer(optimizer: Any) -> Optimizer:
    """The optimizer itself, or the one that holds this rank's part of a ZeRO optimizer."""
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    local = getattr(optimizer, "optim", None) if isinstance(optimizer, zero) else optimizer
    if not isinstance(local, Optimizer):
        raise CheckpointError(
            "a ZeroRedundancyOptimizer with overlap_with_ddp=True has no state_dict. Leave that "
            "option out"
        )
    return local


def state_of(value: Any, *, keep_vars: bool = False) -> Any:
    """What `Names.entries` needs of an object. It may refer to what the object goes on using."""
    if isinstance(value, nn.Module):
        return value.state_dict(keep_vars=True) if keep_vars else value.state_dict()
    if not isinstance(value, Optimizer):
        return value.state_dict()
    local = local_optimizer(value)
    packed = local.state_dict()
    if local is not value:  # A scheduler sets the outer groups, and the local ones follow later.
        pairs = zip(packed["param_groups"], value.param_groups, strict=True)
        groups = [{**own, **outer, "params": own["params"]} for own, outer in pairs]
        return {**packed, "param_groups": groups}
    return packed


def take_entries(state: State) -> dict[str, dict[str, Any]]:
    return Names(state).entries({name: state_of(value) for name, value in state.items()})


class Names:
    """How the objects' parameters and buffers are named, as they are set up now."""

    def __init__(self, state: State) -> None:
        self._state, optimizers = state, optimizers_in(state)
        self.groups = {name: named_groups(each, state) for name, each in optimizers.items()}
        self._from_first = {name: _buffers_from_first(m) for name, m in models_in(state).items()}
        self._members: dict[str, list[list[str]]] = {}  # Of the groups that this rank steps.
        for name, optimizer in optimizers.items():
            by_id = {id(p): key for group in self.groups[name] for key, p in group.items()}
            groups = local_optimizer(optimizer).param_groups
            self._members[name] = [[by_id[id(p)] for p in group["params"]] for group in groups]

    def entries(self, states: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """For each name: its kind, its state, and what another world size must know of it."""
        entries: dict[str, dict[str, Any]] = {}
        for name, value in self._state.items():
            entry = entries[name] = {"kind": kind_of(value), "state": states[name]}
            if isinstance(value, nn.Module):
                entry["state"] = {bare_name(value, k): item for k, item in states[name].items()}
                entry["from_first"] = self._from_first[name]
            elif isinstance(value, Optimizer):
                local = local_optimizer(value)
                entry["state"] = {
                    **self._by_name(name, states[name]),
                    "class": type(local).__name__,
                }
                entry["sharded"] = local is not value
        return entries

    def _by_name(self, optimizer: str, packed: dict[str, Any]) -> dict[str, Any]:
        names: dict[int, str] = {}
        groups = []
        for number, group in enumerate(packed["param_groups"]):
            names.update(zip(group["params"], self._members[optimizer][number], strict=True))
            groups.append({**group, "params": list(self.groups[optimizer][number])})
        by_name = {names.get(index, index): value for index, value in packed["state"].items()}
        return {**packed, "state": by_name, "param_groups": groups}


def _buffers_from_first(model: nn.Module) -> list[str]:
    """The buffers for which rank 0's will do: it overwrites the others', or they are statistics."""
    buffers = [buffer for layer in batchnorm_layers(model) for buffer in layer.buffers()]
    for module in model.modules():
        if (unit := unit_of(module)) and unit.sharding.settings.broadcast_buffers:
            buffers += module.buffers()
        elif isinstance(module, nn.parallel.DistributedDataParallel) and module.broadcast_buffers:
            ignored = ignored_by_ddp(module.module)
            buffers += [b for key, b in module.module.named_buffers() if key not in ignored]
    known = set(map(id, buffers))
    named = model.named_buffers(remove_duplicate=False)
    return [bare_name(model, key) for key, buffer in named if id(buffer) in known]


class Capture:
    """This rank's state: `entries` and `gradients` describe it in JSON, and refer to `tensors`.

    A tensor's key is its path, or what `renamed` gives for that.
    """

    def __init__(
        self,
        entries: dict[str, dict[str, Any]],
        gradients: dict[str, Tensor],
        renamed: Mapping[str, str],
    ) -> None:
        self._renamed = renamed
        self._paths: set[str] = set()
        self.tensors: dict[str, Tensor] = {}
        self.entries = {
            name: {**entry, "state": encode(entry["state"], (name,), self._store)}
            for name, entry in entries.items()
        }
        self.gradients = {
            name: encode(gradient, (name, "grad"), self._store)
            for name, gradient in gradients.items()
        }

    def _store(self, path: KeyPath, tensor: Tensor) -> str:
        key = dotted(path)
        while key in self._paths:  # {"a.b": x} and {"a": {"b": y}} spell alike.
            key += "'"
        self._paths.add(key)
        key = self._renamed.get(key, key)
        self.tensors[key] = tensor.detach()
        return key
