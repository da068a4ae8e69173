"""What this rank's optimizers hold and do. Nothing here communicates: one rank alone may step."""

import functools
import gc
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchcrew.models.consistency import findings
from torchcrew.models.consistency.comparison import checksum, is_readable
from torchcrew.runtime.identity import is_main

if TYPE_CHECKING:
    from torchcrew.models.consistency.monitor import ModelMonitor

_STEPS_IN_A_ROW = 3  # So that a skipped or an extra one says nothing.

monitors: "weakref.WeakKeyDictionary[nn.Module, ModelMonitor]" = weakref.WeakKeyDictionary()
records: "weakref.WeakKeyDictionary[Optimizer, OptimizerRecord]" = weakref.WeakKeyDictionary()


class OptimizerRecord:
    """One optimizer's parameters, by the wrapped model that they are in, and its recent steps."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.kind = type(optimizer).__name__
        self.parameters: list[Tensor] = []
        self.trains: list[ModelMonitor] = []
        self.outside: dict[int, Tensor] = {}  # In no wrapped model. These three go by id.
        self.starts: dict[int, Tensor] = {}
        self.coupled: set[int] = set()  # Trained together with a wrapped model.
        self.is_own = False  # The user has been told that the ranks' differ.
        self._had_gradients = False
        self._reductions = self._idle = self._unreduced = 0

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if sum(len(group["params"]) for group in optimizer.param_groups) != len(self.parameters):
            self._sort([p for group in optimizer.param_groups for p in group["params"]])
        everyone = list(monitors.values())
        for monitor in everyone:
            monitor.note_step(optimizer, holds_it=monitor in self.trains)
        before, self._reductions = self._reductions, sum(m.reductions.count for m in everyone)
        if has_closure or any(monitor.may_differ() for monitor in self.trains):
            self._had_gradients = True
        elif self._reductions != before:
            self._unreduced = 0
            self._had_gradients = self._had_gradients or self._has_gradients()
            self._idle += not self._had_gradients and any(p.requires_grad for p in self.parameters)
            if self._idle == _STEPS_IN_A_ROW:
                self._idle += 1
                self._report_idle(everyone)
        elif self.trains and self._has_gradients():
            self._unreduced += 1
            if self._unreduced == _STEPS_IN_A_ROW:
                self._report_unreduced()

    def couple(self, parameter: Tensor) -> None:
        self.coupled.add(id(parameter))

    def _sort(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        owners = {id(p): each for model, each in monitors.items() for p in model.parameters()}
        self.trains = list(dict.fromkeys(owners[id(p)] for p in parameters if id(p) in owners))
        for monitor in self.trains:
            monitor.require_sharded(set(map(id, parameters)))
        self.outside = {id(p): p for p in parameters if id(p) not in owners and is_readable(p)}
        for key in self.outside.keys() - self.starts.keys():
            self.starts[key] = checksum(self.outside[key])
        if self.trains:
            self.coupled.update(self.outside)

    def _has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters)

    def _report_idle(self, everyone: list["ModelMonitor"]) -> None:
        text = findings.no_gradient(self.kind, names_of(self.parameters))
        is_alone = not any(record._had_gradients for record in records.values())
        shapes = {parameter.shape for parameter in self.parameters}
        # It is plainly meant for a model that gets gradients, and no optimizer trains anything.
        for monitor in (each for each in everyone if is_alone and each.reductions.count):
            if shapes <= {parameter.shape for parameter in monitor.parameters().values()}:
                raise findings.CheckFailed(text)
        if is_main():
            findings.warn(text)

    def _report_unreduced(self) -> None:
        is_known = all(monitor.is_bypassed for monitor in self.trains)
        for monitor in self.trains:
            monitor.note_bypass()
        if is_main() and not is_known:
            names = names_of(p for p in self.parameters if p.grad is not None)
            findings.warn(findings.no_reduction(self.kind, names))


def coupled_starts(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The first checksums of those that ought to be shared, if they began equal.

    A bare tensor is as often an input that is being optimised, such as an adversarial one.
    """
    starts = {key: each.starts[key] for each in records.values() for key in each.coupled}
    shared = {n: p for n, p in parameters.items() if isinstance(p, nn.Parameter)}
    return {name: starts[id(p)] for name, p in shared.items() if id(p) in starts}


def names_of(parameters: Iterable[Tensor]) -> list[str]:
    """A parameter does not know its name, so this searches all modules. It is for messages."""
    wanted = {id(p): f"a parameter of shape {tuple(p.shape)}" for p in parameters}
    paths: dict[int, str] = {}
    for module in (each for each in gc.get_objects() if issubclass(type(each), nn.Module)):
        for name, parameter in module.named_parameters() if hasattr(module, "training") else ():
            is_better = id(parameter) in wanted and len(name) > len(paths.get(id(parameter), ""))
            if is_better and not isinstance(module, nn.parallel.DistributedDataParallel):
                paths[id(parameter)] = name
                wanted[id(parameter)] = f"{type(module).__name__}.{name}"
    return list(wanted.values())


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not monitors:
        return
    if (record := records.get(optimizer)) is None:
        record = records[optimizer] = OptimizerRecord(optimizer)
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    record.before_step(optimizer, has_closure)
