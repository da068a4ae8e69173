"""What DistributedDataParallel tells about itself."""

from dataclasses import dataclass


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
