"""The exit status of a script that stopped at `should_stop()`, where our launcher cannot set it.

Only rank 0's status changes, and it exits last, because torchrun and mpiexec end the other ranks at
the first status that is not 0.
"""

import atexit
import os
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from torchcrew.runtime import groups
from torchcrew.runtime.identity import get_rank, get_world_size
from torchcrew.system import exit_status
from torchcrew.torch_private.groups import store_of

_LONGEST_WAIT = timedelta(minutes=5)  # For the other ranks, which may still be saving.


def replace_zero(status: int) -> None:
    """From now on the run ends with `status` in place of 0. Call it on every rank."""
    rank, size, owner = get_rank(), get_world_size(), os.getpid()
    if rank == 0:
        exit_status.replace(status)
    if size == 1:
        return
    store, keys = store_of(groups.world()), [f"torchcrew/stopped/{each}" for each in range(size)]

    @atexit.register
    def leave_in_order() -> None:
        if os.getpid() == owner:
            with suppress(dist.DistError):  # A rank has died, and the store may have gone with it.
                store.set(keys[rank], "")
                if exit_status.replacement():
                    store.wait(keys, _LONGEST_WAIT)
