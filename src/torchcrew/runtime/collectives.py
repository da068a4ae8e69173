"""Collectives that take tensors, numbers or objects, and return their result.

Each begins with one small exchange on the CPU. That carries numbers and small objects whole, and
for tensors their shapes, so ranks that disagree get an error instead of a hang or an abort.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from torchcrew.errors import UsageError
from torchcrew.runtime import activity
from torchcrew.runtime.devices import get_device
from torchcrew.runtime.groups import backends, cpu_group, world
from torchcrew.runtime.identity import get_rank, get_world_size, is_distributed
from torchcrew.runtime.nested import is_plain_dense, leaves, map_leaves
from torchcrew.runtime.objects import broadcast_object, gather_objects
from torchcrew.runtime.shares import current_share

T = TypeVar("T")

_OPS = ("sum", "mean", "min", "max")
# Every backend reduces these. The other types are widened first.
_REDUCIBLE = (torch.int32, torch.int64, torch.float32, torch.float64)


def barrier() -> None:
    """Wait until every rank has called it. It does not wait for the device: see `synchronize`."""
    if is_distributed():
        # dist.barrier() would go through the accelerator's backend, on a device that it guesses.
        group = cpu_group()
        if (config := backends(group)).get("cuda") == "nccl" or "xpu" in config:
            dist.all_reduce(torch.zeros(1, device="cpu"), group=group)
        else:
            dist.barrier(group)


def broadcast(value: T, src: int = 0) -> T:
    """Return rank `src`'s value on every rank. The others may pass anything, such as None.

    A tensor arrives on the CPU if it was there, and otherwise on the receiver's own device.
    """
    size = get_world_size()
    if isinstance(src, bool) or not isinstance(src, int) or not 0 <= src < size:
        raise UsageError(f"src={src!r} is not a rank: use a number from 0 to {size - 1}")
    if size == 1:
        return value
    sending = get_rank() == src
    header = _describe(value) if sending and is_plain_dense(value) else None
    header = _exchange(f"broadcast(src={src})", header)[src]
    if header is None:
        return cast(T, broadcast_object(value, src))
    tensor = cast(torch.Tensor, value) if sending else header.empty()
    data = _as_bytes(tensor, header.route())
    if data.numel():
        dist.broadcast(data, src, group=_group_for(data))
    return value if sending else cast(T, header.rebuild(data))


def all_gather(value: T) -> list[T]:
    """Return every rank's value, in rank order. Tensors may differ in shape.

    Gradients flow back to each rank's part, so if one rank's loss uses the result, every rank's
    must. Detach a tensor first if you want none. A container of single numbers, such as a dict
    of losses, comes back detached.
    """
    if not is_distributed():
        return [cast(T, value.clone()) if isinstance(value, torch.Tensor) else value]
    own = _describe(value) if is_plain_dense(value) else value
    answers = _exchange("all_gather()", (own, *_needs_gradients(value)))
    values, needs, wishes = zip(*answers, strict=True)
    headers = [entry for entry in values if isinstance(entry, _Header)]
    parts: list[Any] = list(values)
    if len(headers) == len(values):
        parts = _gather_tensors(cast(torch.Tensor, value), headers)
    elif headers:  # Tensors on some ranks only, with None on the rest, say.
        parts = gather_objects(_detached(value))
    return _connected(value, parts, needs) if None not in needs and any(wishes) else parts


def all_reduce(value: T, op: str = "sum") -> T:
    """Return the "sum", "mean", "min" or "max" of every rank's value, leaving `value` unchanged.

    Tensors and arrays are reduced element by element, and dicts, lists and tuples item by item.
    The result carries no gradient.
    """
    if not isinstance(op, str) or op not in _OPS:
        raise UsageError(f'op={op!r} is unknown: use "sum", "mean", "min" or "max"')
    if not is_distributed():
        return cast(T, _reduce([value], op))
    values = _exchange(
        f'all_reduce(op="{op}")', _describe(value) if is_plain_dense(value) else value
    )
    headers = [entry for entry in values if isinstance(entry, _Header)]
    if not headers:
        if type(result := _reduce(values, op)) in (int, float):
            activity.reduced_numbers.append(result)
        return cast(T, result)
    if len(headers) < len(values) or len(set(headers)) > 1:  # Such as 0 on a rank with no data.
        return cast(T, _reduce(gather_objects(_detached(value)), op))
    return cast(T, _reduce_tensor(cast(torch.Tensor, value), headers[0], op))


@dataclass(frozen=True)
class _Header:
    """What a rank must know to receive a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    kind: str  # The device type.

    def size(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def home(self) -> torch.device:
        own = get_device()
        return own if self.kind == own.type else torch.device("cpu")

    def route(self) -> torch.device:
        """The device on which it travels."""
        carried = self.kind in backends(world())
        return self.home() if carried else torch.device("cpu")

    def empty(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.route())

    def rebuild(self, data: torch.Tensor) -> torch.Tensor:
        if not self.size():
            return self.empty().to(self.home())
        return data[: self.size()].view(self.dtype).reshape(self.shape).to(self.home())


def _describe(value: Any) -> _Header:
    return _Header(tuple(value.shape), value.dtype, value.device.type)


def _detached(value: T) -> T:
    return cast(T, value.detach().clone()) if isinstance(value, torch.Tensor) else value


def _needs_gradients(value: Any) -> tuple[list[int] | None, bool]:
    """Which of the value's tensors can take gradients, and whether any is more than a metric."""
    if not torch.is_grad_enabled():
        return None, False
    found = {
        place: tensor is value or tensor.numel() > 1
        for place, tensor in enumerate(leaves(value))
        if tensor.requires_grad
        and is_plain_dense(tensor)
        and (tensor is value or not tensor.is_leaf)
    }
    return list(found), any(found.values())


def _connected(value: Any, parts: list[Any], needs: Sequence[list[int]]) -> list[Any]:
    """The ranks' `parts`, with the tensors that need gradients tied to this rank's `value`."""
    tensors = [leaves(part) for part in parts]
    received = [[tensors[rank][place] for place in need] for rank, need in enumerate(needs)]
    own = [leaves(value)[place] for place in needs[get_rank()]]
    # With this, a rank that needs no gradient itself still hands on those of the others.
    anchor = torch.empty(0, requires_grad=True)
    outputs = iter(_Gathered.apply(received, anchor, *own))

    def connect(part: Any, need: list[int]) -> Any:
        places = itertools.count()
        return map_leaves(lambda tensor: next(outputs) if next(places) in need else tensor, part)

    return [connect(part, need) for part, need in zip(parts, needs, strict=True)]


class _Gathered(torch.autograd.Function):
    """Tensors from all ranks. A rank's own gets the sum of the gradients of its copies."""

    @staticmethod
    def forward(ctx: Any, received: list[list[torch.Tensor]], *own: torch.Tensor) -> Any:
        ctx.is_padded = current_share().padded
        ctx.first = sum(map(len, received[: get_rank()]))
        ctx.devices = [tensor.device for tensor in own[1:]]
        return tuple(tensor.detach() for part in received for tensor in part)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if ctx.is_padded:
            raise UsageError(
                "This loss uses the result of all_gather in a step with fewer samples than ranks, "
                "where some ranks hold only padding. Pass drop_last=True to the DataLoader"
            )
        flat = torch.cat([each.reshape(-1).to(gradients[0].device) for each in gradients])
        total = _reduce_across(flat, _describe(flat), "sum")
        sums = zip(gradients, total.split([each.numel() for each in gradients]), strict=True)
        own = zip(itertools.islice(sums, ctx.first, None), ctx.devices, strict=False)
        return None, None, *(s.view(like.shape).to(device, like.dtype) for (like, s), device in own)


def _exchange(call: str, value: Any) -> list[Any]:
    calls, values = zip(*gather_objects((call, value)), strict=True)
    for rank, other in enumerate(calls):
        if other != calls[0]:
            raise UsageError(
                f"rank 0 called {calls[0]} while rank {rank} called {other}: every rank must "
                "make the same collective calls, in the same order"
            )
    return list(values)


def _group_for(tensor: torch.Tensor) -> dist.ProcessGroup:
    return cpu_group() if tensor.is_cpu else world()


def _as_bytes(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Backends refuse some types, and all take bytes."""
    flat = tensor.detach().resolve_conj().resolve_neg().to(device).reshape(-1)
    if not flat.numel():
        return flat.new_empty(0, dtype=torch.uint8)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def _gather_tensors(tensor: torch.Tensor, headers: Sequence[_Header]) -> list[torch.Tensor]:
    alike = len({header.kind for header in headers}) == 1
    data = _as_bytes(tensor, headers[0].route() if alike else torch.device("cpu"))
    longest = max(header.size() for header in headers)
    if data.numel() < longest:
        data = torch.cat([data, data.new_zeros(longest - data.numel())])
    parts = [torch.empty_like(data) for _ in headers]
    if longest:
        dist.all_gather(parts, data, group=_group_for(data))
    return [header.rebuild(part) for header, part in zip(headers, parts, strict=True)]


def _reduce_tensor(tensor: torch.Tensor, header: _Header, op: str) -> torch.Tensor:
    if op in ("min", "max") and tensor.is_floating_point():
        # Backends drop a NaN or keep it, depending on the rank that holds it.
        both = torch.stack([tensor, tensor.isnan().to(tensor.dtype) * (1 if op == "max" else -1)])
        extreme, nans = _reduce_across(both, header, op).to(tensor.device, tensor.dtype)
        return torch.masked_fill(extreme, nans != 0, torch.nan)
    total = _reduce_across(tensor, header, op).to(tensor.device)
    return (total / get_world_size() if op == "mean" else total).to(_result_type(tensor, op))


def _reduce_across(tensor: torch.Tensor, header: _Header, op: str) -> torch.Tensor:
    wide = tensor.dtype
    if wide not in _REDUCIBLE and not tensor.is_complex():
        wide = torch.float32 if tensor.is_floating_point() else torch.int64
    data = tensor.detach().to(
        header.route(), wide, copy=True, memory_format=torch.contiguous_format
    )
    how = getattr(dist.ReduceOp, "SUM" if op == "mean" else op.upper())
    dist.all_reduce(data, how, group=_group_for(data))
    return data


def _result_type(tensor: torch.Tensor, op: str) -> torch.dtype:
    if tensor.is_floating_point() or tensor.is_complex() or op in ("min", "max"):
        return tensor.dtype
    if op == "mean":
        return torch.get_default_dtype()
    return tensor.dtype if tensor.dtype in _REDUCIBLE else torch.int64


def _reduce(values: Sequence[Any], op: str) -> Any:
    """Reduce values that are all at hand, in rank order, so every rank gets the same bits."""
    first = values[0]
    if any(isinstance(value, Mapping | list | tuple) for value in values):
        _check_alike("structure", [_structure(value) for value in values])
        if isinstance(first, Mapping):
            return {key: _reduce([value[key] for value in values], op) for key in first}
        items = [_reduce(column, op) for column in zip(*values, strict=True)]
        return first._make(items) if hasattr(first, "_make") else type(first)(items)
    _check_alike("shape", [tuple(getattr(value, "shape", ())) for value in values])
    try:
        return _combine(values, op)
    except TypeError as error:
        kinds = " and ".join(sorted({type(value).__name__ for value in values}))
        raise UsageError(
            f"all_reduce cannot take the {op} of {kinds} ({error}): use all_gather instead"
        ) from None


def _combine(values: Sequence[Any], op: str) -> Any:
    if like := [value for value in values if isinstance(value, torch.Tensor)]:
        stack = torch.stack([torch.as_tensor(v, device=like[0].device).detach() for v in values])
        if op == "mean":
            return stack.to(_result_type(stack, op)).mean(0)
        how: Callable[..., torch.Tensor] = getattr(torch, op if op == "sum" else f"a{op}")
        return how(stack, 0).to(_result_type(stack, op))
    if op in ("sum", "mean"):
        numbers = [int(value) if isinstance(value, bool) else value for value in values]
        total = functools.reduce(operator.add, numbers)
        return total / len(values) if op == "mean" else total
    if getattr(values[0], "shape", ()):
        import numpy

        return getattr(numpy, op)(values, axis=0)
    nans = (value for value in values if value != value)
    return next(nans, min(values) if op == "min" else max(values))


def _structure(value: object) -> str:
    if isinstance(value, Mapping):
        return f"the keys {sorted(map(repr, value))}".replace('"', "")
    return f"{len(value)} items" if isinstance(value, list | tuple) else "a single value"


def _check_alike(what: str, found: Sequence[object]) -> None:
    for rank, own in enumerate(found):
        if own != found[0]:
            raise UsageError(
                f"all_reduce needs the same {what} on every rank, but rank 0 has {found[0]} and "
                f"rank {rank} has {own}: use all_gather for values that differ"
            )
