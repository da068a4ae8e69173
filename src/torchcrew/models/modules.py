"""Look into any module, and freeze parts of it. Wrapped or not, names are the bare model's.

A pattern matches whole dotted parts anywhere in a name: "bias", "encoder" and "layers.1" (which
leaves out "layers.10"). It may hold the wildcards *, ? and [...], or be a compiled regular
expression, which is searched for.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchcrew.errors import UsageError
from torchcrew.models.ddp.parallel import DistributedDataParallel
from torchcrew.models.wrapped import (
    bare_name,
    is_sharded,
    require_module,
    reshard,
    unwrap,
    whole_of,
)

__all__ = [
    "check_training_readiness",
    "clone_parameters",
    "diagnose",
    "freeze",
    "module_info",
    "parameter_names_matching",
    "parameters_by_type",
    "unfreeze",
]

Pattern = str | re.Pattern[str]


@dataclass(frozen=True)
class ModuleInfo:
    """A module's sizes. Counts are of elements: tied weights once, and sharded ones in full."""

    name: str
    mode: str  # "train" or "eval"
    total_parameters: int
    trainable_parameters: int
    frozen_parameters: int
    parameter_bytes: int
    buffer_bytes: int
    children: dict[str, "ModuleInfo"] = field(repr=False)


@dataclass(frozen=True)
class Finding:
    """One fault, such as Finding("fc.weight", "gradient", "exploding")."""

    name: str
    part: str  # "weight", "gradient" or "buffer"
    fault: str  # "non-finite", "dead" or "exploding"

    def __str__(self) -> str:
        return f"{self.name}: {self.fault} {self.part}"


@dataclass(frozen=True)
class Readiness:
    """A verdict that is true without `problems`. Each is a sentence with its remedy."""

    problems: list[str]

    def __bool__(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        return "\n".join(self.problems) or "The model is ready to train"


def module_info(module: nn.Module) -> ModuleInfo:
    """The class name, mode, parameter counts and bytes of `module`, and those of its children."""
    require_module(module, "module_info")
    bare = unwrap(module)
    parameters = [parameter for parameter in bare.parameters() if not is_lazy(parameter)]
    buffers = [buffer for buffer in bare.buffers() if not is_lazy(buffer)]
    total = sum(parameter.numel() for parameter in parameters)
    trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    return ModuleInfo(
        name=type(bare).__name__.removeprefix("FSDP" if is_sharded(bare) else ""),
        mode="train" if bare.training else "eval",
        total_parameters=total,
        trainable_parameters=trainable,
        frozen_parameters=total - trainable,
        parameter_bytes=sum(tensor.numel() * tensor.element_size() for tensor in parameters),
        buffer_bytes=sum(tensor.numel() * tensor.element_size() for tensor in buffers),
        children={name: module_info(child) for name, child in bare.named_children()},
    )


def diagnose(module: nn.Module, *, exploding_above: float = 1e3) -> list[Finding]:
    """The weights and gradients that look wrong. The list is empty for a healthy model.

    A tensor is "non-finite" with a NaN or an infinity, "exploding" with a magnitude above
    `exploding_above`, and "dead" if it is all zeros. Vectors of weights are never called dead,
    since biases start that way. Buffers are checked for NaNs. Under FSDP, call it on every rank.
    """
    if not (isinstance(exploding_above, int | float) and exploding_above > 0):
        raise UsageError(f"exploding_above={exploding_above!r}: it must be above 0, such as 1000")
    findings = []
    for name, parameter in _parameters(module, "diagnose").items():
        for part, tensor in (("weight", parameter), ("gradient", parameter.grad)):
            fault = _fault_of(tensor, exploding_above)
            if fault and not (fault == "dead" and part == "weight" and parameter.dim() < 2):
                findings.append(Finding(name, part, fault))
    for name, buffer in module.named_buffers():
        # Masks hold infinities on purpose.
        if (values := _values(buffer)) is not None and values.isnan().any():
            findings.append(Finding(bare_name(module, name), "buffer", "non-finite"))
    return findings


def _fault_of(tensor: Tensor | None, limit: float) -> str | None:
    if tensor is None or (values := _values(tensor)) is None:
        return None
    if not values.isfinite().all():
        return "non-finite"
    if not (values.is_floating_point() or values.is_complex()):
        return None
    if not values.any():
        return "dead"
    return "exploding" if values.abs().max().item() > limit else None


def _values(tensor: Tensor) -> Tensor | None:
    """All the stored values, if there can be any."""
    if is_lazy(tensor) or tensor.is_meta or not tensor.numel():
        return None
    whole = whole_of(tensor)
    return whole.coalesce().values() if whole.is_sparse else whole


def check_training_readiness(module: nn.Module) -> Readiness:
    """Whether a training step can work. The result is falsy if not, and prints as the reasons.

    Under FSDP, call it on every rank.
    """
    parameters = _parameters(module, "check_training_readiness")
    return Readiness(list(_obstacles(module, parameters)))


def _obstacles(module: nn.Module, parameters: dict[str, nn.Parameter]) -> Iterator[str]:
    if not parameters:
        yield "The model has no parameters: keep layers in nn.ModuleList, not in a plain list"
    elif not any(parameter.requires_grad for parameter in parameters.values()):
        yield "Every parameter is frozen: call torchcrew.modules.unfreeze(model)"
    if not unwrap(module).training:
        yield "The model is in eval mode: call model.train()"
    if not torch.is_grad_enabled():
        yield "Gradients are switched off: leave torch.no_grad() or torch.inference_mode()"
    if lazy := [name for name, parameter in parameters.items() if is_lazy(parameter)]:
        yield f"No shape yet in {', '.join(lazy)}: run one batch through the model"
    if empty := [name for name, parameter in parameters.items() if parameter.is_meta]:
        yield f"No memory yet for {', '.join(empty)}: call model.to_empty(), then initialise it"
    devices = {p.device.type: f"{name} is on {p.device}" for name, p in parameters.items()}
    if len(devices.keys() - {"meta"}) > 1:
        yield f"{', and '.join(devices.values())}: call model.to(torchcrew.get_device())"
    faults = [f for f in diagnose(module) if f.fault == "non-finite" and f.part != "gradient"]
    if faults:
        names = ", ".join(finding.name for finding in faults)
        yield f"Non-finite values in {names}: initialise them again, or restore a checkpoint"


def freeze(module: nn.Module, *patterns: Pattern) -> list[str]:
    """Stop training the parameters that match any pattern, or all. Returns their names.

    Their gradients are dropped, so that an optimizer leaves them alone. On a wrapped model,
    call it on every rank.
    """
    return _set_trainable(module, patterns, False, "freeze")


def unfreeze(module: nn.Module, *patterns: Pattern) -> list[str]:
    """Train the parameters that match any pattern, or all. Returns their names.

    The optimizer must hold them too. On a wrapped model, call it on every rank.
    """
    return _set_trainable(module, patterns, True, "unfreeze")


def _set_trainable(
    module: nn.Module, patterns: tuple[Pattern, ...], trainable: bool, caller: str
) -> list[str]:
    everything = _parameters(module, caller)
    matched: set[str] = set()
    for pattern in patterns:
        if not (names := parameter_names_matching(module, pattern)):
            raise UsageError(
                f"{caller}: no parameter matches {pattern!r}. A pattern matches whole dotted parts "
                f"of names such as {', '.join(list(everything)[:4])}, and * stands for any text"
            )
        matched.update(names)
    chosen = {
        name: parameter
        for name, parameter in everything.items()
        if (name in matched or not patterns)
        and (parameter.is_floating_point() or parameter.is_complex())
    }
    changed = [parameter for parameter in chosen.values() if parameter.requires_grad != trainable]
    _require_changeable(module, changed, caller)
    for parameter in changed:
        parameter.requires_grad = trainable
        parameter.grad = None
    return list(chosen)


def _require_changeable(module: nn.Module, changed: list[nn.Parameter], caller: str) -> None:
    """torch's DDP goes on with the parameters that were trainable at the start."""
    identities = set(map(id, changed))
    for wrapper in module.modules():
        is_torchs = isinstance(wrapper, nn.parallel.DistributedDataParallel)
        if not is_torchs or isinstance(wrapper, DistributedDataParallel):
            continue
        if any(id(parameter) in identities for parameter in wrapper.parameters()):
            raise UsageError(
                f"torch's DistributedDataParallel would not follow this change: call {caller}() "
                "before wrapping, or wrap with torchcrew.wrap_model"
            )


def parameter_names_matching(module: nn.Module, pattern: Pattern) -> list[str]:
    """The names of the parameters that match. A tied weight matches by any of its names."""
    parameters = _parameters(module, "parameter_names_matching")
    if not isinstance(pattern, str | re.Pattern):
        raise UsageError(f'A pattern is a string such as "*.bias", or a regex, not {pattern!r}')
    matched = {
        id(parameter)
        for name, parameter in module.named_parameters(remove_duplicate=False)
        if _matches(bare_name(module, name), pattern)
    }
    return [name for name, parameter in parameters.items() if id(parameter) in matched]


def _matches(name: str, pattern: Pattern) -> bool:
    if isinstance(pattern, str):
        return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")
    return pattern.search(name) is not None


@overload
def parameters_by_type(module: nn.Module) -> dict[str, dict[str, nn.Parameter]]: ...
@overload
def parameters_by_type(module: nn.Module, kind: type | str) -> dict[str, nn.Parameter]: ...
def parameters_by_type(module: nn.Module, kind: type | str | None = None) -> dict[str, Any]:
    """The parameters of one `kind`, by name. Without a kind, all, under their layer's class.

    A kind is a layer's class (nn.LayerNorm), its name ("LayerNorm"), or a role ("bias").
    """
    parameters = _parameters(module, "parameters_by_type")
    if not isinstance(kind, type | str | None):
        raise UsageError(f'A kind is a class, or a string such as "Linear" or "bias", not {kind!r}')
    name_of = {id(parameter): name for name, parameter in parameters.items()}
    found: dict[str, Any] = {}
    for layer in module.modules():
        # A script's own FSDP puts a class in front of the layer's.
        classes = [c for c in type(layer).__mro__ if not c.__name__.startswith("FSDP")]
        is_of_kind = any(kind in (c, c.__name__) for c in classes)
        for role, parameter in layer.named_parameters(recurse=is_of_kind):
            if kind is None:
                found.setdefault(classes[0].__name__, {})[name_of[id(parameter)]] = parameter
            elif is_of_kind or kind == role:
                found[name_of[id(parameter)]] = parameter
    return found


def clone_parameters(module: nn.Module) -> dict[str, Tensor]:
    """A detached copy of each parameter, by name. Under FSDP, call it on every rank."""
    parameters = _parameters(module, "clone_parameters")
    return {name: whole_of(parameter).clone() for name, parameter in parameters.items()}


def _parameters(module: nn.Module, caller: str) -> dict[str, nn.Parameter]:
    require_module(module, caller)
    reshard(module)
    return {bare_name(module, name): parameter for name, parameter in module.named_parameters()}
