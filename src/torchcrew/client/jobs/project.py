"""Where the user's project is, and which of its files are code and settings and not data."""

import itertools
import os
import re
import tempfile
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath

from torchcrew.system.files import scan
from torchcrew.system.git import git

CODE = tuple(".py .sh .bash .yaml .yml .toml .gin .cfg .ini .jsonnet .c .cpp .cu .cuh .h".split())
_LARGE_FILE = 1 << 20
_LARGE_FOLDER = 20 << 20
_MANY_FILES = 1000
_WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors|tfevents\..*)$")
_LOG = re.compile(r"\.(log|out|err|pbs|status|[oe]\d+)$")
# A folder that holds one of these is a Python environment, or a run's output.
_NOT_SOURCE = re.compile(r"pyvenv\.cfg|conda-meta|\.history\.lock|\.torchcrew-lock|step-\d{8,}")


def project_root(cwd: str) -> str:
    top = git(cwd, "rev-parse", "--show-toplevel")
    # A repository of dotfiles is no project, nor is one that ignores this folder.
    if top is None or top.strip() == os.path.expanduser("~") or git(cwd, "check-ignore", "."):
        return cwd
    return top.rstrip("\n")


def is_repository(root: str) -> bool:
    return os.path.exists(os.path.join(root, ".git"))


@contextmanager
def repository_options(root: str) -> Iterator[tuple[str, ...]]:
    """The options with which git reads the .gitignore files here, also outside a repository."""
    if is_repository(root):
        yield ()
        return
    with tempfile.TemporaryDirectory() as empty:
        git(root, "init", "--quiet", "--bare", "--template=", empty)
        yield f"--git-dir={empty}", "--work-tree=."


def tracked_files(root: str) -> list[str]:
    listing = git(root, "ls-files", "-z", "--recurse-submodules") if is_repository(root) else ""
    return (listing or "").split("\0")[:-1]


def parents(name: str) -> list[str]:
    """`a/b` and `a`, for `a/b/c`."""
    return [str(parent) for parent in PurePath(name).parents][:-1]


def source_files(root: str, named: Collection[str]) -> Iterator[str]:
    """The code, the small files and the links, nearest first. It never walks a whole data set.

    `named` are files that count even in a folder that git ignores.
    """
    tracked = {*tracked_files(root), *named}
    folders = {"", *(parent for name in tracked if _is_code(name) for parent in parents(name))}
    counts = Counter(parent for name in tracked for parent in parents(name))
    folders |= {folder for folder, count in counts.items() if count <= _MANY_FILES}
    beside = Counter(map(os.path.dirname, tracked))
    kept = {*named, *(name for name in tracked if beside[os.path.dirname(name)] <= _MANY_FILES)}
    level = [""]
    with repository_options(root) as options:
        while level:
            entries = dict(pair for folder in level for pair in _entries(root, folder, kept))
            unknown = "".join(f"./{name}\0" for name in entries if name not in tracked)
            asked = git(
                root, *options, "check-ignore", "-z", "--stdin", "--no-index", stdin=unknown
            )
            ignored = {name[2:] for name in (asked or "").split("\0")}
            level = []
            for name, entry in entries.items():
                is_hidden = name in ignored or entry.name.startswith(".")
                if entry.is_dir(follow_symlinks=False):
                    if name in folders or _holds_source(entry.path, is_hidden):
                        level.append(name)
                elif _is_source(entry, name in tracked, is_hidden) or name in named:
                    yield name


def _is_code(name: str) -> bool:
    return name.endswith(CODE)


def _entries(root: str, folder: str, kept: set[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Of very many files, which are data, only the code and those in `kept`."""
    entries = list(scan(os.path.join(root, folder)))
    few = sum(not _LOG.search(entry.name) for entry in entries) <= _MANY_FILES
    for entry in entries:
        name = os.path.join(folder, entry.name)
        counts = few or name in kept or _is_code(name) or entry.is_dir(follow_symlinks=False)
        if counts and entry.name not in (".git", ".torchcrew", "__pycache__"):
            yield name, entry


def _size(entry: os.DirEntry[str]) -> int:
    with suppress(OSError):  # A running job may have removed it.
        return entry.stat(follow_symlinks=False).st_size
    return 0


def _is_source(entry: os.DirEntry[str], is_tracked: bool, is_hidden: bool) -> bool:
    if entry.is_symlink():
        return is_tracked or not is_hidden
    if not (entry.is_file() and os.access(entry.path, os.R_OK)):
        return False
    counts = is_tracked or not (is_hidden or _LOG.search(entry.name) or _WEIGHTS.search(entry.name))
    return _is_code(entry.name) or (counts and _size(entry) <= _LARGE_FILE)


def _holds_source(path: str, is_hidden: bool) -> bool:
    """Of a folder that git does not track: whether it is small, or has code near its top."""
    if is_hidden:
        return os.path.exists(os.path.join(path, "__init__.py"))
    waiting, left, size = deque([path]), _MANY_FILES, 0
    while waiting and left > 0:
        entries = list(itertools.islice(scan(folder := waiting.popleft()), left))
        if any(_NOT_SOURCE.fullmatch(entry.name) for entry in entries):
            size += _LARGE_FOLDER
            if folder == path:
                return False
            continue
        if any(_is_code(entry.name) for entry in entries):
            return True
        if any(_WEIGHTS.search(entry.name) for entry in entries):
            size += _LARGE_FOLDER  # The small files beside a checkpoint change with it.
        waiting += (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
        left, size = left - len(entries), size + sum(map(_size, entries))
    return left > 0 and size < _LARGE_FOLDER
