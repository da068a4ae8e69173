"""Give each rank its share of a DataLoader."""

from torchcrew.data.loader import ShardedLoader, shard

__all__ = ["ShardedLoader", "shard"]
