"""Notice that one package has replaced a function or a class of another.

A rank has the original until its script imports the replacement's module, which it may never do.
"""

import operator
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

from torchcrew.template.effects import Effect
from torchcrew.template.notes import Notes, definer, is_torch, namespace, package_of

# Packages wrap these two, which are looked up at each use. Other functions of Python and of torch
# may be bound anywhere, so a package that replaces one is left to the ranks.
_WRAPPED = (("warnings", "formatwarning"), ("torch", "compile"))


@dataclass
class Patch(Effect):
    """A new value for an attribute of a module or of a class."""

    owner: object
    name: str
    old: object
    new: object

    def undo(self) -> None:
        self._set(self.old)

    def repeat(self, imported: str, importer: FrameType) -> None:
        self._set(self.new)

    def _set(self, value: object) -> None:
        if issubclass(type(self.owner), type):
            setattr(self.owner, self.name, value)
        else:
            namespace(self.owner)[self.name] = value


class Patches:
    """What each module and its classes had when its import ended."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._originals: list[tuple[str, object, Mapping[str, Any], dict[str, Any]]] = []
        self._noted: set[tuple[int, str, int]] = set()

    def add(self, name: str, module: object) -> None:
        if is_torch(name) or package_of(name) in sys.stdlib_module_names:
            return  # A package that replaces one of theirs is left to the ranks.
        for value in self._add(name, module, namespace(module)).values():
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                self._add(name, value, vars(value))

    def wrappable(self) -> list[object]:
        return [namespace(sys.modules.get(module)).get(name) for module, name in _WRAPPED]

    def take_back(self, module: str, before: list[object]) -> Iterator[Patch]:
        """Undo a module's wrapping of what was `wrappable`, unless another was first."""
        for (owner, name), old, new in zip(_WRAPPED, before, self.wrappable(), strict=True):
            if new is old or old is None or package_of(module) == owner:
                continue
            if all(patch.name != name for _, patch in self._notes.wrappers):
                (patch := Patch(sys.modules[owner], name, old, new)).undo()
                self._notes.wrappers.append((module, patch))
                yield patch

    def _add(self, module: str, owner: object, members: Mapping[str, Any]) -> dict[str, Any]:
        originals = {key: value for key, value in members.items() if callable(value)}
        if originals:
            self._originals.append((module, owner, members, originals))
        return originals

    def survey(self) -> None:
        """Make each new patch an effect of the module that defines the replacement."""
        notes = self._notes
        for module, owner, members, originals in self._originals:
            if all(map(operator.is_, map(members.get, originals), originals.values())):
                continue
            for name, old in originals.items():
                new = members.get(name)
                source, key = definer(new), (id(owner), name, id(new))
                is_foreign = source in notes.steps and package_of(source) != package_of(module)
                if new is not old and is_foreign and key not in self._noted:
                    self._noted.add(key)
                    for each in self._holders(owner, name, new, source):
                        notes.steps[source][notes.index(Patch(each, name, old, new))] = None

    def _holders(self, owner: object, name: str, value: object, source: str) -> Iterator[object]:
        """`owner`, and the modules that have taken the replacement from it by an import."""
        yield owner
        for module, each, _, originals in self._originals if type(owner) is ModuleType else ():
            is_foreign = originals.get(name) is value and package_of(module) != package_of(source)
            if is_foreign and type(each) is ModuleType:
                yield each
