"""What the template knows of the modules that it has imported."""

from collections.abc import Callable
from logging import Handler, Logger
from types import FunctionType, ModuleType
from typing import Any

from torchcrew.system.import_env import matters_at_import, may_be_read
from torchcrew.template.effects import Effect

Steps = dict[str | int, None]  # In their order: the modules that were imported, and the effects.


class Notes:
    """The journal writes these in the template, and a rank reads them."""

    def __init__(self) -> None:
        self.steps: dict[str, Steps] = {}
        self.targets: dict[str, Steps] = {}
        self.effects: list[Effect] = []
        self.origins: dict[str, str | None] = {}  # Of the top-level modules.
        self.extensions: set[str] = set()
        self.lazy: dict[str, int] = {}  # The number of names that each lazy module began with.
        # By variable or PREFIX*, then by module: the values that it saw.
        self.readers: dict[str, dict[str, dict[str, str]]] = {}
        self.exported: dict[str, str | None] = {}  # By other packages than torch.
        self.seekers: dict[str, set[str]] = {}  # Who has looked for each missing module.
        self.files: set[str] = set()  # What has been looked for in the working directory.
        self.loggers: dict[str, list[Logger]] = {}  # By the module that has made them.
        self.handlers: dict[str, list[tuple[Logger, Handler]]] = {}  # By the module that adds them.
        self.handler_seekers: set[str] = set()  # Those that have found none on the root logger.
        self.wrappers: list[tuple[str, Any]] = []  # Modules, and their patches of Python or torch.
        self.reseeders: list[Callable[[], object]] = []
        self.finalizable: list[tuple[str, Callable[[], object]]] = []  # Weak, with their modules.

    def add(self, name: str, module: Any, steps: Steps, origin: str | None) -> None:
        self.steps[name] = steps
        if "." not in name:
            self.origins[name] = origin
        if issubclass(type(module), ModuleType):
            members = namespace(module)
            if "__getattr__" in members or hasattr(type(module), "__getattr__"):
                self.lazy[name] = len(members)

    def index(self, effect: Effect) -> int:
        self.effects.append(effect)
        return len(self.effects) - 1

    def hand_over(self, failed: str, importer: str) -> None:
        for readers in self.readers.values():
            if failed in readers:
                readers.setdefault(importer, readers.pop(failed))
        for seekers in self.seekers.values():
            if failed in seekers:
                seekers.add(importer)

    def seen(self, variable: str) -> dict[str, str | None]:
        """The value that each of a variable's readers saw."""
        return {
            module: values.get(variable)
            for key in (variable, *(f"{variable[:end]}*" for end in range(1, len(variable) + 1)))
            if key in self.readers and self.covers(key, variable) and may_be_read(variable)
            for module, values in self.readers[key].items()
        }

    @staticmethod
    def covers(key: str, variable: str) -> bool:
        if key.endswith("*"):
            return variable.startswith(key[:-1]) and matters_at_import(variable, (variable,))
        return variable == key


def namespace(module: object) -> dict[str, Any]:
    """As vars(), which would load a lazy module. Empty for what has none."""
    try:
        members = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return members if type(members) is dict else {}


def home(value: object) -> str:
    """A module's name, or that of the module which defines a class or a function."""
    kind, name = type(value), None
    if issubclass(kind, ModuleType):
        name = namespace(value).get("__name__")
    elif issubclass(kind, type | FunctionType):
        name = getattr(value, "__module__", None)
    return name if type(name) is str else ""


def definer(value: object) -> str:
    """As `home`, even for a function that has taken on another's name by functools.wraps."""
    return str(value.__globals__.get("__name__")) if type(value) is FunctionType else home(value)


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_torch(module: str) -> bool:
    return package_of(module) == "torch"
