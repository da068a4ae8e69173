"""How many CPUs this process may really use."""

import math
import os
from contextlib import suppress
from pathlib import Path

from torchcrew.system.cgroups import cgroup_folders


def affinity() -> list[int]:
    """The CPUs that it may run on. macOS binds nothing."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cpus(root: Path = Path("/")) -> int:
    """The affinity mask's size, or the tightest cgroup quota if that is smaller."""
    count = len(affinity())
    return max(1, math.floor(min([count, *map(_quota, cgroup_folders("cpu", root))])))


def _quota(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No such file, or the quota is "max".
            quota, period = map(
                int, " ".join((folder / name).read_text() for name in names).split()
            )
            if quota > 0:
                return quota / period
    return math.inf
