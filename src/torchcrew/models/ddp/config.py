"""The settings of DistributedDataParallel, and the records that it reports."""

import inspect
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from torchcrew.errors import UsageError
from torchcrew.runtime.identity import get_world_size

MIB = 1 << 20
_DEFAULT_MIN_MB = 1.0


@dataclass(frozen=True)
class BucketConfig:
    """How gradients are grouped for reduction. Sizes are in MiB.

    A bucket closes once it holds `max_bucket_size_mb`, like torch's `bucket_cap_mb`. A gradient
    is never split, so the last one in may carry it past that size. The first bucket closes at
    `min_bucket_size_mb` already, so that communication starts early; left at its default, it
    shrinks to a smaller maximum. With `enabled=False`, every gradient is reduced by itself.
    """

    max_bucket_size_mb: float = 25.0
    min_bucket_size_mb: float = _DEFAULT_MIN_MB
    enabled: bool = True

    def __post_init__(self) -> None:
        _require_number(self, "max_bucket_size_mb", example=25)
        _require_number(self, "min_bucket_size_mb", example=1, zero=True)
        _require_flag(self, "enabled")
        if self.min_bucket_size_mb <= self.max_bucket_size_mb:
            return
        if self.min_bucket_size_mb is not _DEFAULT_MIN_MB:  # A 1.0 of the user's is another object.
            raise UsageError(
                f"BucketConfig(min_bucket_size_mb={self.min_bucket_size_mb}) is above "
                f"max_bucket_size_mb={self.max_bucket_size_mb}: lower the first or raise the second"
            )
        object.__setattr__(self, "min_bucket_size_mb", self.max_bucket_size_mb)


@dataclass(frozen=True)
class OverlapConfig:
    """When gradients are reduced, and what is checked on the way.

    With `enabled=False`, gradients are reduced after backward has finished, not during it.
    `max_pending_syncs` is the most reductions that `register_gradient_async` keeps under way.
    `sync_timeout_secs` bounds each wait for the other ranks; None leaves that to the process
    group's timeout. With `detect_unused_parameters`, a backward pass that leaves a parameter
    out raises at its end; without, the next forward does.
    """

    enabled: bool = True
    max_pending_syncs: int = 4
    sync_timeout_secs: float | None = None
    detect_unused_parameters: bool = True

    def __post_init__(self) -> None:
        _require_flag(self, "enabled")
        _require_flag(self, "detect_unused_parameters")
        if type(self.max_pending_syncs) is not int or self.max_pending_syncs < 1:
            raise _refusal(self, "max_pending_syncs", "a whole number of at least 1")
        if self.sync_timeout_secs is not None:
            _require_number(self, "sync_timeout_secs", example=60)


def _require_number(config: object, field: str, *, example: int, zero: bool = False) -> None:
    value = getattr(config, field)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and (value > 0 or (zero and value == 0))):
        bound = "of at least 0" if zero else "above 0"
        raise _refusal(config, field, f"a finite number {bound}, as in {field}={example}")


def _require_flag(config: object, field: str) -> None:
    if not isinstance(getattr(config, field), bool):
        raise _refusal(config, field, "True or False")


def _refusal(config: object, field: str, expected: str) -> UsageError:
    value = getattr(config, field)
    return UsageError(f"{type(config).__name__}({field}={value!r}): it must be {expected}")


@dataclass(frozen=True)
class GradientSyncStats:
    """A count of what is reduced. Parameters are counted as tensors, not as elements."""

    total_parameters: int
    parameters_with_grad: int
    total_gradient_size_mb: float
    num_buckets: int
    world_size: int


@dataclass(frozen=True)
class BucketInfo:
    """One bucket. Buckets are reduced in the order of their indices."""

    index: int
    size_mb: float
    num_parameters: int
    parameter_names: list[str]


@dataclass
class Choices:
    """What the user chose for one model. It outlives reducers, and its fields are pickled."""

    overlap: OverlapConfig
    bucket_bytes: list[int]  # Where successive buckets close, while bucketing is enabled.
    bucketing: bool
    has_bucket_config: bool
    wants_shared_memory: bool
    has_overlap_config: bool = True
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
        has_overlap_config=overlap is not None,
        wants_shared_memory=shared_memory is not False,
    )


def _require_kind(name: str, value: object, kind: type, example: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise UsageError(
            f"{name}={value!r}: it must be a {kind.__name__} or None, as in {name}={example}"
        )
