"""Have `enumerate(loader)` go on counting in a resumed pass, if the loop relies on that.

A loop that tests `i == len(loader)` would otherwise skip its last update. One that adds an offset
of its own is right as it is, so the loop's source decides.
"""

import ast
import ctypes
import enum
import gc
import inspect
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from types import FrameType, GeneratorType
from typing import Any

from torchcrew.errors import UsageError
from torchcrew.system.running_code import tree_of, variables_of

_PASSING_ON = "torchcrew", "tqdm"  # Their generators give one item for each batch.


class _Use(enum.Enum):
    """What a loop does with its index."""

    WITH_LENGTH = enum.auto()
    WITH_OFFSET = enum.auto()
    IN_PERIODS = enum.auto()  # As in `i % 4`.
    AS_COUNT = enum.auto()  # Maybe of this run's steps, as in `total / (i + 1)`.


def continue_count(loader: Sized, done: Callable[[], int]) -> None:
    """Call it while the loop draws its first batch, which comes after `done()` others."""
    generators: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if "enumerate" in frame.f_code.co_names and (loop := _loop_at(frame)):
            _continue(_LoopSource(loop, variables_of(frame), loader), generators, done)
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return
        generators.append(frame)
        frame = frame.f_back


def _loop_at(frame: FrameType) -> ast.For | None:
    for node in ast.walk(tree_of(frame.f_code.co_filename)):
        match node:
            case ast.For(ast.Tuple([ast.Name(), _]), drawn):
                if node.lineno <= frame.f_lineno <= (drawn.end_lineno or 0):
                    return node
    return None


def _continue(loop: "_LoopSource", generators: list[FrameType], done: Callable[[], int]) -> None:
    uses = set(loop.uses())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in generators)
    is_periodic = uses == {_Use.IN_PERIODS} and all(each in _PASSING_ON for each in packages)
    if _Use.WITH_OFFSET in uses or not (is_periodic or _Use.WITH_LENGTH in uses):
        return
    if counter := _enumerate_over(generators):
        # Its first field is the next index, which it reads once it has the item.
        index = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
        if loop.call or index.value in (0, 1):
            index.value += done()
    elif loop.call and not is_periodic:
        raise UsageError(
            f"This pass resumes after {done()} batches, and the loop at line {loop.call.lineno} "
            "takes its index for the place in the whole pass, though it counts from the start "
            "again. Give enumerate the loader itself, or use the saved step in place of the index"
        )


def _enumerate_over(generators: list[FrameType]) -> object | None:
    """The outermost one that draws from these running generators, also through `zip`."""
    for frame in reversed(generators):
        holders: list[Any] = [
            each for each in gc.get_referrers(frame) if type(each) is GeneratorType
        ]
        for kind in tuple, zip, None:
            found = gc.get_referrers(*holders)
            if counter := next((each for each in found if type(each) is enumerate), None):
                return counter
            holders = [each for each in found if type(each) is kind]
    return None


class _LoopSource:
    """A loop such as `for i, batch in enumerate(loader)`, with the variables around it."""

    def __init__(self, loop: ast.For, variables: dict[str, Any], loader: Sized) -> None:
        self._loop, self._variables, self._loader = loop, variables, loader
        self._drawn = [node for node in ast.walk(loop.iter) if isinstance(node, ast.expr)]
        calls = (node for node in self._drawn if isinstance(node, ast.Call))
        self.call = next((each for each in calls if ast.unparse(each.func) == "enumerate"), None)

    def uses(self) -> Iterator[_Use]:
        starts = [*self.call.args[1:], *(k.value for k in self.call.keywords)] if self.call else []
        for start in starts:
            yield from self._use_with(ast.Add(), start, is_left=True)
        names = {ast.unparse(self._loop.target.elts[0])}  # type: ignore[attr-defined]
        for node in (each for statement in self._loop.body for each in ast.walk(statement)):
            match node:
                case ast.Assign([ast.Name(alias)], value) if _name_in(value) in names:
                    names.add(alias)
                case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                    for own, other in (left, right), (right, left):
                        if _name_in(own) in names:
                            yield from self._use_with(operator, other, own is left)

    def _use_with(self, operator: ast.AST, other: ast.expr, is_left: bool) -> Iterator[_Use]:
        is_written = isinstance(other, ast.Constant)
        if self._is_length(other, may_be_last=isinstance(operator, ast.cmpop)):
            yield _Use.WITH_LENGTH
        elif isinstance(operator, ast.Add | ast.Sub) and not is_written:
            yield _Use.WITH_OFFSET
        elif isinstance(operator, ast.Mod) and is_left:
            yield _Use.IN_PERIODS
        elif isinstance(operator, ast.Div) or (isinstance(operator, ast.cmpop) and not is_written):
            yield _Use.AS_COUNT

    def _is_length(self, node: ast.expr, may_be_last: bool = False) -> bool:
        """Whether it is the loader's, or a multiple of that."""
        match node := _without_shift(node):
            case ast.BinOp(left, ast.Mult(), right):
                return self._is_length(left) or self._is_length(right)
            case ast.Call(ast.Name("len"), [held]):
                is_drawn = ast.unparse(held) in map(ast.unparse, self._drawn)
                return is_drawn or self._value(held) is self._loader
        value = self._value(node)
        with suppress(TypeError):  # A stream may have no length.
            return type(value) is int and len(self._loader) in (value, value + may_be_last)
        return False

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Attribute(owner, name):
                return getattr(self._value(owner), "__dict__", {}).get(name)
        return self._variables.get(getattr(node, "id", ""))


def _without_shift(node: ast.expr) -> ast.expr:
    match node:
        case (
            ast.BinOp(inner, ast.Add() | ast.Sub(), ast.Constant())
            | ast.BinOp(ast.Constant(), ast.Add(), inner)
            | ast.Call(ast.Name("int" | "float"), [inner])
        ):
            return _without_shift(inner)
    return node


def _name_in(node: ast.expr) -> str | None:
    return getattr(_without_shift(node), "id", None)
