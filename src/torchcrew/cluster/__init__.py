"""Hosts, the launchers that start ranks on them, and the placement of ranks."""
