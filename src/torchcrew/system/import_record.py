"""What earlier runs of a script have shown about its imports. It holds names, and no values."""

import hashlib
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec

from torchcrew.system.files import write_whole
from torchcrew.system.folders import state_folder

_VERSION = 1
_MOST_RECORDS = 200


class ImportRecord(msgspec.Struct, kw_only=True):
    """The record of one script, for one interpreter."""

    version: int = _VERSION
    modules: list[str] = []  # The installed ones that its ranks imported.
    changed: list[str] = []  # The variables that they set.
    late: list[str] = []  # Those that they set too late for a module that was preloaded.
    context: str = ""  # A digest of what the rest depends on.
    shadowed: list[str] = []  # Preloaded modules that the ranks found elsewhere on their sys.path.
    left: dict[str, str] = {}  # Why each of these modules is left to the ranks.
    instead: dict[str, list[str]] = {}  # What can still be shared of each import that is left.


def record_path(script: str, env: Mapping[str, str]) -> str:
    """Empty if there is no folder for it."""
    with suppress(OSError):
        return os.path.join(
            state_folder("imports", env), f"{digest([sys.executable, script])}.json"
        )
    return ""


def read_record(path: str, context: str) -> ImportRecord:
    """An empty one, if it is missing, damaged or of another version."""
    record = ImportRecord()
    with suppress(OSError, ValueError, RecursionError), open(path, "rb") as file:
        stored = msgspec.json.decode(file.read(), type=ImportRecord)
        record = stored if stored.version == _VERSION else record
    if record.context != context:
        record.context, record.shadowed, record.left, record.instead = context, [], {}, {}
    return record


def write_record(path: str, record: ImportRecord) -> None:
    """A record that cannot be written costs the next launch only time."""
    if not path:
        return
    with suppress(OSError):
        folder = os.path.dirname(path)
        is_new = not os.path.exists(path)
        write_whole(path, msgspec.json.encode(record), mode=0o600)
        if is_new:
            by_age = sorted(os.scandir(folder), key=lambda entry: entry.stat().st_mtime)
            for entry in by_age[:-_MOST_RECORDS]:
                os.unlink(entry)


def installed_names(python_path: str) -> list[str]:
    """The entries of site-packages, among which is each distribution's name and version."""
    names: list[str] = []
    for folder in sorted({*python_path.split(":"), *sys.path}):
        if folder.endswith("-packages"):
            with suppress(OSError):
                names += sorted(set(os.listdir(folder)) - {"__pycache__"})
    return names


def digest(words: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:32]


def why_left(name: str, left: Mapping[str, str]) -> str:
    """Empty if neither `name` nor a package above it is left to the ranks."""
    while name and name not in left:
        name = name.rpartition(".")[0]
    return left.get(name, "")
