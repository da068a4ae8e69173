"""Which commit a folder's code is, and whether it has been edited since."""

import os
import subprocess
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

_SECONDS = 5.0
_MOST_LOOKED_AT = 1000  # Of the files in an untracked folder, which may hold a data set.


class Revision(NamedTuple):
    """Both are None outside a repository. `dirty` is also if git could not tell in time."""

    commit: str | None = None
    dirty: bool | None = None


def _git(folder: str, *words: str) -> str | None:
    try:
        # Without the lock, so that the user's own git command never fails because of ours.
        done = subprocess.run(
            ["git", "--no-optional-locks", *words],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else os.fsdecode(done.stdout)


def revision(script: str, cwd: str) -> Revision:
    """Of the repository that holds the script, or else of the working directory's.

    Of untracked files only code makes it dirty, since a run's own output would otherwise.
    """
    path = os.path.realpath(os.path.join(cwd, script))
    own = os.path.isfile(path) and "-packages/" not in path
    for folder in dict.fromkeys([os.path.dirname(path)] * own + [cwd]):
        if found := _git(folder, "rev-parse", "--show-toplevel", "--verify", "--quiet", "HEAD"):
            top, _, commit = found.rstrip("\n").rpartition("\n")
            changes = _git(folder, "status", "--porcelain", "-z", "--untracked-files=normal")
            if changes is None:
                return Revision(commit)
            return Revision(
                commit, any(_counts(each, top, path) for each in changes.split("\0") if each)
            )
    return Revision()


def _counts(change: str, top: str, script: str) -> bool:
    name = os.path.join(top, change[3:])
    holds_code = name.endswith("/") and (script.startswith(name) or _holds_python(name))
    return not change.startswith("??") or name.endswith(".py") or name == script or holds_code


def _holds_python(folder: str) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(each.name.endswith(".py") for each in islice(entries, _MOST_LOOKED_AT))
    return False
