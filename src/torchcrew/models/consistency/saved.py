"""Checking what is about to be saved."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from torchcrew.models.consistency import findings
from torchcrew.models.consistency.comparison import Difference, Part, compare, with_inf, with_nan
from torchcrew.models.consistency.findings import CheckFailed, differ
from torchcrew.models.consistency.optimizers import coupled_starts, monitors, records
from torchcrew.models.wrapped import bare_name
from torchcrew.runtime import updates
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.identity import get_rank, get_world_size, is_main
from torchcrew.torch_private.layers import batchnorm_layers

_WHEN = "in the state that was just saved"


class Placeholders(NamedTuple):
    """The names of the tensors that the script has built with NaN or Inf, as masks have them."""

    with_nan: list[str]
    with_inf: list[str]


def placeholders_in(state: Mapping[str, Any]) -> Placeholders:
    """Call it before training."""
    parameters = dict(_parameters_in(state).values())
    frozen = {name: each for name, each in parameters.items() if not each.requires_grad}
    return Placeholders(with_nan(frozen), with_inf(parameters))


def find_nan(state: Mapping[str, Any], meant: Placeholders) -> dict[int, list[str]]:
    """Collective. The names of what training has left with NaN or Inf, on each rank."""
    tensors = dict(_parameters_in(state).values()) | dict(_running_values(state))
    nan = with_nan({name: each for name, each in tensors.items() if name not in meant.with_nan})
    inf = with_inf({name: each for name, each in tensors.items() if name not in meant.with_inf})
    return _gather([*nan, *inf])


def _running_values(state: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """The optimizers' moments and BatchNorm's statistics, which never recover from an overflow."""
    parameters = _parameters_in(state)
    for owner, value in state.items():
        for parameter, own in value.state.items() if isinstance(value, Optimizer) else ():
            for key, tensor in own.items() if isinstance(own, dict) else ():
                if id(parameter) in parameters and isinstance(tensor, Tensor) and tensor.dim():
                    yield f"{owner}'s {key} of {parameters[id(parameter)][0]}", tensor
        if isinstance(value, nn.Module):
            statistics = {id(b) for layer in batchnorm_layers(value) for b in layer.buffers(False)}
            for name, buffer in value.named_buffers():
                if id(buffer) in statistics:
                    yield f"{owner}.{bare_name(value, name)}", buffer


def nan_fault(state: Mapping[str, Any], nan: Mapping[int, list[str]]) -> CheckFailed | None:
    """Collective. The error, if training has made the NaN. A script may mean one of its own."""
    used = [each for each in state.values() if isinstance(each, Optimizer) and each.state]
    groups = (group for optimizer in [*updates.counts, *used] for group in optimizer.param_groups)
    stepped = {id(parameter) for group in groups for parameter in group["params"]}
    trained = dict(named for key, named in _parameters_in(state).items() if key in stepped)
    nan = _gather(with_nan({name: trained[name] for name in nan[get_rank()] if name in trained}))
    return findings.nan(nan, _WHEN) if findings.are_checks_on() else None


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
            parts.append(Part(label, monitor.weights()))
    outside = dict(parameters.values())
    parts.append(Part("outside", outside, coupled_starts(outside)))
    note = {label: monitor.state() for label, monitor in watched.items()}
    differences, notes = compare(parts, note, _gather)
    faults = []
    for label, monitor in watched.items():
        states = {rank: each[label] for rank, each in notes.items() if label in each}
        faults.append(monitor.judge(differences.get(label), states, _WHEN))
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
