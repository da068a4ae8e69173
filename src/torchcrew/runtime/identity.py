"""This process's rank and host, and how many there are. Nothing here loads torch."""

import os
import sys

from torchcrew.cluster.launchers import Identity, detect


def get_rank() -> int:
    """This process's number among all ranks, from 0. It is 0 outside a launch."""
    group = _from_group()
    return group[0] if group else detect(os.environ).rank


def get_world_size() -> int:
    """How many ranks there are. It is 1 outside a launch."""
    group = _from_group()
    return group[1] if group else detect(os.environ).world_size


def get_local_rank() -> int:
    """This process's number among the ranks of its host, from 0.

    It need not be a device index: use `get_device()` for that.
    """
    return current_identity().local_rank or 0


def get_local_world_size() -> int:
    """How many ranks this host has. Hosts may differ."""
    identity = current_identity()
    return identity.local_world_size or (identity.local_rank or 0) + 1


def get_node_rank() -> int:
    """This host's number, from 0.

    Open MPI and MPICH do not tell it. Under them it is exact after `setup()`, and before that
    assumes that each host has an equal run of consecutive ranks.
    """
    identity = current_identity()
    if identity.node_rank is not None:
        return identity.node_rank
    return identity.rank // get_local_world_size()


def is_distributed() -> bool:
    """Whether there is more than one rank."""
    return get_world_size() > 1


def is_main() -> bool:
    """Whether this is rank 0."""
    return get_rank() == 0


def current_identity() -> Identity:
    """What the launcher tells, unless the script has started a group that says otherwise."""
    identity = detect(os.environ)
    group = _from_group()
    if group is None or group == (identity.rank, identity.world_size):
        return identity
    # As under mp.spawn, which sets no variables and stays on one host.
    rank, size = group
    return Identity(rank=rank, world_size=size, local_rank=rank, local_world_size=size)


def _from_group() -> tuple[int, int] | None:
    dist = sys.modules.get("torch.distributed")
    if dist is not None and hasattr(dist, "is_initialized") and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None
