"""Saving the last call of `autosave` when the run fails, and no collective works."""
