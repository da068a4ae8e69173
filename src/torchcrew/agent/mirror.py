"""This host's copy of a project folder that it does not share with the user."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from torchcrew.errors import TorchcrewError
from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import Project, RunSpec
from torchcrew.system.files import free_name
from torchcrew.system.installed import in_site_packages


class Mirror:
    """A temporary folder that stands in for the project's root."""

    def __init__(self, project: Project, name: str) -> None:
        parent = os.path.expandvars(project.parent or os.environ.get("SCRATCH", "")) or None
        try:
            made = tempfile.mkdtemp(prefix=f"torchcrew-{name}-", dir=parent)
        except OSError as error:
            raise TorchcrewError(
                f"cannot make a folder for the code in {parent}: {error.strerror}; "
                "name another with the option sync_dir"
            ) from None
        self._root = project.root
        self._folder = Path(made).resolve()
        self._copied: dict[Path, tuple[int, int] | None] = {}  # With the stamp of our copy.
        self._error = ""

    def write(self, chunk: m.FileChunk) -> None:
        try:
            path = self._inside(chunk.path)
            if chunk.first:
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.is_file() and _stamp(path) != self._copied.get(path):  # A run wrote it.
                    path.rename(free_name(path))
                path.unlink(missing_ok=True)
            try:
                with path.open("ab") as file:
                    file.write(chunk.data)
            finally:
                self._copied[path] = _stamp(path)
            path.chmod(chunk.mode & 0o777 | 0o600)
        except (OSError, TorchcrewError) as error:
            self._error = f"cannot copy {chunk.path}: {error}"

    def commit(self, removed: Sequence[str]) -> None:
        for name in removed:
            self._remove(self._inside(name))
        error, self._error = self._error, ""
        if error:
            raise TorchcrewError(error)

    def remove(self) -> None:
        """Only what we copied: whatever the runs wrote here is the user's."""
        for path in list(self._copied):
            self._remove(path)
        with suppress(OSError):
            self._folder.rmdir()

    def relocate(self, spec: RunSpec, env: dict[str, str]) -> tuple[RunSpec, dict[str, str]]:
        """The same run, with paths under the user's folder pointing into this copy."""
        command, logs = spec.command, spec.logs
        moved = replace(
            spec,
            cwd=self._move(spec.cwd),
            command=replace(
                command,
                target=self._move(command.target),
                args=tuple(map(self._move, command.args)),
            ),
            logs=replace(logs, directory=logs.directory and self._move(logs.directory)),
            import_path=tuple(map(self._move, spec.import_path)),
        )
        if moved.cwd != spec.cwd:
            os.makedirs(moved.cwd, exist_ok=True)
        if path := env.get("PYTHONPATH"):
            env = {**env, "PYTHONPATH": ":".join(map(self._move, path.split(":")))}
        return moved, env

    def _move(self, path: str) -> str:
        # A virtual environment inside the project is not copied, and stays where it is.
        if f"{path}/".startswith(f"{self._root}/") and not in_site_packages(path):
            return f"{self._folder}{path[len(self._root) :]}"
        return path

    def _inside(self, name: str) -> Path:
        path = self._folder / name
        if path.name == ".." or not path.parent.resolve().is_relative_to(self._folder):
            raise TorchcrewError(f"{name} lies outside {self._folder}")
        return path

    def _remove(self, path: Path) -> None:
        if path not in self._copied or _stamp(path) not in (self._copied.pop(path), None):
            return
        with suppress(OSError):
            path.unlink(missing_ok=True)
            for cache in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                cache.unlink()
        with suppress(OSError):
            (path.parent / "__pycache__").rmdir()
        with suppress(OSError):
            while (path := path.parent) != self._folder:
                path.rmdir()


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        found = path.lstat()
        return found.st_mtime_ns, found.st_size
    return None
