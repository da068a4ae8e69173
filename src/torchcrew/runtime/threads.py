"""Sharing a host's CPUs among its ranks, under launchers that leave each rank to take them all."""

import os

import torch

from torchcrew.system.resources import affinity, usable_cpus


def cpu_set() -> int:
    """A number that is equal between processes that may run on the same CPUs."""
    return hash(tuple(affinity()))


def share_cpus(sharers: int) -> None:
    """Lower torch's thread count to this rank's share, unless someone has already chosen one."""
    chosen = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCHELASTIC_RUN_ID")
    if any(os.environ.get(name) for name in chosen):
        return
    import psutil

    # torch starts with one of these, depending on its build. Another count is the script's own.
    defaults = (len(affinity()), psutil.cpu_count(logical=False))
    if (current := torch.get_num_threads()) in defaults:
        torch.set_num_threads(min(current, max(1, usable_cpus() // sharers)))
