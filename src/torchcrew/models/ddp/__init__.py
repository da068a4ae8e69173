"""A DistributedDataParallel that shows its work, and reduces through shared memory on CPU."""

from torchcrew.models.ddp.config import BucketConfig, OverlapConfig
from torchcrew.models.ddp.parallel import DistributedDataParallel
from torchcrew.models.ddp.reports import BucketInfo, GradientSyncStats

__all__ = [
    "BucketConfig",
    "BucketInfo",
    "DistributedDataParallel",
    "GradientSyncStats",
    "OverlapConfig",
]
