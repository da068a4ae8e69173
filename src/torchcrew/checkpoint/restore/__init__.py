"""Choosing a checkpoint, and putting its state back into the user's objects."""
