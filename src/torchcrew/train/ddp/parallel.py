"""The DistributedDataParallel class."""

from typing import Any

import torch

from torchcrew.train.ddp.config import BucketConfig, OverlapConfig


class DistributedDataParallel(torch.nn.parallel.DistributedDataParallel):
    """torch's DistributedDataParallel, with all its arguments."""

    def __init__(
        self,
        module: torch.nn.Module,
        *args: Any,
        bucket_config: BucketConfig | None = None,
        overlap_config: OverlapConfig | None = None,
        shared_memory: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(module, *args, **kwargs)
