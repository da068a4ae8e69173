"""Sharded loaders, which give each rank its share of a DataLoader."""
