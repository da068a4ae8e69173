"""Following a backward pass: when it runs, what it leaves out, and where its time goes."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from torchcrew.errors import PeerLost, TorchcrewError
from torchcrew.models.ddp.buckets import ParameterTable
from torchcrew.models.reductions import Reductions
from torchcrew.runtime.nested import leaves
from torchcrew.text import rank_list, some
from torchcrew.torch_private.autograd import after_backward, base_of, in_backward, untraced

Stamp = Any  # Seconds on the CPU, and an event of the current stream on an accelerator.
Span = tuple[Stamp, Stamp]

_POLL_SECONDS = 0.0005
_NAMES_SHOWN = 20
_REMEDY = (
    "Pass find_unused_parameters=True, freeze them, or use them in the loss. If their layer was "
    "replaced after wrapping, call the model's register_gradient_hooks(). If another "
    "backward() is to reach them before the next forward, pass "
    "overlap_config=OverlapConfig(detect_unused_parameters=False)"
)
_REMEDY_IF_TOLERANT = (
    "With static_graph=True, every step must use the same parameters. With "
    "find_unused_parameters=True, compute the loss from tensors that forward returns"
)


def stamp(device: torch.device) -> Stamp:
    """The moment at which `device` finishes the work that has been queued so far."""
    if device.type == "cpu":
        return time.perf_counter()
    event = torch.get_device_module(device).Event(enable_timing=True)
    event.record()
    return event


class Timeline:
    """The spans of time of one backward pass and its reductions, which are added up on demand."""

    def __init__(self) -> None:
        self.backward: Span | None = None
        self.pauses: list[Span] = []  # Backward stood still for a comm hook.
        self.waits: list[Span] = []  # The training loop waited, after backward.
        self.works: list[Span] | None = []  # None where they could not be seen.

    def summary(self) -> dict[str, float | None]:
        """Milliseconds, and the share of the communication that backward hid."""
        backward = communication = exposed = ratio = None
        if self.backward:
            backward = _covered([self.backward, *self.pauses]) - _covered(self.pauses)
        if self.waits:
            exposed = _covered(self.pauses + self.waits)
            if self.works is not None:
                communication = _covered(self.pauses + self.waits + self.works)
                ratio = max(0.0, 1 - exposed / communication) if communication else None
        return {
            "backward_ms": backward,
            "communication_ms": communication,
            "exposed_communication_ms": exposed,
            "overlap_ratio": ratio,
        }


def _covered(spans: list[Span]) -> float:
    """The milliseconds that lie in at least one of `spans`."""
    if not spans:
        return 0.0
    origin = spans[0][0]
    return _union((_since(origin, start), _since(origin, end)) for start, end in spans)


def _since(origin: Stamp, moment: Stamp) -> float:
    if isinstance(moment, float):
        return float(moment - origin) * 1000
    origin.synchronize()
    moment.synchronize()
    return float(origin.elapsed_time(moment))


def _union(spans: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


class Work:
    """Handle for an asynchronous all-reduce."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._future: torch.futures.Future[Any] | None = None
        self._start = self._end = stamp(device)
        self.error: Exception | None = None
        self.completed = threading.Event()
        self.is_awaited = False

    @property
    def span(self) -> Span:
        return self._start, self._end

    def begin(self) -> None:
        """Start its clock now, so that time spent in a queue does not count."""
        self._start = stamp(self._device)

    def complete(self, error: Exception | None = None) -> None:
        self._end = stamp(self._device)
        self.error = error
        self.completed.set()

    def follow(self, future: "torch.futures.Future[Any]") -> None:
        """Complete together with a process group's `future`."""
        self._future = future
        future.add_done_callback(lambda _: self.complete())

    def wait(self, timeout: float | None = None) -> None:
        """Raise what it raised. Without a `timeout`, an accelerator waits and the CPU does not."""
        self.is_awaited = True
        if timeout is not None and not self._arrives_within(timeout):
            raise PeerLost(
                f"Reducing gradients timed out after {timeout:g} s, the sync_timeout_secs of "
                "OverlapConfig: another rank is slow, or is not reducing the same gradients",
                timed_out=True,
            )
        if self._future is not None:
            self._future.wait()
        self.completed.wait()
        if self.error is not None:
            raise self.error

    def _arrives_within(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        if not self.completed.wait(timeout):
            return False
        # An accelerator's future is done as soon as its kernel is queued.
        while self._device.type != "cpu" and not self._end.query():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True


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
    """The hooks that follow an iteration's backward passes, and drive the route that is armed."""

    def __init__(self, table: ParameterTable, reductions: Reductions) -> None:
        self.table = table
        self.reductions = reductions
        self.device = table.parameters[0].device
        self.route: Route | None = None
        self.running = False
        self.measuring = False
        self.has_made_graph = False  # With create_graph=True. That graph leads past the outputs.
        self.iteration = 0
        self.reduced_steps = 0  # The backward passes that it has seen reduced.
        self.iteration_open = False
        self.timeline = Timeline()
        self.used: set[int] | None = None  # None while only the gradients themselves can tell.
        self.accumulators = [accumulator_of(parameter) for parameter in table.parameters]
        self._handles: list[RemovableHandle] = []
        self._from_output = False
        self._began: Stamp = None

    @property
    def sees_gradients(self) -> bool:
        return bool(self._handles)

    @property
    def is_below_output(self) -> bool:
        """Whether a backward pass is running that came through an output of the wrapper."""
        return self.running and self._from_output

    def now(self) -> Stamp:
        """None where nobody has asked for times and reading the clock is not free."""
        return stamp(self.device) if self.measuring or self.device.type == "cpu" else None

    def start_iteration(self) -> None:
        self.iteration += 1
        self.iteration_open = True
        self.used = set() if self._handles else None

    def skip_backward(self, reduces: bool) -> None:
        """Count a step whose backward pass no hook will follow, and forget the earlier one."""
        self.iteration += not self.iteration_open
        self.iteration_open = not reduces
        self.route = self.used = None
        self._unhook()
        if self.timeline.backward or self.timeline.waits:
            self.timeline = Timeline()

    def reduced(self, waiting_since: Stamp, *, disarm: bool = True) -> None:
        """The iteration's gradients are averaged."""
        if disarm:
            self.route = None
            self.reduced_steps += 1
        self.iteration_open = False
        if waiting_since is not None:
            self.timeline.waits.append((waiting_since, stamp(self.device)))
        self.reductions.add()

    def unused(self) -> list[int]:
        parameters = enumerate(self.table.parameters)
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
        for tensor in leaves(output):
            # A view loses its own node when it is changed in place, and its base does not.
            base = base_of(tensor)
            node = (base is not None and base.grad_fn) or tensor.grad_fn
            if node is not None:
                node.register_prehook(self._on_output)
                found = True
        if not found:
            self.watch_gradients()

    def close(self) -> None:
        self.route = None
        self.reductions.expect(None)
        self._unhook()

    def _unhook(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    @untraced
    def _on_output(self, gradients: object) -> None:
        if not self.running:
            self._begin()
        self._from_output = True
        self.has_made_graph |= torch.is_grad_enabled()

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
        after_backward(self._end)

    @untraced
    def _end(self) -> None:
        if not self.running:
            return
        self.running = False
        if self._began is not None:
            self.timeline.backward = (self._began, stamp(self.device))
        if self.route is not None:
            # A reentrant checkpoint runs a backward pass of its own within a node of the real one.
            self.route.backward_ended(self._from_output or not in_backward())


def accumulator_of(parameter: Tensor) -> Node:
    """The node that stores the parameter's gradient. It only lives while someone holds it."""
    with torch.enable_grad():
        return get_gradient_edge(parameter).node


class UnusedParameters(TorchcrewError, RuntimeError):
    """A backward pass left parameters out. torch raises its RuntimeError a step later."""


def unused_error(unused: Mapping[int, Sequence[str]], tolerant: bool = False) -> UnusedParameters:
    """Name each rank's `unused` parameters. A `tolerant` model already expects some."""
    ranks_of: dict[str, list[int]] = {}
    for rank, names in unused.items():
        if names:
            ranks_of.setdefault(name_some(names), []).append(rank)
    lists = "; ".join(f"{names} on {rank_list(ranks)}" for names, ranks in ranks_of.items())
    remedy = _REMEDY_IF_TOLERANT if tolerant else _REMEDY
    return UnusedParameters(f"Unused parameters got no gradient in backward: {lists}. {remedy}")


def name_some(names: Sequence[str]) -> str:
    return some(names, _NAMES_SHOWN)
