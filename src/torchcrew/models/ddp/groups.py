"""Questions to a process group, which need not be the default one."""

import hashlib
from typing import Any

import torch
import torch.distributed as dist

from torchcrew.runtime.groups import backends

CPU = torch.device("cpu")


def timeout_of(group: dist.ProcessGroup) -> float:
    """The present timeout of the group's Gloo backend, in seconds."""
    backend: Any = group._get_backend(CPU)
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    return float(backend.options._timeout.total_seconds())


def gather_bytes(group: dist.ProcessGroup, data: bytes) -> list[bytes]:
    """Every member's `data`, in one collective. All must be of one length."""
    known = backends(group)
    device = "cpu" if "cpu" in known else next(iter(known))
    ours = torch.tensor(list(data), dtype=torch.uint8, device=device)
    theirs = [torch.empty_like(ours) for _ in range(group.size())]
    dist.all_gather(theirs, ours, group=group)
    return [bytes(tensor.tolist()) for tensor in theirs]


def gather(group: dist.ProcessGroup, value: Any) -> dict[int, Any]:
    """Every member's `value`, by global rank."""
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return dict(zip(dist.get_process_group_ranks(group), values, strict=True))


def gather_unless_equal(group: dist.ProcessGroup, value: Any) -> dict[int, Any] | None:
    """None if all members have one `value`, which costs a single small collective."""
    digest = hashlib.sha256(repr(value).encode()).digest()
    return None if set(gather_bytes(group, digest)) == {digest} else gather(group, value)
