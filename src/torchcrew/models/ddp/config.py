"""The settings of DistributedDataParallel."""

import math
from dataclasses import dataclass

from torchcrew.errors import UsageError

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
