"""Send a project's changed files to the hosts that do not share its folder."""

import os
import stat
from collections.abc import Iterator

from torchcrew.client.hub import request
from torchcrew.client.jobs.project import repository_options
from torchcrew.errors import UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import HubChannel
from torchcrew.system.git import git
from torchcrew.text import printable, say_once

LIMIT_MB = 200.0
_COMMIT_SECONDS = 600.0
_MOST_IN_FLIGHT = 2 * m.CHUNK  # The hub holds this much for each host that has yet to take it.
_NEVER = {".git", "__pycache__", ".torchcrew", ".monarch"}


def push(channel: HubChannel, root: str, limit_mb: float) -> int:
    """Returns how many files were sent."""
    files = dict(_files(root))
    _check_size(root, files, limit_mb)
    stamps = {name: f"{s.st_mtime_ns} {s.st_ctime_ns} {s.st_size}" for name, s in files.items()}
    wanted = request(channel, m.FileList(stamps), m.Wanted).paths
    in_flight = 0
    for name in wanted:
        for chunk in _chunks(root, name, files[name].st_mode):
            channel.send(chunk)
            in_flight += len(chunk.data)
            if in_flight > _MOST_IN_FLIGHT:
                request(channel, m.Commit(), m.Done, _COMMIT_SECONDS)
                in_flight = 0
    request(channel, m.Commit(), m.Done, _COMMIT_SECONDS)
    return len(wanted)


def _chunks(root: str, name: str, mode: int) -> Iterator[m.FileChunk]:
    """The last one is short, if need be empty, which tells the hub that the file is whole."""
    try:
        with open(os.path.join(root, name), "rb") as file:
            yield m.FileChunk(name, mode, data := file.read(m.CHUNK), True)
            while len(data) == m.CHUNK:
                yield m.FileChunk(name, mode, data := file.read(m.CHUNK), False)
    except OSError as error:
        raise UsageError(
            f"cannot copy {name} to the hosts: {error.strerror}; add it to .gitignore"
        ) from None


def _check_size(root: str, files: dict[str, os.stat_result], limit_mb: float) -> None:
    total = sum(each.st_size for each in files.values()) / 1e6
    if total > limit_mb:
        largest = sorted(files, key=lambda name: -files[name].st_size)[:3]
        names = ", ".join(f"{name} ({files[name].st_size / 1e6:.1f} MB)" for name in largest)
        raise UsageError(
            f"{root} holds {total:.1f} MB to copy to the hosts, over the limit of {limit_mb:g} MB. "
            f"The largest: {names}. Add data to .gitignore, or raise the option sync_limit_mb"
        )


def _files(root: str) -> Iterator[tuple[str, os.stat_result]]:
    names = _listed(root)
    environments = tuple(
        name.removesuffix("pyvenv.cfg") for name in names if name.endswith("/pyvenv.cfg")
    )
    for name in names:
        if name.startswith(environments) or _NEVER & set(name.split("/")):
            continue
        if printable(name) != name:
            say_once(f"{printable(name)} is not sent to the hosts: rename it in UTF-8")
            continue
        path = os.path.join(root, name)
        try:
            found = os.stat(path)
        except OSError:  # Tracked, but deleted.
            continue
        if stat.S_ISREG(found.st_mode):
            yield name, found
        elif (
            stat.S_ISDIR(found.st_mode)
            and os.path.exists(os.path.join(path, ".git"))
            and not os.path.islink(path)
        ):
            yield from ((os.path.join(name, inner), each) for inner, each in _files(path))


def _listed(root: str) -> list[str]:
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    with repository_options(root) as options:
        text = git(root, *options, *listing)
    if text is not None:
        return list(filter(None, text.split("\0")))
    # Without git, nothing says which files matter, so hidden ones stay behind.
    return [
        name
        for folder, _, names in os.walk(root)
        for name in (os.path.relpath(os.path.join(folder, each), root) for each in names)
        if "/." not in f"/{name}"
    ]
