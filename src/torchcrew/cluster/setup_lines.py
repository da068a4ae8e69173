"""What a job's setup lines, such as `module load`, did to this process's environment."""

import os

from torchcrew.cluster.environment import host_specific

SETUP_FD = "TORCHCREW_SETUP_FD"


def changes_by_setup() -> dict[str, tuple[bytes | None, bytes]]:
    """Values before and after, by name. The shell left the earlier ones on a descriptor."""
    descriptor = os.environ.pop(SETUP_FD, None)
    if descriptor is None:
        return {}
    with open(int(descriptor), "rb") as file:
        before = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
    return {
        os.fsdecode(name): (before.get(name), value)
        for name, value in os.environb.items()
        if before.get(name) != value and not host_specific(os.fsdecode(name))
    }
