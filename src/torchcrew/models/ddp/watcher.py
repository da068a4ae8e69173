"""Hooks that tell when backward begins and ends, and which gradients it produces."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from torchcrew.models.ddp.buckets import Roster
from torchcrew.models.ddp.timeline import Stamp, Timeline, stamp

# torch.compile must not trace our bookkeeping. Unlike torch.compiler.disable, this decorator
# does not import the compiler until the function is first called.
untraced = torch._disable_dynamo


class Route(Protocol):
    """A way for the gradients of a backward pass to reach the other ranks."""

    def arm(self) -> None:
        """A forward pass has ended, whose backward is to be reduced."""

    def gradient_ready(self, index: int) -> None:
        """Only called while the watcher watches gradients."""

    def backward_ended(self, final: bool) -> None:
        """Reduce the rest. Unless it is `final`, an enclosing backward pass goes on."""

    def settle(self) -> None:
        """A forward pass begins: raise if the last reduction was left half done."""


class Watcher:
    """Follows the backward passes of an iteration, and drives the route that is armed."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.device = roster.parameters[0].device
        self.route: Route | None = None
        self.running = False
        self.measuring = False
        self.iteration = 0
        self.iteration_open = False
        self.timeline = Timeline()
        self.used: set[int] | None = None  # None while only the gradients themselves can tell.
        self.accumulators = [accumulator_of(parameter) for parameter in roster.parameters]
        self._handles: list[RemovableHandle] = []
        self._from_output = False
        self._began: Stamp = None

    @property
    def sees_gradients(self) -> bool:
        return bool(self._handles)

    def now(self) -> Stamp:
        """None where nobody has asked for times and reading the clock is not free."""
        return stamp(self.device) if self.measuring or self.device.type == "cpu" else None

    def start_iteration(self) -> None:
        self.iteration += 1
        self.iteration_open = True
        self.used = set() if self._handles else None

    def reduced(self, waiting_since: Stamp, *, disarm: bool = True) -> None:
        """The iteration's gradients are averaged."""
        if disarm:
            self.route = None
        self.iteration_open = False
        if waiting_since is not None:
            self.timeline.waits.append((waiting_since, stamp(self.device)))

    def unused(self) -> list[int]:
        parameters = enumerate(self.roster.parameters)
        if self.used is None:
            return [index for index, parameter in parameters if parameter.grad is None]
        return [index for index, _ in parameters if index not in self.used]

    def watch_gradients(self) -> None:
        """Hook every parameter. Like torch's, these hooks run after the user's own."""
        if not self._handles:
            self._handles = [
                node.register_hook(partial(self._on_gradient, index))
                for index, node in enumerate(self.accumulators)
            ]

    def watch_output(self, output: object) -> None:
        """One hook on each output is enough to see backward begin."""
        found = False
        for tensor in _tensors_in(output):
            # A view loses its own node when it is changed in place, and its base does not.
            base = tensor._base
            node = (base is not None and base.grad_fn) or tensor.grad_fn
            if node is not None:
                node.register_prehook(self._on_output)
                found = True
        if not found:
            self.watch_gradients()

    def close(self) -> None:
        self.route = None
        for handle in self._handles:
            handle.remove()
        self._handles = []

    @untraced
    def _on_output(self, gradients: object) -> None:
        if not self.running:
            self._begin()
        self._from_output = True

    @untraced
    def _on_gradient(self, index: int, _: object, gradients: tuple[Tensor | None]) -> None:
        if not self.running:
            self._begin()
        if gradients[0] is not None and self.used is not None:
            self.used.add(index)
        if self.route is not None:
            self.route.gradient_ready(index)

    def _begin(self) -> None:
        self.running = True
        self._from_output = False
        self.timeline = Timeline()
        self._began = self.now()
        Variable._execution_engine.queue_callback(self._end)

    @untraced
    def _end(self) -> None:
        if not self.running:
            return
        self.running = False
        if self._began is not None:
            self.timeline.backward = (self._began, stamp(self.device))
        if self.route is not None:
            # A reentrant checkpoint runs a backward pass of its own within a node of the real one.
            self.route.backward_ended(
                self._from_output or torch._C._current_autograd_node() is None
            )


def accumulator_of(parameter: Tensor) -> Node:
    """The node that stores the parameter's gradient. It only lives while someone holds it."""
    with torch.enable_grad():
        return get_gradient_edge(parameter).node


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
        return
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
