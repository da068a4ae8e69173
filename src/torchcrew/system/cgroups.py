"""This process's control groups, in both versions. Elsewhere than on Linux there are none."""

import re
from contextlib import suppress
from pathlib import Path


def cgroup_folders(controller: str, root: Path = Path("/")) -> list[Path]:
    """The folders that may limit this process, innermost first."""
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
