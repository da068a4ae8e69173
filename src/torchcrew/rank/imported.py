"""Tell the agent which installed modules a rank imports, so that the next run can preload them."""

import sys
from collections.abc import Collection
from contextlib import suppress
from importlib.machinery import ModuleSpec

from torchcrew.system.installed import is_installed

_NEVER = {*sys.stdlib_module_names, "torchcrew"}
# Whether to report each of the template's modules. A look at one would copy its page into the rank.
_preloaded: dict[str, bool] = {}
preloaded_names: frozenset[str] = frozenset()


def note_preloaded(*, by_default: bool) -> None:
    """For the template, after its imports. Those that it makes `by_default` need no report."""
    global preloaded_names
    preloaded_names = frozenset(sys.modules)
    for name, module in sys.modules.copy().items():
        if name not in _preloaded:
            _preloaded[name] = not by_default and _is_installed_module(name, module)


class ImportedModules:
    """The names that are new in sys.modules at each look."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._count = 0

    def pass_over(self, coming: Collection[str]) -> None:
        """These are about to enter sys.modules, and need no look."""
        self._seen.update(coming)
        self._count += len(coming)

    def take(self) -> list[str]:
        if len(sys.modules) == self._count:
            return []
        modules = sys.modules.copy()
        new = [name for name in modules if name not in self._seen]
        self._seen.update(new)
        self._count = len(modules)
        return [name for name in new if _is_installed_module(name, modules[name])]


def _is_installed_module(name: str, module: object) -> bool:
    if name in _preloaded:
        return _preloaded[name]
    with suppress(AttributeError):
        spec = object.__getattribute__(module, "__spec__")  # getattr would load a lazy module.
        if isinstance(spec, ModuleSpec) and spec.name == name and spec.has_location:
            return name.partition(".")[0] not in _NEVER and is_installed(str(spec.origin))
    return False
