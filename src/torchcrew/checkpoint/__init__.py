"""Saving and restoring a run, under any strategy and world size."""
