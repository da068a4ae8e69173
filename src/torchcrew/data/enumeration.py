"""Have `enumerate(loader)` go on counting in a resumed pass, if the loop relies on that.

A loop that tests `i == len(loader)` would otherwise skip its last update. One that adds an offset
of its own is right as it is, so the loop's source decides.
"""

import ast
import ctypes
import enum
import gc
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from types import FrameType, GeneratorType
from typing import Any

from torchcrew.errors import UsageError
from torchcrew.system.running_code import tree_of, variables_of

_PASSING_ON = "torchcrew", "tqdm"  # Their generators give one item for each batch.
_STEPS = re.compile(r"step\w*\(")
_LOGS = re.compile(
    r"(\b|_)(print|log|logger|logging|progress|writer?|format|set_(desc|post)\w+)[(._]"
)
# The ids of those that go on already, each with a generator that it holds. `zip` may hold several.
_continued: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class _Use(enum.Enum):
    """What a loop does with its index."""

    WITH_LENGTH = enum.auto()
    WITH_OFFSET = enum.auto()
    IN_UPDATES = enum.auto()  # As in `if i % 4 == 0: optimizer.step()`, or `if i == 500: break`.
    AS_PLACE = enum.auto()  # As in `i % 4`, or `set_rate(i, len(loader))`.
    AS_COUNT = enum.auto()  # Maybe of this run's steps, as in `total / (i + 1)`.
    WITH_LIMIT = enum.auto()  # Maybe that of this run, as in `i < steps_left`.


def continue_count(loader: Sized, done: Callable[[], int]) -> None:
    """Call it while the loop draws its first batch, which comes after `done()` others."""
    generators: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if "enumerate" in frame.f_code.co_names and (loop := _loop_at(frame)):
            _continue(_LoopSource(loop, frame, loader, done), generators, done)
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
    is_place = uses == {_Use.AS_PLACE} or (_Use.IN_UPDATES in uses and _Use.WITH_LIMIT not in uses)
    is_place &= all(each in _PASSING_ON for each in packages)
    if _Use.WITH_OFFSET in uses or not (is_place or _Use.WITH_LENGTH in uses):
        return
    if found := _enumerate_over(generators):
        counter, generator = found
        # Its first field is the next index, which it reads once it has the item.
        index = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
        if id(counter) not in _continued and (loop.call or index.value in (0, 1)):
            _continued[id(counter)] = generator
            index.value += done()
    elif loop.call and _Use.WITH_LENGTH in uses:
        raise UsageError(
            f"This pass resumes after {done()} batches, and the loop at line {loop.call.lineno} "
            "takes its index for the place in the whole pass, though it counts from the start "
            "again. Give enumerate the loader itself, or use the saved step in place of the index"
        )


def _enumerate_over(generators: list[FrameType]) -> tuple[object, object] | None:
    """The outermost one over these running generators, also through `zip`, and its generator."""
    for frame in reversed(generators):
        own = [each for each in gc.get_referrers(frame) if type(each) is GeneratorType]
        holders: list[Any] = own
        for kind in tuple, zip, None:
            found = gc.get_referrers(*holders)
            if counter := next((each for each in found if type(each) is enumerate), None):
                return counter, own[0]
            holders = [each for each in found if type(each) is kind]
    return None


class _LoopSource:
    """A loop such as `for i, batch in enumerate(loader)`, with the variables around it."""

    def __init__(
        self, loop: ast.For, frame: FrameType, loader: Sized, done: Callable[[], int]
    ) -> None:
        self._loop, self._loader, self._done = loop, loader, done
        self._variables, self._tree = variables_of(frame), tree_of(frame.f_code.co_filename)
        self._drawn = [node for node in ast.walk(loop.iter) if isinstance(node, ast.expr)]
        calls = (node for node in self._drawn if isinstance(node, ast.Call))
        self.call = next((each for each in calls if ast.unparse(each.func) == "enumerate"), None)

    def uses(self) -> Iterator[_Use]:
        starts = [*self.call.args[1:], *(k.value for k in self.call.keywords)] if self.call else []
        for start in starts:
            yield from self._use_with(ast.Add(), start)
        names = {ast.unparse(self._loop.target.elts[0])}  # type: ignore[attr-defined]
        scaled: set[str] = set()  # Of variables such as `update = i // 4`.
        guarded: dict[ast.AST, str] = {}  # The parts of each test, with the code that it guards.
        nodes = [node for statement in self._loop.body for node in ast.walk(statement)]
        logged = {part for node in nodes if _only_logs(node) for part in ast.walk(node)}
        for node in nodes:
            match node:
                case ast.If(ast.Compare(own, _, [ast.Constant(int())]), [*_, ast.Break()]) if (
                    _name_in(own) in names and _STEPS.search(ast.unparse(self._loop))
                ):
                    yield _Use.IN_UPDATES
                case ast.If(test, body):
                    guarded |= dict.fromkeys(ast.walk(test), "\n".join(map(ast.unparse, body)))
                case ast.Assign([alias], value) if _name_in(value) in names:
                    names.add(ast.unparse(alias))
                case ast.Assign([alias], value) if _is_scaled(value, names):
                    scaled.add(ast.unparse(alias))
                case ast.Expr(ast.Call() as call) | ast.Assign(_, ast.Call() as call):
                    given = [*call.args, *(each.value for each in call.keywords)]
                    has_both = names & {*map(_name_in, given)} and any(map(self._is_length, given))
                    if has_both and not _LOGS.search(ast.unparse(call)):
                        yield _Use.AS_PLACE
                case ast.BinOp(left, ast.Mod(), period) if _name_in(left) in names:
                    yield from self._use_in(period, guarded.get(node, ""))
                case (
                    ast.BinOp(left, operator, right)
                    | ast.AugAssign(left, operator, right)
                    | ast.Compare(left, [operator], [right])
                ):
                    sides = [(left, right), (right, left)]
                    for own, other in sides[:1] if isinstance(node, ast.AugAssign) else sides:
                        adds = isinstance(operator, ast.Add) and type(self._value(other)) is int
                        is_scaled = _name_in(own) in scaled or _is_scaled(own, names)
                        if _name_in(own) in names or (adds and is_scaled):
                            uses = set(self._use_with(operator, other))
                            yield from uses - {_Use.WITH_LENGTH} if node in logged else uses

    def _use_in(self, period: ast.expr, guarded: str) -> Iterator[_Use]:
        """A period does not count if it only logs, or if it begins with the resumed batch."""
        length = period.value if isinstance(period, ast.Constant) else self._value(period)
        if type(length) is int and length and not self._done() % length:
            return
        if self._is_length(period):
            yield _Use.WITH_LENGTH
        elif _STEPS.search(guarded):
            yield _Use.IN_UPDATES
        elif not _LOGS.search(guarded):
            yield _Use.AS_PLACE

    def _use_with(self, operator: ast.AST, other: ast.expr) -> Iterator[_Use]:
        is_written, is_test = isinstance(other, ast.Constant), isinstance(operator, ast.cmpop)
        sources = [_without_shift(each) for each in self._assigned_to(other)]
        if isinstance(operator, ast.Add) and _name_in(other):  # Its value may fit by chance.
            is_length = bool(sources) and all(
                self._is_length(e) and not _name_in(e) for e in sources
            )
        else:
            is_rest = any(isinstance(getattr(each, "op", None), ast.Sub) for each in sources)
            is_length = self._is_length(other, may_be_last=is_test and not is_rest)
        if is_length:
            yield _Use.WITH_LENGTH
        elif isinstance(operator, ast.Add | ast.Sub) and not is_written:
            yield _Use.WITH_OFFSET
        elif isinstance(rest := _without_shift(other), ast.BinOp) and self._is_length(rest.left):
            yield _Use.WITH_OFFSET if isinstance(rest.op, ast.Sub) else _Use.WITH_LIMIT
        elif isinstance(operator, ast.Div):
            yield _Use.AS_COUNT
        elif is_test and not is_written:
            yield _Use.WITH_LIMIT

    def _assigned_to(self, variable: ast.expr) -> Iterator[ast.expr]:
        for node in ast.walk(self._tree) if (name := _name_in(variable)) else ():
            match node:
                case ast.Assign([target], value) | ast.AugAssign(target, _, value):
                    if _name_in(target) == name:
                        yield value

    def _is_length(self, node: ast.expr, may_be_last: bool = False) -> bool:
        """Whether it is the loader's, or a multiple of that."""
        match node := _without_shift(node):
            case ast.BinOp(left, ast.Mult(), right):
                return self._is_length(left) or self._is_length(right)
            case ast.Call(ast.Name("len"), [held]):
                if isinstance(value := self._value(held), type(self._loader)):
                    return value is self._loader
                return ast.unparse(held) in map(ast.unparse, self._drawn)
        value = self._value(node)
        with suppress(TypeError):  # A stream may have no length.
            return type(value) is int and len(self._loader) in (value, value + may_be_last)
        return False

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Attribute(owner, name):
                return getattr(self._value(owner), "__dict__", {}).get(name)
            case ast.Subscript(owner, ast.Constant(key)):
                return held.get(key) if isinstance(held := self._value(owner), dict) else None
        return self._variables.get(getattr(node, "id", ""))


def _only_logs(node: ast.AST) -> bool:
    match node:
        case ast.If(_, body, []):
            return all(map(_only_logs, body))
        case ast.Expr(ast.Call(function)):
            return bool(_LOGS.search(f"{ast.unparse(function)}("))
    return False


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
    node = _without_shift(node)
    return ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) else None


def _is_scaled(node: ast.expr, names: set[str]) -> bool:
    """Whether it counts along with the index, as `i // 4`, `i * size` and `first + i` do."""
    match _without_shift(node):
        case ast.BinOp(left, ast.Add() | ast.Mult() | ast.FloorDiv(), right):
            return _name_in(left) in names or _name_in(right) in names
    return False
