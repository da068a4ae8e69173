"""Checks that the ranks have built the same model, and one that DDP can hold."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchcrew.errors import UsageError
from torchcrew.models.ddp.config import Choices
from torchcrew.models.ddp.watcher import name_some
from torchcrew.models.reductions import can_train
from torchcrew.models.wrapped import bare_name, require_module
from torchcrew.runtime.groups import backends
from torchcrew.runtime.objects import gather_by_rank
from torchcrew.text import grouped, rank_list
from torchcrew.torch_private.features import Feature, lacking
from torchcrew.torch_private.layers import ignored_by_ddp

Facts = dict[str, str]

_FEATURES = (Feature.REDUCER_CONTROL, Feature.BACKWARD_CALLBACK, Feature.VIEW_BASE)


def gather_unless_equal(group: dist.ProcessGroup, value: Any) -> dict[int, Any] | None:
    """None if all members have one `value`, in which case only its digest travels."""
    digest = hashlib.sha256(repr(value).encode()).digest()
    return (
        None
        if set(gather_by_rank(group, digest).values()) == {digest}
        else gather_by_rank(group, value)
    )


def torch_shortfall() -> str | None:
    """Why this rank's torch cannot carry our DistributedDataParallel, or None if it can."""
    names = [name for feature in _FEATURES for name in lacking(feature)]
    return f"torch {torch.__version__} lacks {names[0]}" if names else None


def check_torch() -> None:
    if shortfall := torch_shortfall():
        raise UsageError(
            f"{shortfall}, which torchcrew's DistributedDataParallel needs. Use wrap_model, which "
            "then takes torch's own class, or upgrade torchcrew"
        )


def managed_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """All but those that the module asks DDP to ignore. Frozen ones are among them."""
    ignored = ignored_by_ddp(module)
    return {name: value for name, value in module.named_parameters() if name not in ignored}


def check_module(
    module: nn.Module, options: Mapping[str, Any], group: dist.ProcessGroup | None
) -> None:
    """Raise for what this rank can see by itself."""
    check_torch()
    require_module(module, "DistributedDataParallel")
    kind, parameters = type(module).__name__, managed_parameters(module)
    if lazy := [name for name, parameter in parameters.items() if is_lazy(parameter)]:
        raise UsageError(
            f"These lazy parameters have no shape yet: {name_some(lazy)}. "
            "Run one batch through the model before wrapping it"
        )
    if not any(map(can_train, parameters.values())):
        raise UsageError(
            f"{kind} has no trainable parameter, nor one that could be unfrozen, so there is "
            "nothing to reduce. Use the model unwrapped"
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
        ignored = ignored_by_ddp(module)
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
    everyone = None if group is None else gather_unless_equal(group, plain)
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
    groups = grouped(values, values.__getitem__)
    return ", but ".join(f"{values[ranks[0]]} on {rank_list(ranks)}" for ranks in groups)
