"""Whether the code that follows `autosave` in the loop's body changes the saved state.

An evaluation may be cut short the first time that it runs, so only its source can tell. That is
read with each name bound to what it holds now, and on into the functions that it calls.
"""

import ast
import functools
import inspect
import itertools
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from torch import GradScaler, Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchcrew.checkpoint.adapters import DictState
from torchcrew.checkpoint.capture import State, is_history, models_in
from torchcrew.data.loader import ShardedLoader
from torchcrew.system.installed import is_installed
from torchcrew.system.running_code import tree_of, variables_of

_Names = dict[str, list[Any]]  # What each may hold.
_CONTAINERS = dict, list, tuple, set, deque
_MUTABLE = *_CONTAINERS, Tensor, GradScaler
_MUTATORS = {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "popleft", "remove"}
_MUTATORS |= {"setdefault", "update", "__setitem__", "add_", "copy_", "fill_", "mul_", "zero_"}
_ANY_ATTRIBUTE = "__dict__", "asdict", "vars"
_NOT_READ = nn.Module, nn.Parameter, ShardedLoader, type
_LOOPS = ast.For, ast.AsyncFor, ast.While
_MOST_ITEMS, _MOST_CALLS = 64, 8  # Of a container, and within each other.


def changed_after(frame: FrameType, state: State) -> str | None:
    """The name of what the rest of the loop's body changes, or "". None if it is unreadable."""
    try:
        return _changed_after(frame, state)
    except Exception:  # noqa: BLE001 (any object may be met, and none may end the training)
        return None


def _changed_after(frame: FrameType, state: State) -> str | None:
    reader, caller = _Reader(state, _package(frame.f_globals)), frame
    while reader.is_own(caller.f_code, caller.f_globals):
        if (body := _body_of(caller.f_code, caller.f_code.co_filename)) is None:
            return None
        rest, has_loop = _rest_of(body, caller.f_lineno)
        reader.read(rest, {name: [value] for name, value in variables_of(caller).items()})
        if has_loop:  # A call at the top of the body is followed by the step, which a resume takes.
            return "" if reader.trains else reader.changed
        if caller.f_back is None:
            break
        caller = caller.f_back
    return ""


def may_steer(state: State) -> bool:
    """Whether it holds what evaluations usually change."""
    return any(isinstance(each, ReduceLROnPlateau | DictState) for each in state.values())


class _Row(list[list[Any]]):
    """A tuple that the code would build: what each of its places may hold."""


class _Reader:
    """Goes through statements, and notes the first saved object that they change."""

    def __init__(self, state: State, package: str) -> None:
        self.changed, self.trains = "", False
        self._package = package
        self._saved: dict[int, tuple[str, Any]] = {}  # By id: its owner's name, and itself.
        self._results: dict[object, list[Any]] = {}  # By function and arguments.
        self._returning: list[list[Any]] = []  # Those of the functions that are being read.
        self._models = {id(each): name for name, each in models_in(state).items()}
        for name, value in state.items():
            self._add(name, value.values if isinstance(value, DictState) else value)

    def _add(self, name: str, value: Any) -> None:
        if id(value) in self._saved or isinstance(value, _NOT_READ) or is_history(value):
            return
        if isinstance(value, Optimizer):
            self._add(name, value.param_groups)
        elif isinstance(value, (*_CONTAINERS, Tensor)) or hasattr(type(value), "state_dict"):
            self._saved[id(value)] = name, value
            members = getattr(value, "__dict__", {})
            for each in *_items(value), *(v for k, v in members.items() if _is_saved(value, k)):
                self._add(name, each)

    def is_own(self, code: CodeType, globals_: dict[str, Any]) -> bool:
        """Whether it is the script's, which may itself be installed."""
        return not is_installed(code.co_filename) or _package(globals_) == self._package

    def read(self, statements: list[Any], names: _Names) -> None:
        for statement in statements:
            self._evaluate(statement, names)

    def _evaluate(self, node: Any, names: _Names) -> list[Any]:
        """What an expression may give, as far as is known without running any code."""
        match node:
            case ast.Name(ctx=ast.Load()):
                return names.get(node.id, [])
            case ast.Constant():
                return [node.value]
            case ast.Attribute():
                owners = self._evaluate(node.value, names)
                if not isinstance(node.ctx, ast.Load):
                    self._change(
                        [o for o in owners if id(o) in self._saved and _is_saved(o, node.attr)]
                    )
                return self._members(owners, node.attr)
            case ast.Subscript():
                owners, keys = self._evaluate(node.value, names), self._evaluate(node.slice, names)
                if not isinstance(node.ctx, ast.Load):
                    self._change(owners)
                return [item for owner in owners for item in _items(owner, keys)]
            case ast.Assign() | ast.AnnAssign() | ast.NamedExpr():
                values = self._evaluate(node.value, names) if node.value else []
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._bind(target, values, names)
                return values
            case ast.If():
                self._evaluate(node.test, names)
                truth = self._fixed_truth(node.test, names)
                self.read(node.body * (truth is not False) + node.orelse * (not truth), names)
            case ast.For() | ast.comprehension():
                self._bind(node.target, self._drawn_from(node.iter, names), names)
                self.read([*node.body, *node.orelse] if isinstance(node, ast.For) else [], names)
            case ast.ListComp() | ast.GeneratorExp():
                self.read([*node.generators, node.elt], dict(names))
            case ast.Tuple() | ast.List():
                return [_Row(self._evaluate(each, names) for each in node.elts)]
            case ast.Call():
                return self._call(node, names)
            case ast.Return() if node.value and self._returning:
                self._returning[-1].extend(self._evaluate(node.value, names))
            case ast.BoolOp() | ast.IfExp():
                return [
                    v for each in ast.iter_child_nodes(node) for v in self._evaluate(each, names)
                ]
            case ast.AugAssign(target=ast.Name() as target):
                self._change(names.get(target.id, []))
                self._evaluate(node.value, names)
            case _:
                self.read(list(ast.iter_child_nodes(node)), names)
        return []

    def _drawn_from(self, node: ast.expr, names: _Names) -> list[Any]:
        match node:
            case ast.Call(ast.Name("zip"), parts):
                return [_Row(self._drawn_from(each, names) for each in parts)]
            case ast.Call(ast.Name("enumerate"), [inner, *_]):
                return [_Row([[], self._drawn_from(inner, names)])]
            case ast.Call(ast.Name("list" | "reversed" | "sorted" | "tuple"), [inner]):
                return self._drawn_from(inner, names)
            case ast.Call(ast.Attribute(owner, "items" | "values" as method), []):
                items = [item for each in self._evaluate(owner, names) for item in _items(each)]
                return items if method == "values" else [_Row([[], items])]
        values = self._evaluate(node, names)
        return [item for each in values if not isinstance(each, dict) for item in _items(each)]

    def _fixed_truth(self, test: ast.expr, names: _Names) -> bool | None:
        """Of a test of a class or of a command-line option, which choose a run's scheduler."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return None if (truth := self._fixed_truth(operand, names)) is None else not truth
            case ast.BoolOp(ast.And(), parts):
                return False if False in (self._fixed_truth(p, names) for p in parts) else None
            case ast.Call(ast.Name("isinstance"), [value, kind]):
                match self._evaluate(value, names), self._evaluate(kind, names):
                    case [one], [type() as its_class] if id(one) in self._saved:
                        return isinstance(one, its_class)
            case ast.Attribute(owner, name) | ast.Compare(ast.Attribute(owner, name)):
                match self._evaluate(owner, names), test:
                    case [Namespace() as options], ast.Attribute():
                        return flag if type(flag := vars(options).get(name)) is bool else None
                    case [Namespace() as options], ast.Compare(_, [ast.Eq()], [ast.Constant(word)]):
                        return vars(options).get(name) == word if type(word) is str else None
        return None

    def _bind(self, target: Any, values: list[Any], names: _Names) -> None:
        if isinstance(target, ast.Name):
            names[target.id] = values[: 4 * _MOST_ITEMS]
        elif isinstance(target, ast.Tuple | ast.List):
            rows = [v if isinstance(v, _Row) else [[i] for i in _items(v)] for v in values]
            rows = [row for row in rows if len(row) == len(target.elts)]
            for place, each in enumerate(target.elts):
                self._bind(each, [value for row in rows for value in row[place]], names)
        else:
            self._evaluate(target, names)

    def _change(self, values: list[Any]) -> None:
        for value in values:
            if id(value) in self._saved and not isinstance(value, tuple):
                self.changed = self.changed or self._saved[id(value)][0]

    def _members(self, owners: list[Any], name: str) -> list[Any]:
        found = []
        for owner in owners:
            for each in _attribute(owner, name):
                is_property = isinstance(each, property)
                found += self._enter(each.fget, [[owner]], {}) if is_property else [each]
        return found

    def _call(self, node: ast.Call, names: _Names) -> list[Any]:
        arguments = [self._evaluate(each, names) for each in node.args]
        keywords = {each.arg or "": self._evaluate(each.value, names) for each in node.keywords}
        if isinstance(node.func, ast.Attribute):
            owners, method = self._evaluate(node.func.value, names), node.func.attr
            self._note_method(owners, method, arguments)
            if method == "get" and arguments and any(isinstance(o, dict) for o in owners):
                return [item for owner in owners for item in _items(owner, arguments[0])]
            functions = self._members(owners, method)
        else:
            functions = self._evaluate(node.func, names)
        return [value for each in functions for value in self._enter(each, arguments, keywords)]

    def _note_method(self, owners: list[Any], method: str, arguments: list[list[Any]]) -> None:
        if method == "step":
            given = itertools.chain(owners, *arguments)
            self.trains |= any(isinstance(each, Optimizer) for each in given)
            self._change([each for each in owners if isinstance(each, LRScheduler)])
        elif method == "update_parameters":  # Of an AveragedModel.
            self.changed = self.changed or "".join(self._models.get(id(o), "") for o in owners)
        elif method in _MUTATORS:
            self._change([each for each in owners if isinstance(each, _MUTABLE)])

    def _enter(self, function: Any, arguments: list[list[Any]], keywords: _Names) -> list[Any]:
        """Read what a call would run. Returns what it may give."""
        if isinstance(function, functools.partial):
            bound = {key: [value] for key, value in function.keywords.items()} | keywords
            return self._enter(function.func, [*([a] for a in function.args), *arguments], bound)
        if isinstance(function, MethodType):
            return self._enter(function.__func__, [[function.__self__], *arguments], keywords)
        if isinstance(function, FunctionType):
            return self._read_function(inspect.unwrap(function), arguments, keywords)
        method = (
            None if isinstance(function, type) else next(_attribute(function, "__call__"), None)
        )
        return self._enter(method, arguments, keywords) if isinstance(method, MethodType) else []

    def _read_function(
        self, function: Any, arguments: list[list[Any]], keywords: _Names
    ) -> list[Any]:
        ids = [id(value) for values in (*arguments, *keywords.values()) for value in values]
        code, call = getattr(function, "__code__", None), (id(function), *ids)
        if code is None or call in self._results or len(self._returning) == _MOST_CALLS:
            return self._results.get(call, [])
        is_of_saved = "." in function.__qualname__ and any(i in self._saved for i in ids[:1])
        if not (is_of_saved or self.is_own(code, function.__globals__)):
            return []
        names = {key: [value] for key, value in function.__globals__.items()}
        names |= {key: [] for key in code.co_varnames}
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            names[key] = list(_attribute(cell, "cell_contents"))
        parameters, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
        names |= {k: [v] for k, v in zip(parameters[::-1], defaults[::-1], strict=False)}
        names |= dict(zip(parameters, arguments, strict=False)) | keywords
        self._returning.append(self._results.setdefault(call, []))
        self.read(_body_of(code, code.co_filename) or [], names)
        return self._returning.pop()[:_MOST_ITEMS]


def _package(globals_: dict[str, Any]) -> str:
    return str(globals_.get("__name__")).partition(".")[0]


def _is_saved(owner: Any, attribute: str) -> bool:
    """Whether its `state_dict` names it, or may take any. A backup of the weights is not saved."""
    methods = [vars(each).get("state_dict") for each in type(owner).__mro__]
    codes = [each.__code__ for each in methods if isinstance(each, FunctionType)]
    codes += [each for code in codes for each in code.co_consts if isinstance(each, CodeType)]
    constants = [each for code in codes for each in (*code.co_names, *code.co_consts)]
    names = {name for each in constants for name in (each if type(each) is tuple else [each])}
    return isinstance(owner, dict) or bool(names & {attribute, *_ANY_ATTRIBUTE})


def _attribute(owner: Any, name: str) -> Iterator[Any]:
    try:
        found = inspect.getattr_static(owner, name)
        is_of_class = found is inspect.getattr_static(type(owner), name, None)
        binds = isinstance(found, FunctionType | staticmethod) or inspect.ismemberdescriptor(found)
        yield found.__get__(owner) if is_of_class and (binds or name == "cell_contents") else found
    except (AttributeError, ValueError):  # It has none yet, or the cell is empty.
        return


def _items(value: Any, keys: list[Any] | None = None) -> list[Any]:
    if isinstance(value, _Row):
        places = [key for key in keys or () if type(key) is int and -len(value) <= key < len(value)]
        return [item for place in places or range(len(value)) for item in value[place]]
    if isinstance(value, dict) and keys and all(type(key) is str for key in keys):
        return [dict.get(value, key) for key in keys]  # A subclass's own methods are not run.
    items = dict.values(value) if isinstance(value, dict) else value
    return list(itertools.islice(items, _MOST_ITEMS)) if isinstance(value, _CONTAINERS) else []


def _rest_of(block: list[Any], line: int) -> tuple[list[Any], bool]:
    """The statements after that line, up to the end of its loop, and whether there is a loop."""
    for index, statement in enumerate(block):
        if statement.lineno <= line <= statement.end_lineno:
            fields = "body", "handlers", "orelse", "finalbody"
            inner = [each for f in fields if isinstance(each := getattr(statement, f, 0), list)]
            inner += [case.body for case in getattr(statement, "cases", ())]
            found = [_rest_of(each, line) for each in inner]
            rest = [each for statements, _ in found for each in statements]
            is_loop = isinstance(statement, _LOOPS) and line > statement.lineno
            if any(has_loop for _, has_loop in found) or (is_loop and _has_step(statement)):
                return rest, True
            return [*rest, *block[index + 1 :]], False
    return [], False


def _has_step(loop: ast.stmt) -> bool:
    """Not one that only calls each of its items, which are Checkpointers or callbacks."""
    match loop:
        case ast.For(body=[ast.Expr(ast.Call(ast.Attribute(attr="autosave")))]):
            return False
        case ast.For(ast.Name(item), body=[ast.Expr(ast.Call(called))]):
            return not any(isinstance(n, ast.Name) and n.id == item for n in ast.walk(called))
    return True


@functools.lru_cache(maxsize=256)
def _body_of(code: CodeType, path: str) -> list[Any] | None:
    """Code objects of different files can be equal, so the cache needs the path."""
    module = tree_of(path)
    if code.co_name == "<module>":
        return module.body or None
    start = code.co_name, code.co_firstlineno
    for node in ast.walk(module):
        if isinstance(node, ast.Lambda) and start == ("<lambda>", node.lineno):
            return [ast.copy_location(ast.Return(node.body), node)]
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            if start == (node.name, first):
                return node.body
    return None
