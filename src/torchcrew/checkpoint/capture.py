"""Taking the state of the user's objects apart, into tensors and a description."""

import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchcrew.checkpoint.values import KeyPath, dotted, encode, is_dense
from torchcrew.models.wrapped import bare_name, is_dtensor, reshard
from torchcrew.runtime.identity import get_rank, is_distributed

State = Mapping[str, Any]  # The user's objects, by name.


def kind_of(value: object) -> str:
    if isinstance(value, nn.Module):
        return "model"
    return "optimizer" if isinstance(value, Optimizer) else "object"


def models_in(state: State) -> dict[str, nn.Module]:
    return {name: value for name, value in state.items() if isinstance(value, nn.Module)}


def named_groups(optimizer: Optimizer, state: State) -> list[dict[str, Tensor]]:
    """Each group's parameters, by names that hold under every wrapper and in any order."""
    names: dict[int, str] = {}
    for owner, model in sorted(models_in(state).items()):
        reshard(model)
        for key, parameter in model.named_parameters():
            names.setdefault(id(parameter), f"{owner}.{bare_name(model, key)}")
    return [
        {names.get(id(p), f"group{number}[{index}]"): p for index, p in enumerate(group["params"])}
        for number, group in enumerate(optimizer.param_groups)
    ]


def buffer_sums(state: State) -> dict[KeyPath, int]:
    """Checksums of the models' buffers. Unlike weights, these may differ between ranks."""
    sums: dict[KeyPath, int] = {}
    for name, model in models_in(state).items() if is_distributed() else ():
        for key, value in model.state_dict(keep_vars=True).items():
            if type(value) is Tensor and is_dense(value) and value.numel():
                content = value.detach().cpu().contiguous().view(-1).view(torch.uint8)
                sums[name, bare_name(model, key)] = zlib.crc32(content.numpy().data)
    return sums


class Capture:
    """This rank's state: `entries` describes it in JSON's types, and refers to `tensors`.

    Ranks share a tensor's key where they hold copies or shards of it. They do not for the tensors
    of other objects than models and optimizers, nor for the buffers in `own`.
    """

    def __init__(self, state: State, own: Collection[KeyPath]) -> None:
        self._state = state
        self._own = own
        self.tensors: dict[str, Tensor] = {}
        self.entries = {
            name: {"kind": kind_of(value), "state": encode(self._take(value), (name,), self._store)}
            for name, value in state.items()
        }

    def _take(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return {bare_name(value, key): item for key, item in value.state_dict().items()}
        if isinstance(value, Optimizer):
            return self._take_optimizer(value)
        return value.state_dict()

    def _take_optimizer(self, optimizer: Optimizer) -> dict[str, Any]:
        packed = optimizer.state_dict()
        names: dict[int, str] = {}
        groups = []
        for group, named in zip(
            packed["param_groups"], named_groups(optimizer, self._state), strict=True
        ):
            names.update(zip(group["params"], named, strict=True))
            groups.append({**group, "params": list(named)})
        state = {names.get(index, index): value for index, value in packed["state"].items()}
        return {**packed, "state": state, "param_groups": groups, "class": type(optimizer).__name__}

    def _store(self, path: KeyPath, tensor: Tensor) -> str:
        key = dotted(path)
        is_own = kind_of(self._state[path[0]]) == "object" or path in self._own
        if get_rank() and is_own and not is_dtensor(tensor):
            key = f"rank{get_rank()}/{key}"
        while key in self.tensors:  # {"a.b": x} and {"a": {"b": y}} spell alike.
            key += "'"
        self.tensors[key] = tensor.detach()
        return key
