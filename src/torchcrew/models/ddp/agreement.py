"""Check that every rank brings the same, usable model, and fail on all of them if not."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchcrew.errors import UsageError
from torchcrew.models.ddp import groups
from torchcrew.models.ddp.choices import Choices
from torchcrew.models.ddp.unused import name_some
from torchcrew.models.wrapped import bare_name, require_module
from torchcrew.runtime.groups import backends
from torchcrew.text import rank_list

Facts = dict[str, str]


def managed_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """All but those that the module asks DDP to ignore. Frozen ones are among them."""
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    return {name: value for name, value in module.named_parameters() if name not in ignored}


def check_module(
    module: nn.Module, options: Mapping[str, Any], group: dist.ProcessGroup | None
) -> None:
    """Raise for what this rank can see by itself."""
    require_module(module, "DistributedDataParallel")
    kind, parameters = type(module).__name__, managed_parameters(module)
    if lazy := [name for name, parameter in parameters.items() if is_lazy(parameter)]:
        raise UsageError(
            f"These lazy parameters have no shape yet: {name_some(lazy)}. "
            "Run one batch through the model before wrapping it"
        )
    if not any(parameter.requires_grad for parameter in parameters.values()):
        why = f"all {len(parameters)} are frozen" if parameters else "it has none at all"
        raise UsageError(
            f"{kind} has no trainable parameter ({why}), so there is nothing to reduce. "
            "Unfreeze one, or use the model unwrapped"
        )
    _check_devices(parameters, options.get("device_ids"), group)


def _check_devices(
    parameters: Mapping[str, Tensor], device_ids: Any, group: dist.ProcessGroup | None
) -> None:
    examples = {p.device.type: f"{name} is on {p.device}" for name, p in parameters.items()}
    where = ", and ".join(examples.values())
    remedy = "Move the model with .to(torchcrew.get_device()) before wrapping it"
    if "meta" in examples:
        raise UsageError(
            f"{examples['meta']}, which holds no values. Give the model memory with "
            ".to_empty(device=torchcrew.get_device()), and initialise it before wrapping it"
        )
    if len(examples) > 1:
        raise UsageError(f"The model is on several kinds of device: {where}. {remedy}")
    if group is not None and not examples.keys() <= backends(group).keys():
        served = dist.get_backend_config(group)
        raise UsageError(f"{where}, but the process group serves {served}. {remedy}")
    devices = {parameter.device for parameter in parameters.values()}
    if device_ids and not _names_only(devices, device_ids):
        raise UsageError(f"device_ids={device_ids!r}, but {where}. {remedy}, or omit device_ids")


def _names_only(devices: set[torch.device], device_ids: Any) -> bool:
    device, *others = devices
    if others or len(device_ids) > 1 or device.type == "cpu":
        return False
    wanted = device_ids[0]
    return (wanted if isinstance(wanted, int) else torch.device(wanted).index) in (
        device.index,
        None,
    )


def facts_about(module: nn.Module, options: Mapping[str, Any], choices: Choices) -> Facts:
    """Everything that must be equal on all ranks, in words."""
    facts = {
        "the setting for bucket sizes": f"{choices.limits} bytes",
        "the setting bucket_config": "given" if choices.has_bucket_config else "left out",
        "the setting shared_memory": "on" if choices.wants_shared_memory else "off",
    }
    for flag in ("find_unused_parameters", "static_graph"):
        facts[f"the setting {flag}"] = str(bool(options.get(flag)))
    for name, parameter in managed_parameters(module).items():
        frozen = "" if parameter.requires_grad else "frozen "
        facts[f"parameter {bare_name(module, name)}"] = frozen + _describe(parameter)
    if options.get("broadcast_buffers") is not False:
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        for name, buffer in module.named_buffers():
            if name not in ignored and not is_lazy(buffer):
                facts[f"buffer {bare_name(module, name)}"] = _describe(buffer)
    return facts


def _describe(tensor: Tensor) -> str:
    is_plain = tensor.layout != torch.strided or tensor.is_contiguous()
    strides = "" if is_plain else f" with strides {tensor.stride()}"
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}{strides} on {tensor.device.type}"


def agree(group: dist.ProcessGroup | None, ours: Facts | UsageError) -> None:
    """Collective. Raise on every rank if any has an error, or if their facts differ."""
    plain = str(ours) if isinstance(ours, UsageError) else ours
    everyone = None if group is None else groups.gather_unless_equal(group, plain)
    if everyone is None:
        if isinstance(ours, UsageError):
            raise ours
        return
    if errors := {rank: said for rank, said in everyone.items() if isinstance(said, str)}:
        first = next(iter(errors.values()))
        ranks = rank_list(rank for rank, said in errors.items() if said == first)
        raise UsageError(f"On {ranks}: {first}")
    raise UsageError(
        f"The ranks' models differ: {_difference(everyone)}. "
        "Build the same model, with the same settings, on every rank"
    )


def _difference(everyone: dict[int, Facts]) -> str:
    subjects = dict.fromkeys(subject for facts in everyone.values() for subject in facts)
    for subject in subjects:
        values = {rank: facts.get(subject, "missing") for rank, facts in everyone.items()}
        if len(set(values.values())) > 1:
            return f"{subject} is {_by_rank(values)}"
    rows = zip(*everyone.values(), strict=True)
    row = next(row for row in rows if len(set(row)) > 1)
    return f"one place in their order holds {_by_rank(dict(zip(everyone, row, strict=True)))}"


def _by_rank(values: dict[int, str]) -> str:
    ranks_of: dict[str, list[int]] = {}
    for rank, value in values.items():
        ranks_of.setdefault(value, []).append(rank)
    return ", but ".join(f"{value} on {rank_list(r)}" for value, r in ranks_of.items())
