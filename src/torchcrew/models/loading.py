"""Load a whole state, which only rank 0 needs to have, into a model under any strategy."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchcrew.errors import UsageError
from torchcrew.models.meta import Unfilled, meta_names
from torchcrew.models.wrapped import (
    bare_name,
    is_dtensor,
    require_module,
    shard_like,
    unwrap,
)
from torchcrew.runtime.collectives import broadcast
from torchcrew.runtime.devices import get_device
from torchcrew.runtime.identity import is_main


def load_state_dict(
    model: nn.Module, state: Mapping[str, Any] | None, *, strict: bool = True
) -> Any:
    """Load rank 0's `state`, under the bare model's keys. The inverse of `full_state_dict`.

    Call it on every rank. The others may pass None, and never hold more than one whole tensor
    beside their own part. A model on the meta device gets its memory first. Unless `strict`,
    keys may be missing or left over. Returns those, as `nn.Module.load_state_dict` does.
    """
    require_module(model, "load_state_dict")
    bare = unwrap(model)
    own = {bare_name(bare, key): key for key in bare.state_dict()}
    weights: dict[str, Any] = {}
    fault = None
    if is_main():
        try:
            weights = _fitted(bare, own, state, strict)
        except UsageError as error:
            fault = str(error)
    fault, keys = broadcast((fault, list(weights)))
    if fault:
        raise UsageError(fault)
    if meta_names(bare):
        (vars(bare).get("to_empty") or Unfilled(bare).to_empty)(device=get_device())
    targets = bare.state_dict()
    parts: OrderedDict[str, Any] = OrderedDict()
    for key in keys:
        target = targets.get(own.get(key, ""))
        value: Any = None if key not in own else broadcast(weights.get(key))
        if isinstance(target, Tensor) and not is_lazy(target) and not _is_extra(key):
            # At once, so that a rank holds no second copy of the model.
            with torch.no_grad():
                value = target.copy_(shard_like(value, target))
        parts[own.get(key, key)] = value
    vars(parts).update(vars(targets))  # The layers' versions.
    result = bare.load_state_dict(parts, strict=False)
    result.missing_keys[:] = [bare_name(bare, key) for key in result.missing_keys]
    return result


def _fitted(model: nn.Module, own: dict[str, str], state: Any, strict: bool) -> dict[str, Any]:
    """`state` with each tied weight under all its names. Raises if it does not fit."""
    if not isinstance(state, Mapping):
        raise UsageError(
            f"load_state_dict needs a state dict on rank 0, not a {type(state).__name__}. Only the "
            "other ranks may pass None"
        )
    if any(map(is_dtensor, state.values())):
        raise UsageError(
            "load_state_dict takes whole tensors, as from full_state_dict. Pass a state of shards "
            "to model.load_state_dict"
        )
    current = model.state_dict(keep_vars=True)
    targets = {name: current[key] for name, key in own.items() if not _is_extra(name)}
    given = {id(target): state[name] for name, target in targets.items() if name in state}
    weights = {name: given[id(t)] for name, t in targets.items() if id(t) in given} | dict(state)
    faults = [
        f"{name} is {_describe(weights[name])} there and {list(target.shape)} here"
        for name, target in targets.items()
        if name in weights and isinstance(target, Tensor) and not is_lazy(target)
        if _describe(weights[name]) != list(target.shape)
    ]
    if strict:
        faults += [f"it lacks {name}" for name in own if name not in weights]
        faults += [f"only it has {name}" for name in weights if name not in own]
    if faults:
        more = f"; and {len(faults) - 6} more" if len(faults) > 6 else ""
        raise UsageError(
            f"The state does not fit the model: {'; '.join(faults[:6])}{more}. Nothing was loaded. "
            "To load a part, leave out what differs and pass strict=False"
        )
    return weights


def _describe(value: object) -> object:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return "on the meta device" if value.is_meta else list(value.shape)


def _is_extra(key: str) -> bool:
    return key.endswith("_extra_state")
