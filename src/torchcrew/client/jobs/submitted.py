"""The project as it was when a job was submitted: a record of its files, and perhaps a snapshot.

Each job has a folder under .torchcrew/submitted. It holds record.json, the snapshot in `files`,
and while a task runs, its working copy.
"""

import heapq
import itertools
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from torchcrew.client.jobs import project
from torchcrew.client.jobs.job_file import make_ignored_folder
from torchcrew.client.jobs.submit import SubmittedJob, next_job, submit
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.schedulers import batch
from torchcrew.schedulers.request import BatchRequest
from torchcrew.system import run_records
from torchcrew.system.files import size_and_crc32
from torchcrew.system.git import git
from torchcrew.system.text_files import read_json
from torchcrew.system.working_copy import WorkingCopy
from torchcrew.text import counted, say, some

VARIABLE = "TORCHCREW_SUBMITTED"  # Names the job's folder to its launch.
SUFFIX = "-snapshot"  # Of the folder, if it holds one.
VERSION = 1
_PARENT = Path(".torchcrew", "submitted")
LIMIT_MB = 200
MOST_FILES = 20_000
_KEEP_SECONDS = 14 * 86400
_MOST_POLLS = 3  # At each submission, so that a sweep does not flood the scheduler.


class ProjectRecord(msgspec.Struct, kw_only=True):
    """The content of record.json."""

    version: int = VERSION
    command: int  # A checksum, as a command may hold secrets.
    # By name: without a snapshot a checksum, and with one the copy's modification time.
    files: list[tuple[bytes, int]]


class Submitted:
    """One job's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.root, self.snapshot = folder, folder.parents[2], folder / "files"
        try:
            with (folder / "record.json").open("rb") as file:
                self.record = msgspec.json.decode(read_json(file, 64), type=ProjectRecord)
        except (OSError, msgspec.DecodeError) as error:
            raise UsageError(f"cannot read {folder} ({error})", "submit the job again") from None
        if self.record.version > VERSION:
            raise UsageError(f"a later torchcrew wrote {folder}", "upgrade torchcrew")
        self.files = {os.fsdecode(name): number for name, number in self.record.files}

    def changed_files(self) -> list[str]:
        return [name for name, was in self.files.items() if _checksum(self.root / name) != was]

    def working_copy(self, name: str) -> WorkingCopy:
        return WorkingCopy(self.folder / name, self.snapshot, self.root, self.files)


def submit_project(
    scheduler: str, request: BatchRequest, words: Sequence[str], snapshot: bool
) -> SubmittedJob:
    """Queue a job that knows the project as it is now. `words` are the user's command."""
    cwd = os.getcwd()
    root = Path(project.project_root(cwd))
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}{SUFFIX * snapshot}"
    folder, command = root / _PARENT / name, zlib.crc32(os.fsencode("\0".join([cwd, *words])))
    _tidy(folder.parent, scheduler, command)
    names = _choose(root, words, snapshot)
    try:
        _write(folder, names, ProjectRecord(command=command, files=[]))
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        if snapshot:
            raise UsageError(f"cannot make a snapshot in {folder}: {error}") from None
    try:
        job = submit(scheduler, _naming(folder, request))
    except (UsageError, batch.JobRefused):  # After any other error, the job may be in the queue.
        shutil.rmtree(folder, ignore_errors=True)
        raise
    if snapshot:
        (folder / "job").write_text(f"{scheduler} {job.id}")
        say(_summary(root, names))
    return job


def describe(scheduler: str, request: BatchRequest, words: Sequence[str], snapshot: bool) -> str:
    """What `submit_project` would send."""
    if snapshot:
        root = Path(project.project_root(os.getcwd()))
        say(_summary(root, _choose(root, words, snapshot)))
        request = _naming(root / _PARENT / f"NAME{SUFFIX}", request)
    return batch.describe(scheduler, request)


def _naming(folder: Path, request: BatchRequest) -> BatchRequest:
    if folder.name.endswith(SUFFIX):  # Not in the environment, which -o export=NONE would drop.
        return replace(request, command=["env", f"{VARIABLE}={folder}", *request.command])
    return replace(request, env={**request.env, VARIABLE: str(folder)})


def _summary(root: Path, names: Sequence[str]) -> str:
    copied = {name.partition("/")[0] for name in names}
    left = sorted(
        f"{path.name}/"
        for path in root.iterdir()
        if path.name not in copied and path.name[0] not in "._" and path.is_dir()
    )
    others = f". The job uses {some(left, 8)} in place" if left else ""
    return f"the snapshot holds {counted(len(names), 'file')} of {root}{others}"


def _choose(root: Path, words: Sequence[str], snapshot: bool) -> list[str]:
    sizes: dict[str, int] = {}
    total = 0
    for name in project.source_files(str(root), _named_files(root, words, snapshot)):
        with suppress(OSError):
            sizes[name] = (root / name).lstat().st_size
            total += sizes[name]
        if total > LIMIT_MB << 20 or len(sizes) > MOST_FILES:
            if not snapshot:  # The nearest files will do to notice a change.
                return list(sizes)[:-1]
            largest = heapq.nlargest(3, sizes, key=sizes.__getitem__)
            raise UsageError(
                f"{root} is over a snapshot's limit of {LIMIT_MB} MB and {MOST_FILES:,} files, "
                f"with files such as {some([name, *largest])}",
                "add the folders of data to .gitignore, and the job uses them in place",
            )
    return list(sizes)


def _named_files(root: Path, words: Sequence[str], snapshot: bool) -> set[str]:
    """The code and settings that the command names."""
    texts = [text for word in words for text in (word, word.partition("=")[2])]
    texts += [f"{word.replace('.', '/')}.py" for word in words[:3]]  # As in python -m a.b
    found = set()
    for text in texts:
        if text.endswith((*project.CODE, ".json")) and os.path.isfile(text):
            if (path := Path(text).resolve()).is_relative_to(root):
                found.add(str(path.relative_to(root)))
            elif snapshot and text.endswith(".py") and text in words[:3]:
                raise UsageError(
                    f"{text} is outside {root}, which is what --snapshot copies",
                    "submit from the script's own project",
                )
    return found


def _write(folder: Path, names: Sequence[str], record: ProjectRecord) -> None:
    root, snapshot = folder.parents[2], folder / "files"
    make_ignored_folder(str(folder.parents[1]))
    folder.mkdir(parents=True)
    if copying := folder.name.endswith(SUFFIX):
        snapshot.mkdir()
        _copy_revision(root, snapshot, names)
    for name in names:
        with suppress(FileNotFoundError):  # A running job has removed it.
            number = _copy(root, snapshot, name) if copying else _checksum(root / name)
            record.files.append((os.fsencode(name), number))
    (folder / "record.json").write_bytes(msgspec.json.encode(record))


def _copy(root: Path, snapshot: Path, name: str) -> int:
    original, copy = root / name, snapshot / name
    copy.parent.mkdir(parents=True, exist_ok=True)
    if original.is_symlink():  # One that stays in the project must stay in the snapshot.
        target = Path(os.path.realpath(original))
        inside = target.is_relative_to(root)
        copy.symlink_to(os.path.relpath(target, original.parent) if inside else target)
    else:
        shutil.copy2(original, copy)
    return copy.lstat().st_mtime_ns


def _copy_revision(root: Path, snapshot: Path, names: Sequence[str]) -> None:
    """Have git tell the job, and so its records, the commit that was submitted."""
    in_copy = partial(git, str(snapshot))
    clone = "clone", "--quiet", "--shared", "--no-checkout", "--template=", str(root), "."
    if project.is_repository(str(root)) and in_copy(*clone) is not None:
        in_copy("read-tree", "HEAD")
        linked = set((in_copy("ls-files", "-z") or "").split("\0")[:-1]).difference(names)
        present = "\0".join(name for name in linked if os.path.lexists(root / name))
        in_copy("update-index", "--assume-unchanged", "-z", "--stdin", stdin=present)


def _checksum(path: Path) -> int:
    """Of a link, it covers the target's name only. A file that is gone has -1."""
    try:
        if path.is_symlink():
            return zlib.crc32(os.fsencode(path.readlink()))
        return size_and_crc32(path)[1]
    except OSError:
        return -1


def _tidy(parent: Path, scheduler: str, command: int) -> None:
    """Hand back what killed jobs wrote, and remove the folders that have long been unused."""
    due: list[tuple[bool, float, str, Submitted]] = []
    for folder in parent.glob("*"):
        with suppress(TorchcrewError, OSError):
            if not folder.name.endswith(SUFFIX):
                if _is_old(folder):
                    shutil.rmtree(folder)
            elif any(folder.glob("*.job")) or _is_old(folder):
                job, asked = Submitted(folder), (folder / "record.json").stat().st_mtime
                # A job with the same command may be about to resume from those files.
                due.append((job.record.command != command, asked, folder.name, job))
    for *_, job in heapq.nsmallest(_MOST_POLLS, due):
        with suppress(TorchcrewError, OSError):
            _tidy_snapshot(job, scheduler)


def _tidy_snapshot(job: Submitted, scheduler: str) -> None:
    def has_ended(note: Path) -> bool:
        kind, _, job_id = note.read_text().partition(" ")
        if note.name == "job":  # It names the first job, and under PBS others may have followed.
            for record in run_records.read_all():
                if (record.scheduler, record.first_job_id) == (kind, job_id):
                    job_id = next_job(record) or record.job_id or job_id
        return kind == scheduler and batch.SCHEDULERS[kind].poll(job_id).phase == "ended"

    (job.folder / "record.json").touch()  # The others are asked about first next time.
    if markers := list(job.folder.glob("*.job")):
        for marker in itertools.takewhile(has_ended, markers):
            _hand_back(marker)
    elif not (job.folder / "job").exists() or has_ended(job.folder / "job"):
        shutil.rmtree(job.folder)


def recover_outputs(cwd: str, job: str) -> None:
    """Move what a job wrote to the project, if it was killed. It is named as in "slurm 7"."""
    for root in (Path(cwd), *Path(cwd).parents):
        with suppress(TorchcrewError, OSError):
            for marker in (root / _PARENT).glob("*/*.job"):
                if marker.read_text() == job:
                    _hand_back(marker)


def _hand_back(marker: Path) -> None:
    say(f"what a killed job wrote moves from {marker.with_suffix('')} to the project")
    Submitted(marker.parent).working_copy(marker.stem).hand_back()


def _is_old(folder: Path) -> bool:
    return time.time() - folder.stat().st_mtime > _KEEP_SECONDS
