"""Processes, signals and logs on one host."""
