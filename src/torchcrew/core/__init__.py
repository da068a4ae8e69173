"""Data and pure decisions, shared by every process."""
