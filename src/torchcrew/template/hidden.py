"""Keep preloaded modules out of sys.modules, and bring each in when the script imports it."""

import _imp
import importlib
import marshal
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torchcrew.template.hooks import BOOTSTRAP, as_importlib
from torchcrew.template.notes import Notes, home, namespace

_find_and_load = BOOTSTRAP._find_and_load_unlocked
# Takes the module that is imported, and those that would come with it. Says whether they may.
Judge = Callable[[str, Collection[str]], bool]


class Hidden:
    """The modules that the template has imported, and that this process has yet to."""

    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        # The notes are all over the heap, and a rank copies the page of each object that it uses.
        # So it gets copies that lie together, whose names are not the interned ones.
        own: dict[Any, str] = {name: f"{name} "[:-1] for name in notes.steps if name in sys.modules}
        steps = {own[name]: [own.get(step, step) for step in notes.steps[name]] for name in own}
        self.steps: dict[str, list[str | int]] = marshal.loads(marshal.dumps(steps))
        self.modules = {name: sys.modules.pop(name) for name in self.steps}
        self._added: dict[str, dict[str, str]] = marshal.loads(marshal.dumps(self._attributes()))
        self.shown: set[str] = set()
        self.dropped: set[str] = set()  # Those that this process has imported for itself.
        self._judge: Judge | None = None
        self._on_shown: Callable[[], None] = lambda: None
        self._due: list[tuple[int, str]] = []  # Effects, and the import that each belongs to.
        self._withheld: dict[str, list[tuple[dict[str, Any], str, object]]] = {}
        BOOTSTRAP._find_and_load_unlocked = self._import

    def _attributes(self) -> dict[str, dict[str, str]]:
        """By module, the attributes that other imports have given it, and where each is from."""
        added: dict[str, dict[str, str]] = {}
        everything = sys.modules | self.modules
        for name, size in self.notes.lazy.items():
            for key, value in list(namespace(everything.get(name)).items())[size:]:
                if home(value) in self.modules:
                    added.setdefault(name, {})[key] = home(value)
        for name, module in self.modules.items():
            parent, _, key = name.rpartition(".")
            if namespace(everything.get(parent)).get(key, self) is module:
                added.setdefault(parent, {})[key] = name
        return added

    def put_back(self) -> None:
        BOOTSTRAP._find_and_load_unlocked = _find_and_load
        sys.modules.update(self.modules)

    def enter_rank(self, judge: Judge, on_shown: Callable[[], None]) -> None:
        """Undo the imports' effects. From now on each comes with its module."""
        self._judge, self._on_shown = judge, on_shown
        for effect in self.notes.effects:
            effect.undo()
        for name in self._added.keys() - self.steps.keys():
            self._withhold(name, namespace(sys.modules.get(name)))
        self._repeat_effects()  # A package's own handler for forks may have imported something.

    def closure(self, targets: Iterable[str]) -> set[str]:
        """The modules that come with these modules, or lazy attributes of modules."""
        found: dict[str | int, None] = {}
        for target in targets:
            parent, _, key = target.rpartition(".")
            self._walk(target if target in self.steps else "", found)
            self._walk(self._added.get(parent, {}).get(key, ""), found)
        return {name for name in found if isinstance(name, str)}

    def _walk(self, start: str, found: dict[str | int, None]) -> None:
        """Add what an import of `start` would execute, and the effects, in their order."""
        steps, shown = self.steps, self.shown
        pending: list[Iterator[str | int]] = [iter((start,))]
        while pending:
            for step in pending[-1]:
                if step in found or step in shown:
                    continue
                if isinstance(step, int):
                    found[step] = None
                elif step in steps:
                    found[step] = None
                    pending.append(iter(steps[step]))
                    break
            else:
                pending.pop()

    @as_importlib
    def _import(self, name: str, import_: Callable[[str], Any], **options: object) -> Any:
        if name in self.steps and name not in self.shown and name not in self.dropped:
            parent = name.rpartition(".")[0]
            if parent and parent not in sys.modules:
                BOOTSTRAP._call_with_frames_removed(import_, parent)
            if name in sys.modules or self._show(name):
                return sys.modules[name]
        return _find_and_load(name, import_, **options)

    def _show(self, name: str) -> bool:
        plan: dict[str | int, None] = {}
        with _import_lock():
            self._walk(name, plan)
            names = [each for each in plan if isinstance(each, str)]
            if self._judge and not self._judge(name, names):
                self.dropped.add(name)
                for logger, handler in self.notes.handlers.get(name, ()):  # It adds them again.
                    logger.removeHandler(handler)
                    logger.propagate = True
                return False
            self.shown.update(names)
            for each in names:
                for members, key, value in self._withheld.pop(each, ()):
                    members.setdefault(key, value)
            for each in self._added.keys() & names:
                self._withhold(each, namespace(self.modules[each]))
            if "logging.config" in sys.modules:  # It disables the loggers that exist already.
                for each in self.notes.loggers.keys() & names:
                    for logger in self.notes.loggers[each]:
                        logger.disabled = False
            sys.modules.update({each: self.modules[each] for each in names})
        self._due += [(step, name) for step in plan if isinstance(step, int)]
        if self._judge:
            self._repeat_effects()
        return True

    def _repeat_effects(self) -> None:
        due, self._due, importer = self._due, [], _importer()
        for index, imported in due:
            self.notes.effects[index].repeat(imported, importer)
        self._on_shown()

    def _withhold(self, name: str, members: dict[str, Any]) -> None:
        """Take a module's attributes away, if they are from modules that are still hidden."""
        added = self._added[name]
        held = {key: added[key] for key in added if added[key] not in self.shown and key in members}
        if not held:
            return
        for key, source in held.items():
            self._withheld.setdefault(source, []).append((members, key, members.pop(key)))
        own = members.get("__getattr__")

        # Preloaded code may use such an attribute with no import, as it did in the template.
        @as_importlib
        def __getattr__(key: str) -> object:
            if key in held and held[key] not in self.dropped:
                importlib.import_module(held[key])
                if key in members:
                    return members[key]
            if own:
                return own(key)
            raise AttributeError(f"module {name!r} has no attribute {key!r}")

        members["__getattr__"] = __getattr__

    def finalizable(self) -> list[object]:
        """The template's objects that this process would finalize, had it made them itself."""
        return [found() for module, found in self.notes.finalizable if module in self.shown]


@contextmanager
def _import_lock() -> Iterator[None]:
    _imp.acquire_lock()  # Unlike another lock, a fork waits for it.
    try:
        yield
    finally:
        _imp.release_lock()


def _importer() -> FrameType:
    frame = sys._getframe(3)
    while frame.f_back and "importlib" in frame.f_code.co_filename:
        frame = frame.f_back
    return frame
