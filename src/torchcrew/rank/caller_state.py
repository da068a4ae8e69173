"""The state that a rank has from the caller of @parallelize, and the changes that go back.

In one process a call trains the caller's own model, and draws from the caller's own generators.
"""

import io
import pickle
import random
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch
from numpy.random import seed as seed_numpy  # NumPy loads that module only when it is asked to.
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize
from torch.optim import Optimizer

from torchcrew.data.randomness import derive
from torchcrew.errors import UsageError
from torchcrew.models.wrapped import is_dtensor, is_sharded, reshard, unwrap, whole_of
from torchcrew.protocol import generators
from torchcrew.protocol.calls import CallerState, Change, has_state
from torchcrew.runtime.checksums import checksum
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.groups import has_group
from torchcrew.runtime.identity import get_rank, is_main
from torchcrew.runtime.nested import is_plain_dense
from torchcrew.runtime.rank_streams import common_streams, get_torch_states
from torchcrew.torch_private.layers import unsaved_buffers

_SCALARS = (int, float, str, type(None))
_DATA = (
    *_SCALARS,
    list,
    tuple,
    dict,
    set,
    Tensor,
    np.ndarray,
    np.generic,
    nn.Module,
    Optimizer,
    type,
)
_Members = dict[str, tuple[str, Any]]  # By name: the kind of member, and its value.


class CallerGenerators:
    """The caller's random state. Ranks go on alike from a seeded generator, and apart otherwise."""

    def __init__(self, states: dict[str, Any], seeded: set[str]) -> None:
        seeders: dict[str, Any] = {
            "python": random.seed,
            "numpy": lambda seed: seed_numpy(seed % 2**32),
            "torch": torch.manual_seed,
        }
        # Importing the caller's script may have seeded one.
        imported = all_gather({name: derive(state) for name, state in generators.read().items()})
        for name, state in states.items():
            is_alike = name in seeded or len({each.get(name) for each in imported}) == 1
            if not (is_main() or is_alike):
                seeders[name](derive(state, get_rank()))
                continue
            generators.write({name: state})
            if name == "torch":
                _seed_accelerator()
        self._states, self._of_torch = states, get_torch_states()

    def changes(self) -> dict[str, Any]:
        with common_streams():
            now = get_torch_states()
            if now != self._of_torch and now["cpu"] == self._of_torch["cpu"]:
                torch.rand(1, device="cpu")  # So that the next call's accelerators draw anew.
            states = generators.read()
        return {k: states[k] for k, start in self._states.items() if states.get(k, start) != start}


def _seed_accelerator() -> None:
    """From the CPU's state, since to ask the caller's accelerator would start it."""
    state, seed = torch.get_rng_state(), torch.initial_seed()
    is_fresh = state.equal(torch.Generator().manual_seed(seed).get_state())
    torch.manual_seed(seed if is_fresh else checksum(state))
    torch.set_rng_state(state)


class CallerObjects:
    """The copies of the caller's models, optimizers and other objects with a state.

    Each is compared with what it was at the start, member by member.
    """

    def __init__(self, caller_state: CallerState) -> None:
        self._objects = caller_state.objects
        self._numbers = {id(each): number for number, each in enumerate(self._objects)}
        self._layers = [each for each in self._objects if isinstance(each, nn.Module)]
        self._originals = [dict(each.named_parameters(recurse=False)) for each in self._layers]
        self._whole: dict[int, Any] = {}  # What stands for each sharded tensor, by its id.
        if any(isinstance(each, torch.optim.lr_scheduler.LRScheduler) for each in self._objects):
            # A pickled optimizer loses the scheduler's mark on its step, which serves only to warn.
            warnings.filterwarnings(
                "ignore", r"Seems like `optimizer.step\(\)` has been overridden"
            )
        self._globals: dict[str, tuple[Any, int | None]] = {}
        for name, state in caller_state.script_states.items():
            value: Any = getattr(sys.modules["__main__"], name, None)
            if has_state(value):
                value.load_state_dict(state)
                self._globals[name] = value, self._digest(value.state_dict())
        self._start = [
            {name: (kind, self._digest(value)) for name, (kind, value) in _members(each).items()}
            for each in (self._objects if is_main() else ())
        ]

    def stand_in(self, value: Any) -> Any:
        return self._whole.get(id(value), value)

    @contextmanager
    def changes(self) -> Iterator[list[Change]]:
        """Rank 0's, to be pickled in the block. It is collective if a model was sharded."""
        self._gather()
        changes = self._script_changes()
        with ExitStack() as stack:
            if self._whole:
                from torchcrew.models.fsdp.setup import as_plain

                for module in self._layers:
                    stack.enter_context(as_plain(module))
            yield changes + self._member_changes()

    def _script_changes(self) -> list[Change]:
        changes: list[Change] = []
        for name, (value, digest) in self._globals.items():
            state = value.state_dict()
            state.update({k: _whole_on_main(each) for k, each in state.items() if is_dtensor(each)})
            if self._digest(state) != digest:
                changes.append((name, "script", "", state))
        return changes

    def _member_changes(self) -> list[Change]:
        changes: list[Change] = []
        for owner, start in zip(self._objects, self._start, strict=False):
            members = _members(owner)
            for name in start.keys() - members.keys():
                changes.append((owner, "removed", name, None))
            for name, (kind, value) in members.items():
                digest = self._digest(value)
                is_data = name in start or (isinstance(value, _DATA) and not _is_internal(name))
                if is_data and digest is not None and start.get(name) != (kind, digest):
                    if name in start and start[name][0] != kind:
                        changes.append((owner, "removed", name, None))
                    if name == "grad" and value is not None:  # It may be a view of a large bucket.
                        value = value.clone()
                    changes.append((owner, kind, name, value))
        return changes

    def _gather(self) -> None:
        """Put the shards together. FSDP's parameters stand for those that they have replaced."""
        for module in filter(is_sharded, self._layers):
            reshard(module)
        for module, originals in zip(self._layers, self._originals, strict=True):
            for name, parameter in module.named_parameters(recurse=False):
                original = originals.get(name)
                is_new = id(parameter) not in self._whole and is_dtensor(parameter)
                if is_new and original is not None and not original.is_meta:
                    self._whole[id(parameter)] = original
                    original.grad, original.data = None, _whole_on_main(parameter)
                    original.requires_grad_(parameter.requires_grad)
        others = [p for module in self._layers for p in module.parameters()]
        for optimizer in (each for each in self._objects if isinstance(each, Optimizer)):
            others += [value for state in optimizer.state.values() for value in state.values()]
        for tensor in others:
            if is_dtensor(tensor) and id(tensor) not in self._whole:
                whole = _whole_on_main(tensor)
                is_parameter = isinstance(tensor, nn.Parameter)
                self._whole[id(tensor)] = (
                    nn.Parameter(whole, tensor.requires_grad) if is_parameter else whole
                )

    def _digest(self, value: Any) -> int | None:
        """A checksum of the value, or None if it cannot go back."""
        file = io.BytesIO()
        pickler = pickle.Pickler(file)
        pickler.persistent_id = self._identify  # type: ignore[method-assign]
        try:
            pickler.dump(value)
        except Exception:  # noqa: BLE001 - An object's own __reduce__ may raise anything.
            return None
        return zlib.crc32(file.getbuffer())

    def _identify(self, value: Any) -> object:
        value = unwrap(value) if isinstance(value, nn.Module) else self.stand_in(value)
        if id(value) in self._numbers or isinstance(value, nn.Module | type | FunctionType):
            return id(value)
        if is_dtensor(value):
            raise TypeError("it is sharded")
        return checksum(value) if is_plain_dense(value) else None


def _is_internal(name: str) -> bool:
    """Whether a new attribute is likely a mark of torch's or ours, such as FSDP's."""
    return name.startswith(("_", "torchcrew")) and name != "__class__"


def _whole_on_main(tensor: Tensor) -> Tensor:
    if not has_group():
        raise UsageError(
            "the function has sharded a model of its caller's and ended the process group, so the "
            "weights cannot go back. Leave cleanup() out: @parallelize does it"
        )
    whole = whole_of(tensor)
    return whole.cpu() if is_main() else whole.new_empty(0, device="cpu")


def _members(owner: Any) -> _Members:
    if isinstance(owner, Tensor):
        data = {} if is_lazy(owner) else {"data": ("tensor", owner.data)}
        return data | {
            name: ("attribute", getattr(owner, name)) for name in ("requires_grad", "grad")
        }
    # Hooks, and whatever else torch and the wrappers keep in these, belong to this process.
    is_torchs = isinstance(owner, nn.Module | Optimizer)
    members: _Members = {
        name: ("attribute", value)
        for name, value in getattr(owner, "__dict__", {}).items()
        if not (is_torchs and name.startswith("_") and not isinstance(value, _SCALARS))
        and (isinstance(value, nn.Module) or not callable(value))
    }
    if isinstance(owner, nn.Module):
        named = owner.named_parameters(recurse=False, remove_duplicate=False)
        members |= {name: ("parameter", value) for name, value in named}
        buffers = owner.named_buffers(recurse=False, remove_duplicate=False)
        unsaved = unsaved_buffers(owner)
        members |= {k: ("unsaved buffer" if k in unsaved else "buffer", b) for k, b in buffers}
        members |= {name: ("module", unwrap(child)) for name, child in owner.named_children()}
        if parametrize.is_parametrized(owner):
            members["__class__"] = "attribute", type(owner)
    return members
