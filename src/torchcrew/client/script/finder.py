"""Find the modules that a script would import, without importing any."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder

from torchcrew.protocol.spec import Command
from torchcrew.system.installed import is_installed


class ModuleFinder:
    """Looks in `path`, as an import looks in sys.path."""

    def __init__(self, path: Iterable[str]) -> None:
        self._path = list(path)
        self._specs: dict[str, ModuleSpec | None] = {}

    @classmethod
    def for_command(cls, command: Command, cwd: str, python_path: str) -> "ModuleFinder":
        extra = (os.path.join(cwd, entry) for entry in python_path.split(":") if python_path)
        return cls([command.folder(cwd), *extra, *sys.path])

    def add_folders(self, folders: Iterable[str]) -> None:
        """They come right after the script's own."""
        self._path[1:1] = folders
        self._specs = {name: spec for name, spec in self._specs.items() if spec}

    def find(self, name: str) -> ModuleSpec | None:
        if name not in self._specs:
            self._specs[name] = None
            with suppress(ImportError, ValueError, OSError):
                self._specs[name] = self._search(name)
        return self._specs[name]

    def is_own(self, name: str) -> bool:
        """False for an installed module, and for a missing one, which other hosts may have."""
        if (spec := self.find(name)) is None:
            return False
        places = [spec.origin] if spec.has_location and spec.origin else _folders(spec)
        return not all(map(is_installed, places))

    def package_of(self, name: str) -> str:
        """Where its relative imports start. A package is its own."""
        spec = self.find(name)
        is_package = spec is not None and spec.submodule_search_locations is not None
        return name if is_package else name.rpartition(".")[0]

    def _search(self, name: str) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        if parent:
            outer = self.find(parent)
            return PathFinder.find_spec(last, _folders(outer)) if outer else None
        # An editable install may have a finder of its own.
        others = (each.find_spec(name, None) for each in sys.meta_path if each is not PathFinder)
        return PathFinder.find_spec(name, self._path) or next(filter(None, others), None)


def _folders(spec: ModuleSpec) -> list[str]:
    return list(spec.submodule_search_locations or ())
