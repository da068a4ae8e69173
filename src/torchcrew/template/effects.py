"""What an import does outside its module. A rank undoes each at its start, and repeats it later."""

import atexit
import logging
import operator
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

_warnings: Any = warnings
_LISTS = ((warnings, "filters"), (sys, "meta_path"), (sys, "path_hooks"), (sys, "path"))


class Effect:
    """One thing that an import has done."""

    def undo(self) -> None:
        pass

    def repeat(self, imported: str, importer: FrameType) -> None:
        """`importer` is the frame that has asked for the module `imported`."""
        raise NotImplementedError


@dataclass
class Export(Effect):
    """A change of the environment. None stands for no value."""

    name: str
    old: str | None
    new: str | None

    def repeat(self, imported: str, importer: FrameType) -> None:
        if os.environ.get(self.name) != self.old:  # Most of them only set a default.
            return
        if self.new is None:
            os.environ.pop(self.name, None)
        else:
            os.environ[self.name] = self.new


@dataclass
class Output(Effect):
    """Text for sys.stdout or sys.stderr."""

    stream: str
    text: str

    def repeat(self, imported: str, importer: FrameType) -> None:
        if stream := getattr(sys, self.stream):
            stream.write(self.text)


@dataclass
class Warned(Effect):
    """A warning, which a rank's own filters are to judge."""

    warning: warnings.WarningMessage
    place: dict[str, Any]  # The globals of the frame that it names.
    importer_of: str  # Set if it names whichever frame imports this module.

    def repeat(self, imported: str, importer: FrameType) -> None:
        warning = self.warning
        file, line, place = warning.filename, warning.lineno, self.place
        if self.importer_of == imported:
            file, line, place = importer.f_code.co_filename, importer.f_lineno, importer.f_globals
        registry = place.setdefault("__warningregistry__", {})
        module = place.get("__name__", "<string>")
        warnings.warn_explicit(warning.message, warning.category, file, line, module, registry)


@dataclass
class Logged(Effect):
    """A record for a logger, whose level and handlers a script may set before the import."""

    logger: logging.Logger
    record: logging.LogRecord

    def repeat(self, imported: str, importer: FrameType) -> None:
        if self.logger.isEnabledFor(self.record.levelno):
            now = logging.makeLogRecord({})
            for field in ("created", "msecs", "relativeCreated", "process"):
                setattr(self.record, field, getattr(now, field))
            self.logger.handle(self.record)


@dataclass
class AtExit(Effect):
    """A call that is due at exit."""

    function: Callable[..., object]
    args: tuple[object, ...]
    options: dict[str, object]

    def undo(self) -> None:
        atexit.unregister(self.function)

    def repeat(self, imported: str, importer: FrameType) -> None:
        atexit.register(self.function, *self.args, **self.options)


@dataclass
class ListChange(Effect):
    """Entries that have entered or left one of the interpreter's lists, by identity."""

    owner: object
    name: str
    first: list[object]
    last: list[object]
    removed: list[object]

    def undo(self) -> None:
        self._change([], [], [*self.first, *self.last])

    def repeat(self, imported: str, importer: FrameType) -> None:
        self._change(self.first, self.last, [*self.first, *self.last, *self.removed])

    def _change(self, first: list[object], last: list[object], removed: list[object]) -> None:
        entries, gone = getattr(self.owner, self.name), set(map(id, removed))
        entries[:] = [*first, *(each for each in entries if id(each) not in gone), *last]
        _warnings._filters_mutated()


class Lists:
    """The interpreter's lists that packages add to, as they were at the last look."""

    def __init__(self) -> None:
        self._copies = [list(getattr(owner, name)) for owner, name in _LISTS]

    def changes(self) -> list[ListChange]:
        found = []
        for (owner, name), old in zip(_LISTS, self._copies, strict=True):
            new = getattr(owner, name)
            if len(new) != len(old) or not all(map(operator.is_, new, old)):
                before, now = set(map(id, old)), set(map(id, new))
                middle = next((at for at, each in enumerate(new) if id(each) in before), 0)
                last = [each for each in new[middle:] if id(each) not in before]
                removed = [each for each in old if id(each) not in now]
                found.append(ListChange(owner, name, new[:middle], last, removed))
                old[:] = new
        return found


_AT_START = list(warnings.filters)


@contextmanager
def all_warnings() -> Iterator[None]:
    """For the block, lift the filters that the interpreter began with."""
    always = ("always", None, Warning, None, 0)
    lifted = ListChange(warnings, "filters", [], [always], list(_AT_START))
    lifted.repeat("", sys._getframe())
    try:
        yield
    finally:
        ListChange(warnings, "filters", [], list(_AT_START), [always]).repeat("", sys._getframe())
