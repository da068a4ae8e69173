"""Plain dicts and generators, as objects with `state_dict` and `load_state_dict`."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch

from torchcrew.checkpoint.values import encode
from torchcrew.data.randomness import derive
from torchcrew.errors import UsageError
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.identity import get_rank

# What the state dicts of an optimizer, a scheduler and a scaler hold. They are copies, so saving
# one would store the same state for ever, and restoring it would change nothing.
_OF_COPIES = {"state", "param_groups"}, {"last_epoch", "base_lrs"}, {"scale", "growth_factor"}


def adapt(name: str, value: Any) -> Any:
    """`value`, or what stands for it."""
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value
    if isinstance(value, torch.Generator):
        return GeneratorState(value)
    if isinstance(value, dict):
        if type(value) is OrderedDict or any(keys <= value.keys() for keys in _OF_COPIES):
            raise UsageError(
                f"Checkpointer cannot save {name}: this {type(value).__name__} looks like the "
                "result of state_dict(). Pass the object, not its state, or else a plain dict"
            )
        adapter = DictState(value)
        encode(adapter.state_dict(), (name,), lambda path, tensor: "")  # Now, not hours later.
        return adapter
    raise UsageError(
        f"Checkpointer cannot save {name}: a {type(value).__name__} has no state_dict and "
        "load_state_dict. Put plain values in a dict, and pass a DataLoader through torchcrew.shard"
    )


class DictState:
    """A dict that is restored in place, as are the dicts, lists and parameters in it."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self.values = values
        if merge := getattr(type(values), "merge_state_dicts", None):  # Of a subclass.
            self.merge_state_dicts = MethodType(merge, values)

    def state_dict(self) -> dict[Any, Any]:
        is_builtin = type(self.values) in (dict, defaultdict, Counter)
        return self.values if is_builtin else dict(self.values)

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        _refill(self.values, state, set())


def _refill(old: Any, new: Any, filled: set[int]) -> Any:
    """`old` with the content of `new`, since the script may refer to it. Otherwise `new`."""
    if id(old) in filled:
        return new
    if isinstance(old, dict) and isinstance(new, dict):
        filled.add(id(old))
        items = [(key, _refill(old.get(key), value, filled)) for key, value in new.items()]
        old.clear()
        for key, value in items:
            old[key] = value
    elif type(old) is list and type(new) is list:
        filled.add(id(old))
        old[:] = [_refill(*pair, filled) for pair in zip(old, new, strict=False)] + new[len(old) :]
    elif _is_trained(old) and isinstance(new, torch.Tensor) and old.shape == new.shape:
        old.detach().copy_(new)  # Any other tensor may be a view of a model's weights.
    else:
        return new
    return old


def _is_trained(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad


class GeneratorState:
    """A `torch.Generator`. At another world size it is treated as the global ones are."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def state_dict(self) -> dict[str, bytes]:
        return _state_of(self.generator)

    def load_state_dict(self, state: dict[str, bytes]) -> None:
        self.generator.set_state(torch.frombuffer(bytearray(state["state"]), dtype=torch.uint8))

    def merge_state_dicts(self, states: Sequence[dict[str, bytes]]) -> dict[str, bytes]:
        first = states[0]
        if len(states) == 1:  # One rank does not tell, so it goes by how the ranks are seeded now.
            present = all_gather(derive(self.state_dict()["state"].hex()))
            stream = present.index(present[get_rank()])
            goes_on = stream == 0
        else:
            stream, goes_on = get_rank(), all(state == first for state in states)
        if goes_on:
            return first
        seed = derive(first["state"].hex(), stream)
        return _state_of(torch.Generator(self.generator.device).manual_seed(seed))


def _state_of(generator: torch.Generator) -> dict[str, bytes]:
    return {"state": generator.get_state().numpy().tobytes()}
