"""Models that are sharded by FSDP2, and do all that the plain model does."""
