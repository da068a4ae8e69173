"""Let each rank make an assignment that reads its own variables, so that the module can be shared.

Lightning has one: `rank_zero_only.rank = getattr(rank_zero_only, "rank", _get_rank() or 0)`.
It must stand at a module's top level, do nothing but read the environment, and give a whole
number. In the template a placeholder takes the number's place, and an import that uses, copies or
replaces that is left to the ranks.
"""

import ast
import dis
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType, FunctionType
from typing import Any

from torchcrew.template.effects import Effect
from torchcrew.template.notes import namespace

_READING_NAMES = {"os": os, "environ": os.environ, "getenv": os.getenv, "get": None, "int": int}
_ACTS = ("STORE_GLOBAL", "STORE_NAME", "STORE_ATTR", "STORE_SUBSCR", "DELETE", "IMPORT", "MAKE_")
_NOT_USES = ("__class__", "__doc__", "__init__", "__init_subclass__", "__new__", "__subclasshook__")


class Deferred(Effect):
    """The assignment that `frame` is executing. It raises ValueError for one that cannot wait."""

    def __init__(self, frame: FrameType, on_use: Callable[[], None]) -> None:
        self._members, self._on_use = frame.f_globals, on_use
        self._bound: dict[str, object] = {}  # The globals that it needs.
        match statement := _statement_at(frame):
            case ast.Assign([ast.Name(key)], value):
                self._holder = self._members
            case ast.Assign([ast.Attribute(ast.Name(owner), key)], value) if (
                type(self._members.get(owner)) is FunctionType
            ):
                self._bound[owner] = self._members[owner]
                self._holder = namespace(self._members[owner])
                match value:
                    case ast.Call(ast.Name("getattr"), [ast.Name(a), ast.Constant(b), default]):
                        value = default if (a, b) == (owner, key) else value
                    case _:
                        pass
            case _:
                raise ValueError("it is not an assignment")
        self._key, file = key, frame.f_code.co_filename
        is_new = self._key not in self._holder and "getattr" not in self._members
        if not (is_new and self._only_reads(compile(ast.Expression(value), file, "eval"))):
            raise ValueError("it may do more than read")
        self._code = compile(ast.Module([statement], []), file, "exec")
        self._lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
        self._placeholder: object = None
        self._references = 0
        self.is_running = True
        frame.f_trace = self._on_step
        sys.settrace(lambda *_: None)

    def _only_reads(self, code: CodeType, callers: tuple[str, ...] = ()) -> bool:
        if any(step.opname.startswith(_ACTS) for step in dis.get_instructions(code)):
            return False
        for name in code.co_names:
            value = self._bound[name] = self._members.get(name)
            if name in _READING_NAMES and (value is None or value is _READING_NAMES[name]):
                continue
            if type(value) is not FunctionType or value.__globals__ is not self._members:
                return False
            has_state = value.__closure__ or value.__defaults__ or value.__kwdefaults__
            if (
                has_state
                or name in callers
                or not self._only_reads(value.__code__, (*callers, name))
            ):
                return False
        return True

    def _on_step(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line" and frame.f_lineno in self._lines:
            return self._on_step
        sys.settrace(None)
        self.is_running, frame.f_trace = False, None
        if type(number := self._holder.get(self._key)) is int:
            self._holder[self._key] = self._placeholder = _placeholder(number, self._on_use)
            self._references = sys.getrefcount(self._placeholder)
        else:
            self._on_use()
        return None

    def is_touched(self) -> bool:
        """Whether its placeholder has been copied or replaced, or a global that it needs."""
        return self._placeholder is not None and (
            sys.getrefcount(self._placeholder) != self._references
            or self._holder.get(self._key) is not self._placeholder
            or any(self._members.get(name) is not value for name, value in self._bound.items())
        )

    def undo(self) -> None:
        self._holder.pop(self._key, None)

    def repeat(self, imported: str, importer: FrameType) -> None:
        exec(self._code, self._members)


def _statement_at(frame: FrameType) -> ast.stmt | None:
    """None unless it has its lines to itself."""
    with suppress(OSError, SyntaxError), open(frame.f_code.co_filename, "rb") as file:
        body = ast.parse(file.read()).body
        for at, each in enumerate(body):
            if each.lineno <= frame.f_lineno <= (end := each.end_lineno or 0):
                return None if any(after.lineno == end for after in body[at + 1 :]) else each
    return None


def _placeholder(number: int, on_use: Callable[[], None]) -> object:
    """It acts as the number, and tells of each time that it does."""

    def method(name: str) -> Callable[..., object]:
        def use(_: object, *args: object) -> object:
            on_use()
            return getattr(number, name)(*args)

        return use

    names = [name for name in dir(int) if name[:2] == "__" and name not in _NOT_USES]
    return type("int", (), {name: method(name) for name in names})()
