"""Run git, and tell which commit a folder's code is and whether it has been edited since."""

import os
import subprocess
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from torchcrew.errors import TorchcrewError
from torchcrew.system.files import scan
from torchcrew.system.installed import in_site_packages

# A hook of git sets these, and they would lead every command to its own repository and index.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
_SECONDS = 5.0
_MOST_LOOKED_AT = 1000  # Of the files in an untracked folder, which may hold a data set.


class Revision(NamedTuple):
    """Both are None outside a repository. `dirty` is also if git could not tell in time."""

    commit: str | None = None
    dirty: bool | None = None


def git(cwd: str, *words: str, stdin: str = "", timeout: float = 120) -> str | None:
    """Its output, or None if it fails or is not installed."""
    env = {k: v for k, v in os.environ.items() if k not in _REPOSITORY_VARIABLES}
    try:
        # Without the lock, so that the user's own git command never fails because of ours.
        done = subprocess.run(
            ["git", "--no-optional-locks", *words],
            cwd=cwd,
            env=env,
            input=os.fsencode(stdin),
            capture_output=True,
            timeout=timeout,
        )
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        raise TorchcrewError(
            f"git did not answer in {timeout:g} s in {cwd}; check that git status works there"
        ) from None
    return None if done.returncode else os.fsdecode(done.stdout)


def _ask_quickly(folder: str, *words: str) -> str | None:
    with suppress(TorchcrewError):
        return git(folder, *words, timeout=_SECONDS)
    return None


def revision(script: str, cwd: str) -> Revision:
    """Of the repository that holds the script, or else of the working directory's.

    Of untracked files only code makes it dirty, since a run's own output would otherwise.
    """
    path = os.path.realpath(os.path.join(cwd, script))
    own = os.path.isfile(path) and not in_site_packages(path)
    for folder in dict.fromkeys([os.path.dirname(path)] * own + [cwd]):
        if found := _ask_quickly(
            folder, "rev-parse", "--show-toplevel", "--verify", "--quiet", "HEAD"
        ):
            top, _, commit = found.rstrip("\n").rpartition("\n")
            changes = _ask_quickly(
                folder, "status", "--porcelain", "-z", "--untracked-files=normal"
            )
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
    return any(each.name.endswith(".py") for each in islice(scan(folder), _MOST_LOOKED_AT))
