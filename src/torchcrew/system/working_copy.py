"""The folder in which a job runs its snapshot. It stands in for the project, and gives way to it.

It holds a copy of each file of the snapshot, and a link to everything else in the project, so
that relative paths find data and earlier outputs. What the job writes gets a second name in the
project while it runs, so that it is there however the job ends.
"""

import filecmp
import itertools
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchcrew.system.files import free_name, scan
from torchcrew.text import say

COPY, ORIGINAL = "TORCHCREW_SNAPSHOT_COPY", "TORCHCREW_SNAPSHOT_ORIGINAL"
_LEVELS_ABOVE = 2  # For paths such as ../../data.
_MOST_LINKS_ABOVE = 1000
_NOT_OURS_TO_MOVE = ("__pycache__", ".torchcrew")


def write_through(path: Path) -> Path:
    """In a working copy, have a folder that does not exist yet be made in the project itself."""
    if copy := os.environ.get(COPY):
        whole = path.resolve()
        missing = [each for each in (whole, *whole.parents) if not os.path.lexists(each)]
        if missing and missing[-1].is_relative_to(copy):
            original = Path(os.environ[ORIGINAL], missing[-1].relative_to(copy))
            with suppress(OSError):  # Another rank may be first.
                original.mkdir(parents=True, exist_ok=True)
                missing[-1].symlink_to(original)
        return path.resolve()  # A checkpoint may keep it for longer than the copy exists.
    return path


def act_on_originals() -> None:
    """Have this process remove and rename what our links stand for, and not the links."""
    copy, base = Path(os.environ[COPY]), Path(os.environ[ORIGINAL])

    def before(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("shutil.rmtree", "os.rmdir", "os.rename"):
            return
        with suppress(OSError, TypeError, ValueError):  # Not one of our links.
            if any(isinstance(each, int) and each >= 0 for each in arguments):
                return  # The path is relative to a descriptor.
            original = (link := _place(arguments[0])).readlink()
            if original != base / link.relative_to(copy) or original.is_symlink():
                return
            if event == "os.rmdir" and any(scan(original)):
                return  # It fails, and other jobs may be using the folder.
            # A file that only gets a new name stays in the project until the hand-back.
            moves = event == "os.rename" and _place(arguments[1]).parent != link.parent
            if moves or original.is_dir():
                _take_original(link)

    sys.addaudithook(before)


def _place(name: str | bytes | os.PathLike[str]) -> Path:
    """With no link in it but the last part."""
    path = Path(os.fsdecode(name))
    return path.parent.resolve() / path.name


def _take_original(link: Path) -> None:
    """Move a link's target to the place of the link."""
    link.readlink().rename(draft := link.with_name(f"{link.name}.moving"))
    link.unlink()
    draft.rename(link)


class WorkingCopy:
    """`folder` stands for `base`, which is the project's `root` or a little above it.

    `times` has the modification time of each file in `snapshot`. The file `marker` exists while
    the copy is whole, and names the job that uses it.
    """

    def __init__(self, folder: Path, snapshot: Path, root: Path, times: Mapping[str, int]) -> None:
        self.folder, self.marker = folder, folder.with_suffix(".job")
        self._snapshot = snapshot
        self.base = [root, *root.parents][: _LEVELS_ABOVE + 1][-1]
        self.root = self.place_of(root)
        self._times = {self.root / name: time for name, time in times.items()}
        above = {parent for path in (self.root / "_", *self._times) for parent in path.parents}
        self._folders = {each for each in above if each.is_relative_to(folder)}
        self._shown: dict[Path, int] = {}  # The inodes that `show` has put in the project.
        self._made: set[Path] = set()  # The folders that it has made for them.

    def place_of(self, original: Path) -> Path:
        return self.folder / original.relative_to(self.base)

    def build(self, job: str, cwd: Path) -> Path:
        """Returns the place of `cwd` in it."""
        self.hand_back()  # What an attempt that was killed has left.
        if self.marker.exists():  # Some of that cannot move, so the job goes on with it here.
            return self.place_of(cwd)
        shutil.copytree(self._snapshot, self.root, symlinks=True)
        for path in self._times:  # A file system may keep less of a time than it was given.
            with suppress(FileNotFoundError):
                os.utime(path, ns=(self._times[path],) * 2, follow_symlinks=False)
        draft = self.marker.with_suffix(".draft")
        draft.write_text(job)  # Whatever is older than the marker has a link.
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
            self._link_the_rest(folder)
        draft.rename(self.marker)
        return self.place_of(cwd)

    def show(self) -> None:
        """Give the job's files hard links in the project, and remove those of files that are gone.

        Whatever conflicts with the project, or cannot be linked, is left to `hand_back`.
        """
        present = set()
        for path, inode in self._written(self.folder):
            present.add(original := self._original(path))
            if self._shown.get(original) != inode:
                with suppress(OSError):
                    self._show_file(path, original)
        for original in self._shown.keys() - present:
            with suppress(OSError):
                is_gone = self._has_removed(original)
                if is_gone and self._shown.pop(original) == original.lstat().st_ino:
                    original.unlink()
        for original in sorted(self._made, reverse=True):
            if not os.path.lexists(self.place_of(original)):
                self._made.remove(original)
                with suppress(OSError):
                    original.rmdir()

    def hand_back(self) -> None:
        """Move what the job wrote to the project, and remove the copy unless some is left."""
        if self.marker.exists():
            for folder in self._folders:
                self._follow_renames(folder)
            if self.folder.exists() and not self._move_content(self.folder):
                return
            self.marker.unlink()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _original(self, path: Path) -> Path:
        return self.base / path.relative_to(self.folder)

    def _written(self, folder: Path) -> Iterator[tuple[Path, int]]:
        """The files that the job has made or changed, with their inodes."""
        for entry in scan(folder):
            path = Path(entry)
            if entry.name in _NOT_OURS_TO_MOVE or path == self.root / ".git":
                continue
            with suppress(FileNotFoundError):
                if entry.is_dir(follow_symlinks=False):
                    if not self._replaces_link(path, self._original(path)):
                        yield from self._written(path)
                elif entry.is_file(follow_symlinks=False) and not self._is_untouched(path):
                    yield path, path.lstat().st_ino

    def _has_removed(self, original: Path) -> bool:
        """Whether the job has. The copy may only be unreadable, or have been removed whole."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG(self.place_of(original).lstat().st_mode):
                return False
        return self.marker.exists() and self.root.exists()

    def _show_file(self, path: Path, original: Path) -> None:
        if not os.path.lexists(original):
            self._made.update(itertools.takewhile(lambda each: not each.exists(), original.parents))
            original.parent.mkdir(parents=True, exist_ok=True)
            os.link(path, original)
        elif self._shown.get(original) == original.lstat().st_ino or self._is_free(path, original):
            (draft := self.marker.with_suffix(".link")).unlink(missing_ok=True)
            os.link(path, draft)
            draft.replace(original)
        else:
            return
        self._shown[original] = original.lstat().st_ino

    def _is_free(self, path: Path, original: Path) -> bool:
        """Whether nobody else has changed it, and the job has not kept it under another name."""
        links = (Path(each) for at in self._folders for each in scan(at) if each.is_symlink())
        is_kept = (link.readlink() == original for link in links)
        return not (self._has_changed_outside(path, original) or any(is_kept))

    def _link_the_rest(self, folder: Path) -> None:
        inside = folder.is_relative_to(self.root)
        original = self._original(folder)
        for entry in itertools.islice(scan(original), None if inside else _MOST_LINKS_ABOVE):
            path = folder / entry.name
            is_later_code = inside and path.suffix == ".py" and path not in self._times
            if not (path in self._folders or entry.name in _NOT_OURS_TO_MOVE or is_later_code):
                with suppress(FileExistsError):
                    path.symlink_to(entry.path)
                    os.utime(path, ns=(0, 0), follow_symlinks=False)  # Tells it from the job's.

    def _follow_renames(self, folder: Path) -> None:
        """A job that renamed one of our links meant the file, as when last.pt becomes prev.pt."""
        for path in [] if folder.is_symlink() else [Path(entry) for entry in scan(folder)]:
            if path.is_symlink() and path.lstat().st_mtime_ns == 0:
                with suppress(OSError, ValueError):
                    was = self.place_of(target := path.readlink())
                    if not (was.is_symlink() and was.readlink() == target):
                        _take_original(path)

    def _is_untouched(self, path: Path) -> bool:
        return os.path.lexists(path) and path.lstat().st_mtime_ns == self._times.get(path)

    def _move_content(self, folder: Path) -> bool:
        """Whether nothing of the job's is left in it."""
        done = True
        for name in os.listdir(folder):
            path = folder / name
            if name == "__pycache__" or path == self.root / ".git" or self._is_untouched(path):
                continue
            try:
                done &= self._move(path, self._original(path))
            except OSError as error:
                say(f"{path} stays where it is, as it cannot move to the project: {error}")
                done = False
        return done

    def _move(self, path: Path, original: Path) -> bool:
        if path.is_symlink():
            if (target := path.readlink()) == original:
                return True
            if target.is_relative_to(self.folder):
                path.unlink()
                path.symlink_to(self._original(target))
        elif path.is_dir() and (original.is_dir() or not os.path.lexists(original)):
            if self._replaces_link(path, original):
                original.rename(beside := free_name(original))
                say(f"the job made {original} anew, so the earlier one is kept as {beside.name}")
            if path not in self._folders and not original.exists():
                with suppress(OSError):  # Another job may have just made it.
                    path.rename(original)
                    return True
            return self._move_content(path)
        original.parent.mkdir(parents=True, exist_ok=True)
        taken = os.path.lexists(original)
        if taken and os.path.samestat(path.lstat(), original.lstat()):  # It has been shown.
            path.unlink()
            place = original
        else:
            place = self._make_room(path, original) if taken else original
            shutil.move(path, place)
        if place == original and (submitted := self._submitted(path)):
            submitted.unlink(missing_ok=True)  # A requeue must see what this attempt wrote.
        return True

    def _submitted(self, path: Path) -> Path | None:
        return self._snapshot / path.relative_to(self.root) if path in self._times else None

    def _replaces_link(self, folder: Path, original: Path) -> bool:
        """As after `rm -rf out; mkdir out`, when the job's files must not mix with the old."""
        if folder in self._folders or folder.parent not in self._folders or original.is_symlink():
            return False
        was_linked = folder.is_relative_to(self.root) and folder.name not in _NOT_OURS_TO_MOVE
        began = self.marker.stat().st_mtime_ns
        return was_linked and original.exists() and original.stat().st_ctime_ns < began

    def _has_changed_outside(self, path: Path, original: Path) -> bool:
        ours, theirs, submitted = path.lstat(), original.lstat(), self._submitted(path)
        if stat.S_ISDIR(ours.st_mode) or stat.S_ISDIR(theirs.st_mode):
            return True
        if submitted and submitted.is_file() and original.is_file():
            return not filecmp.cmp(submitted, original, shallow=False)
        return theirs.st_mtime_ns > self.marker.stat().st_mtime_ns

    def _make_room(self, path: Path, original: Path) -> Path:
        """Where the job's file goes. It replaces only what nobody else has changed meanwhile."""
        if not self._has_changed_outside(path, original):
            if original.is_symlink() or path.is_symlink():
                original.unlink()  # Or the move would go through the link.
            return original
        ours, theirs, beside = path.lstat(), original.lstat(), free_name(original)
        submitted = self._submitted(path)
        is_edit = submitted and submitted.is_file() and original.is_file()
        stays = is_edit or stat.S_ISDIR(ours.st_mode) or stat.S_ISDIR(theirs.st_mode)
        if is_newer := not stays and ours.st_mtime_ns >= theirs.st_mtime_ns:
            original.rename(beside)
        whose = "the earlier one" if is_newer else "the job's"
        say(f"{original} has changed outside this job too, so {whose} is kept as {beside.name}")
        return original if is_newer else beside
