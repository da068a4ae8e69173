"""The names of `torchfoo.dist`."""

from torchcrew.client.parallelize import parallelize
from torchcrew.runtime.identity import get_rank, get_world_size, is_distributed
from torchcrew.runtime.rank_zero import rank_zero_only

__all__ = ["get_rank", "get_world_size", "is_distributed", "parallelize", "rank_zero_only"]
