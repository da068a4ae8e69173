"""Tell the agent which installed modules a rank imports, so that the next run can preload them."""

import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec

from torchcrew.diagnosis.sources import is_installed

_NEVER = {*sys.stdlib_module_names, "torchcrew"}


class ImportedModules:
    """The names that are new in sys.modules at each look."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._count = 0

    def take(self) -> list[str]:
        if len(sys.modules) == self._count:
            return []
        modules = sys.modules.copy()
        new = [name for name in modules if name not in self._seen]
        self._seen.update(new)
        self._count = len(modules)
        return [name for name in new if _is_installed_module(name, modules[name])]


def _is_installed_module(name: str, module: object) -> bool:
    with suppress(AttributeError):
        spec = object.__getattribute__(module, "__spec__")  # getattr would load a lazy module.
        if isinstance(spec, ModuleSpec) and spec.name == name and spec.has_location:
            return name.partition(".")[0] not in _NEVER and is_installed(str(spec.origin))
    return False
