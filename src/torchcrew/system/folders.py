"""This user's private folders: for the sockets of hubs and agents, and for records of runs."""

import errno
import os
import stat
from collections.abc import Mapping
from contextlib import suppress

from torchcrew.errors import TorchcrewError


def checked_root() -> str:
    """The folder's path. It is made if need be, and refused unless it is closed to other users."""
    # Not TMPDIR: it differs between a job and a terminal, and can be too long for a socket's path.
    root = os.environ.get("TORCHCREW_RUNTIME_DIR") or f"/tmp/torchcrew-{os.getuid()}"
    try:
        os.makedirs(root, mode=0o700, exist_ok=True)
        found = os.lstat(root)
    except OSError as error:
        problem = error.strerror
    else:
        private = stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o077
        problem = "" if private and found.st_uid == os.getuid() else "it is not yours alone"
    if len(os.fsencode(root)) > 70:
        problem = "its path is too long for a socket"
    if problem:
        raise TorchcrewError(
            f"cannot keep sockets in {root}: {problem}. "
            "Set TORCHCREW_RUNTIME_DIR to a short path that only you can open (mode 0700)"
        )
    return root


def make_folder(name: str) -> str:
    folder = os.path.join(checked_root(), name)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    return folder


def socket_path(name: str, root: str = "") -> str:
    """The path of a hub's socket: under a job's own `root`, unless that is gone or not ours."""
    with suppress(OSError):
        if os.lstat(root).st_uid == os.getuid():
            return os.path.join(root, name, "hub")
    return os.path.join(checked_root(), name, "hub")


def state_root(env: Mapping[str, str] = os.environ) -> str:
    base = env.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(base, "torchcrew")


def state_folder(name: str, env: Mapping[str, str] = os.environ) -> str:
    """A folder for records that outlast a run. It is made if need be, which may raise OSError."""
    root = state_root(env)
    if not os.path.isabs(root):  # As for a container's user who has no home.
        raise FileNotFoundError(errno.ENOENT, "there is no home folder", root)
    for folder in (root, os.path.join(root, name)):
        os.makedirs(folder, mode=0o700, exist_ok=True)
    return folder
