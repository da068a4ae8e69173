"""The settings of DistributedDataParallel."""

import math
from dataclasses import dataclass

from torchcrew.core.errors import UsageError


@dataclass(frozen=True)
class BucketConfig:
    """How gradients are grouped for reduction. Sizes are in MiB.

    Gradients fill buckets in the order in which backward produces them. A bucket takes no
    gradient that would carry it past `max_bucket_size_mb`; a larger gradient has a bucket to
    itself. The first bucket closes as soon as it holds `min_bucket_size_mb`, so that
    communication starts early. With `enabled=False`, every gradient is reduced by itself.
    """

    max_bucket_size_mb: float = 25.0
    min_bucket_size_mb: float = 1.0
    enabled: bool = True

    def __post_init__(self) -> None:
        _require_number(self, "max_bucket_size_mb", example=25)
        _require_number(self, "min_bucket_size_mb", example=1, zero=True)
        _require_flag(self, "enabled")


@dataclass(frozen=True)
class OverlapConfig:
    """When gradients are reduced, and what is checked on the way."""

    enabled: bool = True
    max_pending_syncs: int = 4
    sync_timeout_secs: float | None = None
    detect_unused_parameters: bool = True


def _require_number(config: object, field: str, *, example: int, zero: bool = False) -> None:
    value = getattr(config, field)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and (value > 0 or (zero and value == 0))):
        raise UsageError(
            f"{type(config).__name__}({field}={value!r}): it must be a finite number "
            f"{'of at least' if zero else 'above'} 0, as in {field}={example}"
        )


def _require_flag(config: object, field: str) -> None:
    value = getattr(config, field)
    if not isinstance(value, bool):
        raise UsageError(f"{type(config).__name__}({field}={value!r}): it must be True or False")
