"""What the user chose for one model. It outlives reducers, which are rebuilt and not copied."""

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from torchcrew.errors import UsageError
from torchcrew.models.ddp.config import MIB, BucketConfig, OverlapConfig
from torchcrew.models.ddp.link import Link
from torchcrew.runtime.identity import get_world_size


@dataclass
class Choices:
    overlap: OverlapConfig
    bucket_bytes: list[int]  # Where successive buckets close, while bucketing is enabled.
    bucketing: bool
    has_bucket_config: bool
    wants_shared_memory: bool
    link: Link | None = None
    divides_by_active_ranks: bool = False  # Under join(), which only a hookless reducer can do.

    @property
    def limits(self) -> list[int]:
        return self.bucket_bytes if self.bucketing else [0]

    @property
    def leaves_buckets_to_torch(self) -> bool:
        return self.bucketing and not self.has_bucket_config


def torch_options(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """torch's arguments after the module, by name, without those that were left out."""
    try:
        bound = _torch_signature().bind(None, *args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"DistributedDataParallel(): {error}") from None
    return {name: value for name, value in bound.items() if name != "module"}


@cache
def _torch_signature() -> inspect.Signature:
    return inspect.signature(torch.nn.parallel.DistributedDataParallel)


def group_of(options: dict[str, Any]) -> dist.ProcessGroup | None:
    """The group that torch will use, or None in a single process that has none."""
    if not dist.is_initialized():
        if get_world_size() > 1:
            raise UsageError(
                "DistributedDataParallel needs the other ranks: call torchcrew.setup() first"
            )
        return None
    group, mesh = options.get("process_group"), options.get("device_mesh")
    if mesh is not None and (group is not None or mesh.ndim != 1):
        raise UsageError("Pass DistributedDataParallel a process_group or a 1D device_mesh")
    if group is None:
        group = dist.group.WORLD if mesh is None else mesh.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(
            f"process_group={group!r} is not a group that rank {dist.get_rank()} belongs to: "
            "wrap the model only on the members of the group"
        )
    return group


def choose(
    options: dict[str, Any],
    buckets: BucketConfig | None,
    overlap: OverlapConfig | None,
    shared_memory: bool | None,
) -> Choices:
    _require_kind("bucket_config", buckets, BucketConfig, "BucketConfig(max_bucket_size_mb=25)")
    _require_kind("overlap_config", overlap, OverlapConfig, "OverlapConfig(enabled=False)")
    _require_kind("shared_memory", shared_memory, bool, "False")
    cap = options.get("bucket_cap_mb")
    sizes = options.get("bucket_cap_mb_list") or ([] if cap is None else [cap])
    if sizes and buckets is not None:
        raise UsageError(f"Pass bucket_config or torch's bucket_cap_mb ({sizes[0]}), not both")
    if not all(isinstance(size, int | float) and 0 <= size < float("inf") for size in sizes):
        raise UsageError(f"bucket_cap_mb must be a size in MiB, such as 25, not {cap or sizes!r}")
    config = buckets or BucketConfig()
    sizes = sizes or [config.min_bucket_size_mb, config.max_bucket_size_mb]
    return Choices(
        overlap=overlap or OverlapConfig(),
        bucket_bytes=[int(size * MIB) for size in sizes],
        bucketing=config.enabled,
        has_bucket_config=buckets is not None,
        wants_shared_memory=shared_memory is not False,
    )


def _require_kind(name: str, value: object, kind: type, example: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise UsageError(
            f"{name}={value!r}: it must be a {kind.__name__} or None, as in {name}={example}"
        )
