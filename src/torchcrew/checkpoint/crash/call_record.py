"""What a rank notes at each call of `autosave`, so that it can save that state after a failure.

Taking a record waits for no device and no rank. Whatever can be left for the failure is.
"""

import copy
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchcrew.checkpoint.bucket_order import seen_orders
from torchcrew.checkpoint.capture import (
    Capture,
    Names,
    State,
    all_parameters,
    local_optimizer,
    models_in,
    optimizers_in,
    state_of,
    update_count,
)
from torchcrew.checkpoint.changes import Outline, changes_since
from torchcrew.checkpoint.crash.call_order import TELLING_CALL, refuse_late_schedulers
from torchcrew.checkpoint.crash.fingerprints import (
    SMALL_BYTES,
    DeviceCopies,
    Guard,
    Note,
    TensorNotes,
)
from torchcrew.checkpoint.failures import CheckpointError, describe
from torchcrew.checkpoint.gradients import has_unreduced
from torchcrew.checkpoint.values import PLAIN, encode_plain, is_dense
from torchcrew.models.wrapped import is_dtensor, is_sharded, modules_with_companions
from torchcrew.runtime import updates
from torchcrew.runtime.identity import get_world_size
from torchcrew.runtime.seeds import get_random_state
from torchcrew.torch_private.features import Feature, available
from torchcrew.torch_private.groups import has_failed_on
from torchcrew.torch_private.layers import ignored_by_ddp

# Forward passes change buffers, so up to this much of them is copied, however large each is.
_COPIED_BYTES = 64 << 20
# On the CPU, reading more parameters than this, and their optimizer's state, would slow a step.
_MOST_READ = 1 << 19


class StateLayout:
    """What is slow to find out about the objects, and seldom changes."""

    def __init__(self, state: State, start: Outline) -> None:
        self.names = Names(state)
        self.changes = msgspec.to_builtins(changes_since(start, state))
        self.parameters = all_parameters(state)
        self.trained = {id(p) for p in self.parameters.values() if p.requires_grad}
        self.optimizers = list(optimizers_in(state).values())
        modules = [m for each in models_in(state).values() for m in modules_with_companions(each)]
        self.attributes = [vars(module) for module in modules]
        self.sharded = list(filter(is_sharded, modules))
        on_cpu = sum(p.numel() for p in self.parameters.values() if p.is_cpu and not is_lazy(p))
        self.needs_guard = on_cpu > _MOST_READ and available(Feature.TENSOR_VERSION)
        self.last_notes = TensorNotes(), TensorNotes()  # Of parameters, and of optimizers' state.
        # What is needed to tell whether one rank's state can stand for that of a dead one.
        self.has_parts = any(local_optimizer(each) is not each for each in self.optimizers)
        self.unshared = self._unshared(modules)

    def _unshared(self, modules: list[nn.Module]) -> list[str]:
        """The parameters that no wrapper keeps alike on all ranks, and that may have changed."""
        own = {id(p) for o in self.optimizers for group in o.param_groups for p in group["params"]}
        for module in modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                is_whole = module.process_group and module.process_group.size() == get_world_size()
                ignored = ignored_by_ddp(module.module)
                for key, parameter in module.module.named_parameters():
                    (own.discard if is_whole and key not in ignored else own.add)(id(parameter))
        return [
            name
            for name, p in self.parameters.items()
            if id(p) in own and not is_dtensor(p) and (p.dim() or not self.sharded)
        ]


class CallRecord:
    """The state at one call, unless `obstacle` says why it could not be noted."""

    layout: StateLayout

    def __init__(self, number: int, step: int, *, after_body: bool = False) -> None:
        self.number, self.step = number, step  # Calls are numbered alike on all ranks.
        self.key = 2 * number + after_body  # A call may have a second record, of its step's end.
        self.obstacle = ""
        self.awaits_body = False  # The rest of the loop's body may yet change this step's state.
        self.copies = DeviceCopies()
        self.gradients = TensorNotes()
        self._gradients: dict[str, Note] = {}
        self._states: dict[str, Any] = {}
        self._rest: dict[str, Any] = {}
        self._was_ready = False
        self._room = _COPIED_BYTES
        self._dense: set[type] = set()  # The types of the dense tensors so far, for speed.

    def take(self, states: dict[str, Any], layout: StateLayout, state: State, orders: Any) -> None:
        self.layout = layout
        if has_unreduced(layout.sharded):
            raise CheckpointError("FSDP was accumulating gradients under no_sync")
        guard = Guard(layout.optimizers) if layout.needs_guard else None
        parameters, moments, others = (
            TensorNotes(guard),
            TensorNotes(guard, weakly=True),
            TensorNotes(),
        )

        def note_of_model(tensor: Tensor) -> Note:
            if type(tensor) is nn.Parameter:
                return parameters.add(tensor)
            if type(tensor) is Tensor and SMALL_BYTES < tensor.nbytes <= self._room:
                self._room -= tensor.nbytes
                tensor = tensor.clone()
            return others.add(tensor)

        for name, value in state.items():
            note = moments.add if isinstance(value, Optimizer) else others.add
            is_model = isinstance(value, nn.Module)
            self._states[name] = self._frozen(states[name], note_of_model if is_model else note)
        for name, parameter in layout.parameters.items():
            if (gradient := parameter.grad) is not None and updates.is_waiting(gradient):
                self._gradients[name] = self.gradients.add(gradient.to_dense())
        self._rest = {
            "updates": update_count(layout.optimizers),
            "buckets": orders,
            "random": get_random_state(),
        }
        for notes, last in zip((parameters, moments), layout.last_notes, strict=True):
            notes.close(self.copies, last)
        layout.last_notes = parameters, moments
        others.close(self.copies)
        self.gradients.close(self.copies)
        self.copies.close()

    def is_ready(self) -> bool:
        """Whether the devices have reached the call.

        When a collective is aborted, the step that was queued behind it runs on wrong gradients.
        """
        if not self._was_ready and self.copies.are_ready:
            if any(map(has_failed_on, self.copies.devices)):
                self.obstacle = "a collective had failed before the call"
            self._was_ready = True
        return self._was_ready

    def describe(self, renamed: dict[str, str]) -> tuple[dict[str, Any], dict[str, Note]]:
        """The content of this rank's file, and the notes of the tensors that it refers to."""
        notes: list[Note] = []

        def stand_in(note: Note) -> Tensor:
            notes.append(note)
            return torch.empty(len(notes) - 1, device="meta")

        entries = self.layout.names.entries(_thawed(self._states, stand_in))
        capture = Capture(entries, _thawed(self._gradients, stand_in), renamed)
        description = {
            "entries": capture.entries,
            "changes": self.layout.changes,
            "gradients": capture.gradients,
            **self._rest,
            "random": encode_plain(self._rest["random"]),
        }
        if strays := [key for key, tensor in capture.tensors.items() if not tensor.is_meta]:
            raise CheckpointError(f"{strays[0]} is a tensor in a set, or the key of a dict")
        return description, {key: notes[len(tensor)] for key, tensor in capture.tensors.items()}

    def _frozen(self, value: Any, note: Callable[[Tensor], Note]) -> Any:
        """A copy that the script cannot change, with notes in place of its dense tensors."""
        kind = type(value)
        if kind is dict or kind is OrderedDict:
            dense = self._dense
            items = {
                key: note(item)
                if type(item) in dense and item.layout is torch.strided and not item.is_quantized
                else item
                if type(item) in PLAIN
                else self._frozen(item, note)
                for key, item in value.items()
            }
            return items if kind is dict else OrderedDict(items)
        if is_dense(value):
            self._dense.add(kind)
            return note(value)
        if isinstance(value, Tensor):
            if is_dense(value := value.detach()):
                return note(value)
            self._room -= value.numel() * value.element_size()
            if self._room < 0:
                raise CheckpointError(
                    "its sparse or quantised tensors are too large to copy at each step"
                )
            return value.clone()
        if isinstance(value, _Later):
            return _Later(value.make, self._frozen(value.tensors, note))
        mapped = _map_items(value, lambda item: self._frozen(item, note))
        return copy.deepcopy(value) if mapped is None else mapped


class CallRecorder:
    """Takes the records of one Checkpointer's state."""

    def __init__(self, state: State) -> None:
        self._state, self._number = state, 0
        self._layout: StateLayout | None = None
        self._signature: list[Any] = []
        self._orders: dict[str, list[str]] | None = None

    def forget_layout(self) -> None:
        self._layout = None

    def record(self, step: int, start: Outline, *, after_body: bool = False) -> CallRecord:
        if not after_body:
            self._number += 1
            if self._number == TELLING_CALL:
                refuse_late_schedulers(self._state)
        record = CallRecord(self._number, step, after_body=after_body)
        try:
            with torch.no_grad():
                states = {name: _state_now(value) for name, value in self._state.items()}
                if self._layout is None or self._signature_of(states) != self._signature:
                    self._layout = StateLayout(self._state, start)
                    self._signature = self._signature_of(states)
                if self._orders is None:
                    self._orders = seen_orders(self._state)
                record.take(states, self._layout, self._state, self._orders or {})
        except Exception as error:  # noqa: BLE001 - A run that may never fail goes on. Told if it does.
            record = CallRecord(self._number, step, after_body=after_body)
            record.obstacle = describe(error)
        return record

    def _signature_of(self, states: dict[str, Any]) -> list[Any]:
        """It changes whenever the layout does. The layout keeps these ids from being reused."""
        attributes = self._layout.attributes if self._layout else ()
        found: list[Any] = [v for each in attributes for v in each.values() if type(v) in PLAIN]
        for name, value in self._state.items():
            if isinstance(value, nn.Module):
                found += states[name]
                found += [
                    item.shape if type(item) is Tensor else (id(item), item.requires_grad)
                    for item in states[name].values()
                    if isinstance(item, Tensor)
                ]
            elif isinstance(value, Optimizer):
                found += [
                    [(id(p), p.requires_grad) for p in g["params"]] for g in value.param_groups
                ]
        return found


class _Later:
    """A state dict that would wait for a device or a disk, and so is made after the failure."""

    def __init__(self, make: Callable[..., Any], tensors: dict[str, Any]) -> None:
        self.make, self.tensors = make, tensors


def _state_now(value: Any) -> Any:
    if later := getattr(value, "torchcrew_state_later", None):
        return _Later(later(), {})
    if not isinstance(value, torch.GradScaler):
        return state_of(value, keep_vars=True)
    attributes = dict(vars(value))

    def make(**tensors: Tensor) -> Any:
        twin = object.__new__(type(value))
        vars(twin).update(attributes, **tensors)
        return twin.state_dict()

    return _Later(make, {k: v for k, v in attributes.items() if isinstance(v, Tensor)})


def _thawed(value: Any, stand_in: Callable[[Note], Tensor]) -> Any:
    if isinstance(value, Note):
        return stand_in(value)
    if isinstance(value, _Later):
        return value.make(**{name: note.read() for name, note in value.tensors.items()})
    mapped = _map_items(value, lambda item: _thawed(item, stand_in))
    return value if mapped is None else mapped


def _map_items(value: Any, function: Callable[[Any], Any]) -> Any:
    """A container like `value`, with `function` applied to its items. None if it is none."""
    kind = type(value)
    if kind in (list, tuple, deque):
        items = [item if type(item) in PLAIN else function(item) for item in value]
        return deque(items, value.maxlen) if kind is deque else kind(items)
    if not isinstance(value, dict):
        return None
    mapped = copy.copy(value)
    for key, item in value.items():
        if type(item) not in PLAIN:
            mapped[key] = function(item)
    return mapped
