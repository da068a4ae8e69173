"""A DistributedDataParallel that shows its work, and reduces through shared memory on CPU."""

from torchcrew.train.ddp.config import BucketConfig, OverlapConfig
from torchcrew.train.ddp.parallel import DistributedDataParallel
from torchcrew.train.ddp.reports import BucketInfo, GradientSyncStats

__all__ = [
    "BucketConfig",
    "BucketInfo",
    "DistributedDataParallel",
    "GradientSyncStats",
    "OverlapConfig",
]
