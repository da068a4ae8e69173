"""Tell the ranks of a sharded model what each is about to do.

FSDP matches collectives by their position alone. These messages travel between the hosts' CPUs,
so they never wait for an accelerator.
"""

from collections.abc import Sequence

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from torchcrew.models.meshes import groups_of
from torchcrew.runtime import groups, step_values


class Paths:
    """The ranks of a mesh. If `static`, the script has promised that they all do the same."""

    def __init__(self, mesh: DeviceMesh, static: bool) -> None:
        self.groups = [] if static else [_on_cpu(group) for group in groups_of(mesh)]

    def highest(self, values: Sequence[int]) -> list[int]:
        """The maximum of each value over the ranks."""
        found = [int(value) for value in values]
        for group in self.groups:
            found = step_values.highest(found, group, "runs a sharded model")
        return found

    def ranges(self, *values: int) -> list[tuple[int, int]]:
        """The minimum and the maximum of each value over the ranks."""
        found = self.highest([signed for value in values for signed in (-value, value)])
        return [(-low, high) for low, high in zip(found[::2], found[1::2], strict=True)]


def _on_cpu(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if group is None:
        return groups.cpu_group()
    if "cpu" not in groups.backends(group):
        ranks = dist.get_process_group_ranks(group)
        group = dist.new_group(ranks, groups.timeout, "gloo", use_local_synchronization=True)
        groups.keep_groups()
    return group
