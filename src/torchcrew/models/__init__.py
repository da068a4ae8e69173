"""Wrapping a model for DDP or FSDP, and the calls that work on any wrapped model."""
