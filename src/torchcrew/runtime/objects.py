"""Sending Python objects between ranks, on the CPU, in at most two collectives."""

import io
import pickle
import struct
from typing import Any

import torch
import torch.distributed as dist

from torchcrew.errors import UsageError
from torchcrew.runtime.devices import get_device
from torchcrew.runtime.groups import backends, cpu_group

_LENGTH = struct.Struct("<Q")
_FIRST_PART = 504  # Bytes that travel with the length. Most values fit, and need one collective.


def gather_objects(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's value, in rank order."""
    group = group or cpu_group()
    payload = _dumps(value)
    starts = _gather_bytes(_start_of(payload), _LENGTH.size + _FIRST_PART, group)
    lengths = [_LENGTH.unpack_from(start)[0] for start in starts]
    rests = _gather_bytes(payload[_FIRST_PART:], max(max(lengths) - _FIRST_PART, 0), group)
    return [
        _loads((start[_LENGTH.size :] + rest)[:length])
        for start, rest, length in zip(starts, rests, lengths, strict=True)
    ]


def gather_by_rank(group: dist.ProcessGroup, value: Any) -> dict[int, Any]:
    """Every member's `value`, by global rank. The group need not have a CPU backend."""
    values = [None] * group.size()
    if "cpu" in backends(group):
        values = gather_objects(value, group)
    else:
        dist.all_gather_object(values, value, group=group)
    return dict(zip(dist.get_process_group_ranks(group), values, strict=True))


def broadcast_object(value: Any, src: int) -> Any:
    """Rank `src`'s value. On that rank it is the very same object."""
    group = cpu_group()
    sending = dist.get_rank() == src
    payload = _dumps(value) if sending else b""
    start = bytearray(_start_of(payload).ljust(_LENGTH.size + _FIRST_PART))
    dist.broadcast(_over(start), src, group=group)
    (length,) = _LENGTH.unpack_from(start)
    rest = bytearray(payload[_FIRST_PART:] if sending else max(length - _FIRST_PART, 0))
    if rest:
        dist.broadcast(_over(rest), src, group=group)
    if sending and not payload.startswith(_FAILED):
        return value
    return _loads((start[_LENGTH.size :] + rest)[:length])


_FAILED = b"!"  # No pickle starts with it.


class _Pickler(pickle.Pickler):
    """A pickler that sends tensors detached, and to the receiver's own device."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.device.type not in ("cpu", "meta"):
            # Left alone, it would be rebuilt on the sender's device, by every rank.
            return _to_own_device, (value.detach().cpu(),)
        if type(value) is torch.Tensor and value.requires_grad:
            return value.detach().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _to_own_device(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(get_device())


def _dumps(value: Any) -> bytes:
    """A rank that cannot pickle its value still takes part, so that all raise and none hangs."""
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception as error:  # noqa: BLE001 (a __reduce__ may raise anything)
        problem = f"rank {dist.get_rank()} cannot pickle its value ({error})"
        return _FAILED + problem.encode(errors="replace")
    return file.getvalue()


def _loads(payload: bytearray) -> Any:
    if payload.startswith(_FAILED):
        raise UsageError(f"{payload[1:].decode()}: send tensors, numbers or plain data")
    return pickle.loads(payload)


def _start_of(payload: bytes) -> bytes:
    return _LENGTH.pack(len(payload)) + payload[:_FIRST_PART]


def _gather_bytes(data: bytes, size: int, group: dist.ProcessGroup) -> list[bytearray]:
    parts = [bytearray(size) for _ in range(group.size())]
    if size:
        own = bytearray(data.ljust(size))
        dist.all_gather([_over(part) for part in parts], _over(own), group=group)
    return parts


def _over(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
