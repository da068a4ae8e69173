"""Checking what is about to be saved."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchcrew.models.consistency import findings
from torchcrew.models.consistency.comparison import Difference, Part, compare, with_nan
from torchcrew.models.consistency.findings import CheckFailed, differ
from torchcrew.models.consistency.optimizers import coupled_starts, monitors, records
from torchcrew.models.wrapped import bare_name
from torchcrew.runtime import updates
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.identity import get_rank, get_world_size, is_main

_WHEN = "in the state that was just saved"


def find_nan(state: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[int, list[str]]:
    """Collective. The names of the parameters that hold a NaN, on each rank."""
    parameters = {name: p for name, p in _parameters_in(state).values() if name not in ignored}
    return _gather(with_nan(parameters))


def frozen_with_nan(state: Mapping[str, Any]) -> list[str]:
    """Before training, these are placeholders of the script's own."""
    return with_nan({name: p for name, p in _parameters_in(state).values() if not p.requires_grad})


def nan_fault(state: Mapping[str, Any], nan: Mapping[int, list[str]]) -> CheckFailed | None:
    """Collective. The error, if training has made the NaN. A script may mean one of its own."""
    used = [each for each in state.values() if isinstance(each, Optimizer) and each.state]
    groups = (group for optimizer in [*updates.counts, *used] for group in optimizer.param_groups)
    stepped = {id(parameter) for group in groups for parameter in group["params"]}
    trained = {name for key, (name, _) in _parameters_in(state).items() if key in stepped}
    is_fault = any(all_gather(not trained.isdisjoint(nan[get_rank()])))
    return findings.nan(nan, _WHEN) if is_fault and findings.are_checks_on() else None


def find_fault(state: Mapping[str, Any]) -> CheckFailed | None:
    """Collective. Give any warning, and return the error to raise once `state` is written."""
    if not findings.are_checks_on() or get_world_size() == 1:
        return None
    parameters = _parameters_in(state)
    parts, watched = [], {}
    for model, monitor in list(monitors.items()):
        if held := [parameters.pop(id(p)) for p in model.parameters() if id(p) in parameters]:
            monitor.reductions.catch_up()
            label = f"{held[0][0]} {monitor.first_rank}"
            watched[label] = monitor
            parts += [Part(label, monitor.weights()), Part(f"{label} buffers", monitor.buffers())]
    outside = dict(parameters.values())
    parts.append(Part("outside", outside, coupled_starts(outside)))
    note = {label: monitor.state() for label, monitor in watched.items()}
    differences, notes = compare(parts, note, _gather)
    faults = []
    for label, monitor in watched.items():
        states = {rank: each[label] for rank, each in notes.items() if label in each}
        found = differences.get(label), differences.get(f"{label} buffers")
        faults.append(monitor.judge(*found, states, _WHEN))
    if "outside" in differences:
        faults.append(_judge_outside(differences["outside"], outside))
    # Ranks in different groups have judged different models.
    own = next(filter(None, faults), None)
    return next(filter(None, all_gather(own)), None) if differences else own


def _parameters_in(state: Mapping[str, Any]) -> dict[int, tuple[str, Tensor]]:
    """Each parameter of the models and optimizers, with its name, by id."""
    found: dict[int, tuple[str, Tensor]] = {}
    for owner, model in state.items():
        for name, parameter in model.named_parameters() if isinstance(model, nn.Module) else ():
            found.setdefault(id(parameter), (f"{owner}.{bare_name(model, name)}", parameter))
    for owner, optimizer in state.items():
        groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else ()
        for index, parameter in enumerate(p for group in groups for p in group["params"]):
            found.setdefault(id(parameter), (f"parameter {index} of {owner}", parameter))
    return found


def _judge_outside(found: Difference, parameters: Mapping[str, Tensor]) -> CheckFailed | None:
    far = found.beyond_rounding()
    if shared := [name for name in far if found.gaps[name].began_equal]:
        return findings.unreduced(differ(shared, found.ranks), _WHEN)
    told = {key for record in records.values() if record.is_own for key in record.outside}
    if is_main() and (new := [name for name in far if id(parameters.get(name)) not in told]):
        _warn_once(findings.own_parameters(differ(new, found.ranks)))
    return None


def _gather(value: Any) -> dict[int, Any]:
    return dict(enumerate(all_gather(value)))


_warn_once = functools.cache(findings.warn)
