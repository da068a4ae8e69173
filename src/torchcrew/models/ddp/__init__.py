"""A DistributedDataParallel that shows its work, and reduces through shared memory on CPU."""
