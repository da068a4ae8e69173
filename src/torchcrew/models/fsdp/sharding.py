"""Open a sharded model's units as it is called, in the same order on every rank.

Before a unit opens, the ranks tell each other which one they need. A rank that needs another opens
and closes it all the same. One token passes through every opening and closing, and is tied to the
outputs, so each backward pass repeats that order in reverse, whatever a rank has used.
"""

import enum
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchcrew.errors import UsageError
from torchcrew.models.batchnorm import is_synchronised
from torchcrew.models.fsdp.mixing import allow_mixing, place_gradient
from torchcrew.models.fsdp.paths import Paths
from torchcrew.models.fsdp.units import Companion, Unit
from torchcrew.models.losses.backward import Run, around_backward
from torchcrew.models.meshes import copy_from_first, groups_of
from torchcrew.models.places import Place
from torchcrew.models.wrapped import is_dtensor
from torchcrew.runtime import updates
from torchcrew.runtime.devices import synchronize
from torchcrew.runtime.nested import leaves, map_leaves
from torchcrew.torch_private.autograd import after_backward, base_of, in_backward, may_be_view
from torchcrew.torch_private.features import Feature, available
from torchcrew.torch_private.sharding import computed_after


class _Event(enum.IntEnum):
    """The moments at which the ranks compare what they are doing."""

    CALL = enum.auto()
    RECOMPUTE = enum.auto()
    REDUCE = enum.auto()
    FINISH = enum.auto()


@dataclass
class _OpenCall:
    """A running call, and the units that it has opened."""

    units: list[Unit]
    with_grad: bool
    by_all: bool  # Whether every rank makes it.
    token_before: Tensor
    # What a script is handling when it calls the model is not a failure of the call.
    handling: BaseException | None = field(default_factory=lambda: sys.exc_info()[1])
    token_after: Tensor | None = None


class Sharding:
    """All units of one model. The first is the root, and `scalars` are not sharded."""

    settings: Any  # How to shard a copy.

    def __init__(
        self,
        units: list[Unit],
        companions: list[Companion],
        scalars: list[Place],
        mesh: DeviceMesh,
        paths: Paths,
        before_pass: Callable[[], None],
    ) -> None:
        self.units, self.companions, self.scalars = units, companions, scalars
        self.mesh, self.paths, self.before_pass = mesh, paths, before_pass
        self.calls: list[_OpenCall] = []
        self.contexts = ExitStack()  # Those that last as long as the outermost call.
        self.in_method = False
        self._numbers = {unit: number for number, unit in enumerate([*units, *companions])}
        self._return = len(self._numbers)  # The request to end the running call.
        self._token: Tensor | None = None
        self._started = False
        self._watched: dict[Place, Tensor] = {}
        # With tensor parallelism, ordinary layers work on DTensors, and would be slowed.
        self._mixes = not any(is_dtensor(blank) for unit in units for blank in unit.blanks)
        self._was_mixing = False
        self._holds_weights = False
        self._held_until: int | None = None  # The count of steps at the last ordinary pass.
        self._in_backward = False
        self._trail = 0  # A hash of the blocks that this backward pass has gathered.
        for unit in self._numbers:
            unit.sharding = self

    @property
    def in_pass(self) -> bool:
        """Whether a call is running, or a method that has made one."""
        return self._token is not None

    def enter(self, unit: Unit) -> None:
        if not self.in_pass:
            self._begin_pass()
        try:
            if not is_recomputing():
                self._open(unit, *self._await_turn(self._numbers[unit]))
                return
            if self._holds_weights:
                self._on_backward(unit)  # All are whole, so the ranks need not agree on this.
            elif not unit.in_backward:
                self._agree(_Event.RECOMPUTE, self._numbers[unit])
            self._open(unit, torch.is_grad_enabled(), True)
        finally:
            self._end_pass_if_idle()

    def leave(self, output: Any, args: Any = ()) -> Any:
        call = self.calls[-1]
        try:
            # After a failure, the other ranks may never arrive, and waiting would hide it.
            if sys.exc_info()[1] is call.handling and not is_recomputing():
                if call.units[-1].has_inner:
                    self._await_turn(self._return)
                for unit in call.units:
                    unit.require_unchanged()
        finally:
            output = self._close(output, args)
            if not self.calls:
                output = self._tie(output)
            self._end_pass_if_idle()
        return output

    def run_method(self, method: Callable[[], Any]) -> Any:
        """A rank that is done with the method goes on helping those that still call the model."""
        self.in_method, was_mixing = True, allow_mixing(True)
        self._watch_parameters()
        try:
            output = method()
            if not self.in_pass or is_recomputing():
                return output
            self._await_turn(self._return)
            return self._tie(output)
        finally:
            self.in_method = False
            self._end_pass_if_idle()
            allow_mixing(was_mixing or (self._mixes and torch.is_grad_enabled()))

    def _begin_pass(self) -> None:
        if not is_recomputing():
            self._forget_backward()
            if self._held_until is not None and _steps() != self._held_until:
                self._release_weights(False)
            self.before_pass()
        if not self._started:
            self._start()
        self._watch_parameters()
        if self._mixes and not is_recomputing():
            self._was_mixing = allow_mixing(True)
        self._token = self._new_token()

    def _watch_parameters(self) -> None:
        """For the gradients that reach a parameter directly, and not through FSDP."""
        if not torch.is_grad_enabled():
            return
        for place in [*self.scalars, *(place for unit in self._numbers for place in unit.places)]:
            parameter = place.get()
            if parameter.requires_grad and self._watched.get(place) is not parameter:
                self._watched[place] = parameter
                if not parameter.dim():
                    parameter.register_hook(functools.partial(self._on_backward, None))
                elif is_dtensor(parameter):
                    parameter.register_hook(self._wait_for_reductions)
                    parameter.register_post_accumulate_grad_hook(place_gradient)

    def _wait_for_reductions(self, gradient: Tensor) -> None:
        # FSDP adds to the same gradients, on a stream of its own.
        if self._in_backward and is_dtensor(gradient) and self._mixes:
            synchronize()

    def _end_pass_if_idle(self) -> None:
        if not (self.calls or self.in_method):
            if self.in_pass and self._mixes and not torch.is_grad_enabled():
                allow_mixing(self._was_mixing)
            self._token = None

    def _new_token(self) -> Tensor:
        with _grad_mode(False):
            return torch.empty(0, device=self.mesh.device_type, requires_grad=True)

    def _start(self) -> None:
        """FSDP takes the first unit that opens for the root, and then notes the gradients' types.

        It looks only at trainable weights, but the others may be unfrozen later.
        """
        everything = [place.get() for unit in self._numbers for place in unit.places]
        frozen = [p for p in everything if p.is_floating_point() and not p.requires_grad]
        with _grad_mode(False), ExitStack() as stack:
            for parameter in frozen:
                stack.callback(parameter.requires_grad_().requires_grad_, False)
            for unit in [self.units[0], *self.companions]:
                unit.open(self._new_token())
                unit.close([], lambda _: None)
        copy_from_first((place.get() for place in self.scalars), self.mesh)  # After to_empty.
        self._started = True
        _running.add(self)
        _redirect_backward_inputs()

    def _await_turn(self, request: int) -> tuple[bool, bool]:
        """Help with the other ranks' calls until `request` is next.

        Returns whether it needs a backward pass, and whether all ranks made it.
        """
        with_grad = request != self._return and torch.is_grad_enabled()
        while True:
            event, (first, last), (_, any_grad) = self._exchange(_Event.CALL, request, with_grad)
            if not event or (first != last and not (self.calls or self.in_method)):
                raise self._parted(_Event.CALL, request)
            turn = first if first == last else self._skippable(first, last)
            if turn == request:
                return bool(any_grad), first == last
            self._open(self.units[turn], bool(any_grad), False)
            self.leave(None)

    def _skippable(self, first: int, last: int) -> int:
        """One of two requests that some ranks can serve alone. The other may yet come from all."""
        for number in first, last:
            if number != self._return and not _needs_all_ranks(self.units[number]):
                return number
        raise UsageError(
            f"Only some ranks call {self.units[first].name}, but its BatchNorm needs the batches "
            "of all. Skip it on all ranks or on none, or pass sync_batchnorm=False to wrap_model"
        )

    def _open(self, unit: Unit, with_grad: bool, by_all: bool) -> None:
        assert self._token is not None
        units: list[Unit] = [unit] if self.calls else [*self.companions, unit]
        call = _OpenCall(units, with_grad, by_all, self._token)
        with _grad_mode(with_grad):
            for each in units:
                token = each.open(self._token)
                if token is not self._token and token.requires_grad:
                    token.register_hook(functools.partial(self._before_reducing, each))
                    self._token = call.token_after = token
        self.calls.append(call)

    def _close(self, output: Any, args: Any) -> Any:
        call = self.calls.pop()
        tensors = leaves(output)
        if any(map(_is_weight, tensors)):  # Its memory is about to be freed.
            output = map_leaves(lambda t: t.clone() if _is_weight(t) else t, output)
            tensors = leaves(output)
        # For a loss that bypasses the model's outputs. A view loses its hooks when it is changed.
        start = call.token_after
        if call.with_grad:
            tensors += [*leaves(args), *call.units[-1].stashed()]
        bases = [_base(tensor) for tensor in tensors if tensor.requires_grad]
        computed = [base for base in bases if start is not None and computed_after(base, start)]
        is_block = len(call.units) == 1 and not call.units[0].has_inner
        trains = any(shard.requires_grad for shard in call.units[-1].shards)
        is_needless = is_block and call.by_all and not (trains or bases)
        if is_needless:
            self._token = call.token_before
        with _grad_mode(call.with_grad):
            for unit in reversed(call.units):
                triggers = []
                if call.with_grad and not (is_needless or unit.in_backward):
                    assert self._token is not None
                    self._token = self._token.clone()
                    triggers = [self._token, *computed]
                unit.close(triggers, functools.partial(self._on_backward, unit))
                if not (call.with_grad or is_recomputing()):
                    unit.module.reshard()
        return output

    def _tie(self, output: Any) -> Any:
        token = self._token
        if token is None or token.is_leaf or not torch.is_grad_enabled():
            return output
        return map_leaves(lambda t: _Tie.apply(t, token) if t.requires_grad else t, output)

    def _on_backward(self, unit: Unit | None, gradient: Tensor | None = None) -> None:
        if not self._in_backward and available(Feature.BACKWARD_CALLBACK):
            self._in_backward = True
            after_backward(self._finish_backward)  # Before FSDP's, which reduces what is left.
            self._hold_weights()
        if unit is not None and not unit.in_backward:
            unit.in_backward = True
            if 0 < self._numbers[unit] < len(self.units) and not self._holds_weights:
                self._trail = (self._trail * 8191 + self._numbers[unit]) % (2**61 - 1)

    def _before_reducing(self, unit: Unit, gradient: Tensor) -> None:
        unit.in_backward = False
        weights = [whole for whole in unit.wholes if whole.requires_grad]
        lacking = any(weight.grad is None for weight in weights)
        if self._agree(_Event.REDUCE, self._numbers[unit], lacking):
            self._fill_gradients(weights)

    def _finish_backward(self) -> None:
        scalars = [place.get() for place in self.scalars if place.get().requires_grad]
        lacking = any(unit.in_backward for unit in self._numbers)
        try:
            if self._agree(_Event.FINISH, 0, lacking or any(s.grad is None for s in scalars)):
                self._fill_gradients([w for unit in self._numbers for w in unit.wholes] + scalars)
        finally:
            self._forget_backward()
        self._average([scalar.grad for scalar in scalars if scalar.grad is not None])
        if self._holds_weights:
            after_backward(functools.partial(self._release_weights, True))
            self._held_until = None if self._needs_weights_later() else _steps()
        if self.in_method and not self.calls:
            self._token = self._new_token()  # The method may go on to another step.
        elif not self._needs_weights_later():
            allow_mixing(False)

    def _needs_weights_later(self) -> bool:
        """Whether this backward pass has create_graph=True, or runs inside a forward pass."""
        return torch.is_grad_enabled() or bool(self.calls)

    def _hold_weights(self) -> None:
        """FSDP does not see later uses, so weights stay whole until the step has been taken."""
        if self._holds_weights or self._needs_weights_later():
            self._holds_weights = True
            with _grad_mode(False):
                for unit in self._numbers:
                    unit.module.set_reshard_after_backward(False, recurse=False)
                    if unit.wholes:
                        unit.module.unshard()

    def _release_weights(self, are_needed: bool) -> None:
        if not are_needed:
            self._holds_weights, self._held_until = False, None
        for unit in self._numbers:
            if any(unit in call.units for call in self.calls):
                continue
            if not are_needed:
                unit.module.set_reshard_after_backward(True, recurse=False)
                unit.module.reshard()
            unit.hide()

    def _forget_backward(self) -> None:
        self._in_backward, self._trail = False, 0
        for unit in self._numbers:
            unit.in_backward = False

    def _fill_gradients(self, weights: list[Tensor]) -> None:
        """Zeros for what only other ranks have used. What none has used keeps no gradient."""
        used = self.paths.highest([weight.grad is not None for weight in weights])
        for weight, is_used in zip(weights, used, strict=True):
            if is_used and weight.grad is None:
                weight.grad = torch.zeros_like(weight)

    @torch.no_grad()
    def _average(self, gradients: list[Tensor]) -> None:
        if gradients:
            total = torch.stack(gradients)
            for group in groups_of(self.mesh):
                dist.all_reduce(total, group=group)
            for gradient, mean in zip(gradients, total / self.mesh.size(), strict=True):
                gradient.copy_(mean)

    def _exchange(self, event: _Event, number: int, flag: bool) -> tuple[bool, Any, Any]:
        """Whether all ranks are at such an event, and the ranges of their numbers and flags."""
        events, trails, numbers, flags = self.paths.ranges(event, self._trail, number, flag)
        return events[0] == events[1] and trails[0] == trails[1], numbers, flags

    def _agree(self, event: _Event, number: int, flag: bool = False) -> bool:
        """Require that all ranks are here. Returns whether any has set `flag`."""
        alike, (first, last), (_, any_flag) = self._exchange(event, number, flag)
        if not alike or first != last:
            raise self._parted(event, number)
        return bool(any_flag)

    def _parted(self, event: _Event, number: int) -> UsageError:
        names = [unit.name for unit in self._numbers]
        doing = {
            _Event.CALL: "calls {}" if number < len(names) else "ends a call",
            _Event.RECOMPUTE: "recomputes {}",
            _Event.REDUCE: "reduces the gradients of {}",
            _Event.FINISH: "ends a backward pass",
        }[event].format(*names[number : number + 1])
        return UsageError(
            f"The ranks have taken different paths through a sharded model: this one {doing}, and "
            "another does not. Call the model, and backward, on every rank. Where ranks skip "
            "different blocks, compute the loss from the model's outputs, and checkpoint single "
            'blocks with use_reentrant=False. Or use strategy="ddp"'
        )


_running: "weakref.WeakSet[Sharding]" = weakref.WeakSet()


@functools.cache
def _redirect_backward_inputs() -> None:
    """`backward(inputs=parameters)` names the shards, but the graph holds the whole weights."""

    def add_wholes(roots: object, options: dict[str, Any], run: Run) -> None:
        if (inputs := options.get("inputs")) is not None:
            if isinstance(inputs, Iterator):
                inputs = options["inputs"] = list(inputs)
            named = leaves(inputs)
            units = [unit for each in _running for unit in [*each.units, *each.companions]]
            wholes = {id(s): w for u in units for s, w in zip(u.shards, u.wholes, strict=False)}
            if added := [wholes[id(tensor)] for tensor in named if id(tensor) in wholes]:
                options["inputs"] = named + added
        run()

    around_backward(add_wholes)


class _Tie(torch.autograd.Function):
    """The tensor unchanged, but a backward pass through it reaches the token too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, token: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.token_gradient = torch.empty_like(token)
        return tensor.detach()  # Unlike a view, this may be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.token_gradient


def _needs_all_ranks(unit: Unit) -> bool:
    inner = [each for each in unit.sharding.units if each is not unit]  # They get their own turn.
    layers = set(unit.module.modules())
    layers -= {layer for each in inner if each.module in layers for layer in each.module.modules()}
    return any(layer.training and is_synchronised(layer) for layer in layers)


@contextmanager
def _grad_mode(enabled: bool) -> Iterator[None]:
    # FSDP keeps what it allocates, which would be useless for training if made in inference mode.
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield


def _steps() -> int:
    return updates.total


def is_recomputing() -> bool:
    return available(Feature.BACKWARD_CALLBACK) and in_backward()


def _base(tensor: Tensor) -> Tensor:
    base = base_of(tensor) if available(Feature.VIEW_BASE) else None
    return tensor if base is None else base


def _is_weight(tensor: Tensor) -> bool:
    """Whether it may be a parameter, or a view of one."""
    base = _base(tensor)
    return isinstance(base, nn.Parameter) or (base is tensor and may_be_view(tensor))
