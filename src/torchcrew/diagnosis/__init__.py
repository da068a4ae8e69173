"""Verdicts on a run, as pure functions of what was observed of its ranks."""
