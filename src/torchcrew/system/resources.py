"""The CPUs, memory and accelerators that this process can use, found without torch."""

import glob
import math
import os
import re
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/dxg", "/dev/kfd", "/dev/dri/renderD*", "/dev/nvhost-*")


class Gpu(Struct, frozen=True):
    """What a GPU tells of itself. One that is divided by MIG tells no load."""

    memory: int | None = None
    memory_total: int | None = None
    load: float | None = None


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


def cgroup_folders(controller: str, root: Path = Path("/")) -> list[Path]:
    """The cgroups, of either version, that may limit this process, innermost first."""
    folders: list[Path] = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / controllers
                own = Path(path.lstrip("/"))
                # A container mounts its own group at the top, under whatever name it has outside.
                folders += [mount / part for part in (own, *own.parents)]
    return folders


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed for memory: in our cgroup, or else on this host."""
    files = [
        folder / name
        for folder in cgroup_folders("memory", root)
        for name in ("memory.events", "memory.oom_control")
    ]
    for file in (*files, root / "proc/vmstat"):
        with suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", file.read_text(), re.MULTILINE):
                return int(found[1])
    return 0


def may_have_accelerators() -> bool:
    """False only if torch would find none."""
    if any(glob.glob(pattern) for pattern in _DEVICE_FILES):
        return True
    import ctypes

    # On a host without a screen, NVIDIA's files may not exist until the driver's first use.
    try:
        ctypes.CDLL("libcuda.so.1")  # Loading it does not start it.
    except OSError:
        return False
    return True
