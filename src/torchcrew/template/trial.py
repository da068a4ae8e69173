"""Import modules under watch, and find those that spoil the template for its forks."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

import msgspec

from torchcrew.system.import_env import matters_at_import
from torchcrew.system.import_record import why_left
from torchcrew.system.installed import is_installed
from torchcrew.template.hooks import replaced
from torchcrew.template.notes import is_torch, namespace, package_of
from torchcrew.template.preload import CUDA_CHECK, EXTRAS, Loaded, last_line
from torchcrew.template.side_effects import Functions, ProcessState, shared_memory
from torchcrew.torch_private.forking import COMPILER

FATAL = "ends or blocks the process that imports it"


class Findings(msgspec.Struct):
    """What a template that is spoiled passes on to its spare."""

    left: dict[str, str] = {}
    instead: dict[str, list[str]] = {}  # The sound modules that each target imported.
    variables: list[str] = []  # Those that the imports which are left have set.
    error: str = ""  # Of a target that the user has asked for.
    lacks_culprit: bool = False  # It is not known which of the targets has spoiled it.


class Refused(BaseException):
    """Ends an import before a module that must not run in the template."""


class Trial:
    """Some imports under watch. Once one has spoiled the process, the rest only yield findings."""

    def __init__(self, loaded: Loaded, left: dict[str, str], required: tuple[str, ...]) -> None:
        self._loaded, self._known, self._required = loaded, left, required
        self.is_spoiled = False
        self._found = Findings()
        self._stack: list[str] = []  # The target, and then the modules that are executing.
        self._executed: dict[str, list[str]] = {}  # By target, in the order in which they ended.
        self._importers: dict[str, list[str]] = {}  # The stack above each of those.
        self._setters: dict[str, str] = {}  # The module that set each variable.
        self._raised: dict[str, BaseException] = {}

    def run(self, target: str, changing: list[str]) -> None:
        loaded, journal = self._loaded, self._loaded.journal
        self._stack, self._executed[target] = [target], []
        self._is_strict = target not in (*self._required, COMPILER, *EXTRAS)
        if not self._is_strict:
            self.check_slowly(blame=False)
            loaded.functions = None
        elif not loaded.functions:
            loaded.functions, loaded.mapped = Functions(sys.modules.copy()), shared_memory()
        journal.changing = dict.fromkeys(changing, ())
        loaded.on_obstacle = lambda module, reason: self._leave(f"{module} {reason}")
        with loaded.importing(target, self._around), self._watching():
            try:
                _import(target)
            except Refused:
                pass
            except BaseException as error:  # noqa: BLE001 - A rank that needs it will raise it.
                self._on_failure(target, error)
            self._check()
        loaded.has_guessed |= bool(self._executed[target]) and self._is_strict

    def check_slowly(self, *, blame: bool) -> None:
        """Look for shared memory and replaced functions. With `blame`, they are the last target's.

        It takes too long to do after each target, until some target is known to be at fault.
        """
        loaded = self._loaded
        if not loaded.functions or (self.is_spoiled and not blame):
            return
        before, loaded.mapped = loaded.mapped, shared_memory()
        culprits, what = None, "maps shared memory" if loaded.mapped - before else ""
        if found := loaded.functions.replaced():
            what, source = f"replaces {found[0]}", getattr(found[1], "__globals__", {})
            culprits = self._importers.get(source.get("__name__", ""))
        if culprits or (what and blame):
            culprits = culprits or self._stack
            self._leave(f"{culprits[-1]} {what}", culprits)
        elif what:
            self.is_spoiled = self._found.lacks_culprit = True

    def conclude(self) -> Findings:
        found = self._found
        if not self.is_spoiled:
            return found
        left, edges = self._known | found.left, self._loaded.journal.imports
        names = [name for target, modules in self._executed.items() for name in (*modules, target)]
        count = -1
        while count != len(left):  # What imports a module that is left, is left too.
            count = len(left)
            for name in names:
                reasons = (why_left(each, left) for each in edges.get(name, ()))
                if not why_left(name, left) and (reason := next(filter(None, reasons), "")):
                    left[name] = found.left[name] = reason
        for target, modules in self._executed.items():
            if why_left(target, left):
                found.instead[target] = [name for name in modules if not why_left(name, left)]
        variables = [name for name, by in self._setters.items() if why_left(by, left)]
        found.variables = [name for name in variables if matters_at_import(name, variables)]
        return found

    def _leave(self, reason: str, modules: list[str] | None = None) -> None:
        self.is_spoiled = True
        for name in modules or self._stack:
            if not why_left(name, self._known):
                self._found.left.setdefault(name, reason)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        argv = _Arguments(sys.argv, lambda: self._leave(f"{self._stack[-1]} reads sys.argv"))
        self._state, self._variables = ProcessState(), _variables()
        with replaced(sys, "argv", argv):
            yield
        argv.on_read = lambda: None

    @contextmanager
    def _around(self, spec: ModuleSpec) -> Iterator[None]:
        name, stack = spec.name, self._stack
        package = name.partition(".")[0]
        # A look at each module would cost a tenth of the import. A module that is left takes its
        # importers with it, and the others of its package are tried one by one.
        is_entry = len(stack) == 1 or package != stack[-1].partition(".")[0]
        is_entry &= package not in sys.stdlib_module_names
        if is_entry:
            self._check()
        stack.append(name)
        try:
            self._admit(spec)
            yield
            if _holds_environment(name) and self._is_strict:
                self._leave(f"{name} keeps a copy of the environment")
            self._executed[stack[0]].append(name)
            self._importers[name] = list(stack)
            if self._stack[0] not in (COMPILER, *EXTRAS):
                self._loaded.note_file(spec)
        except BaseException as error:
            self._raised[name] = error
            raise
        finally:
            if is_entry:
                self._check()
            stack.pop()

    def _admit(self, spec: ModuleSpec) -> None:
        target = self._stack[0]
        if place := _own_place(spec):
            self._leave(f"{spec.name} is your own code")
            if target in self._required and len(self._stack) == 2:
                self._found.error = (
                    f"cannot preload {target}: {place} is not in site-packages, and edits to it "
                    "would go unnoticed. Preload only the heavy packages that it imports"
                )
            raise Refused
        if reason := why_left(spec.name, self._known):
            self._leave(reason)  # It still runs, to show what its importers import next.
            if reason.endswith(FATAL):
                raise Refused

    def _check(self) -> None:
        module = self._stack[-1]
        if change := self._state.change(settings=self._is_strict):
            self._leave(f"{module} {change}")
        if (variables := _variables()) != self._variables:
            names = {name for name, _ in variables.items() ^ self._variables.items()}
            self._setters |= dict.fromkeys(map(os.fsdecode, names), module)
            self._variables = variables

    def _on_failure(self, target: str, error: BaseException) -> None:
        failed = [name for name, raised in self._raised.items() if raised is error]
        is_missing = isinstance(error, ModuleNotFoundError) and not failed
        if target in self._required and target not in self._found.left:
            cause = f"it is not installed for {sys.executable}" if is_missing else last_line(error)
            self._found.error = f"cannot preload {target}: {cause}"
        # Not the error's message, which may hold a variable's value.
        what = "is not installed" if is_missing else f"raises {type(error).__name__}"
        reason = f"{(failed or [target])[0]} {what}"
        if failed or self._executed[target]:
            self._leave(reason, [target, *failed])
        else:  # No code has run.
            self._found.left.setdefault(target, reason)


def _import(target: str) -> None:
    parent, _, attribute = target.rpartition(".")
    if parent and target not in sys.modules:
        package = importlib.import_module(parent)
        if not (hasattr(package, "__path__") and importlib.util.find_spec(target)):
            getattr(package, attribute)
            return
    importlib.import_module(target)


def _own_place(spec: ModuleSpec) -> str:
    """Where the module is, if it is one that the user may edit."""
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    if "." not in spec.name:  # An editable install can be a link in site-packages.
        tops = spec.submodule_search_locations or places
        places += [os.path.realpath(top) for top in tops if top and os.path.islink(top)]
    if is_torch(spec.name) or package_of(spec.name) in sys.stdlib_module_names:
        return ""
    return next((place for place in places if place and not is_installed(place)), "")


def _holds_environment(module: str) -> bool:
    values = namespace(sys.modules.get(module)).values()
    return any(type(value) is dict and CUDA_CHECK in value for value in values)


def _variables() -> dict[bytes, bytes]:
    return dict(os.environ._data)  # type: ignore[attr-defined]  # Unseen by the journal.


class _Arguments(list[str]):
    """A sys.argv that tells when it is read."""

    def __init__(self, words: list[str], on_read: Callable[[], None]) -> None:
        super().__init__(words)
        self.on_read = on_read

    def __getitem__(self, index: Any) -> Any:
        self.on_read()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.on_read()
        return super().__iter__()

    def __contains__(self, word: object) -> bool:
        self.on_read()
        return super().__contains__(word)

    def __len__(self) -> int:
        self.on_read()
        return super().__len__()
