"""The installed modules that a script will import, read from its text and its own modules'."""

import ast
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType

from torchcrew.client.script.finder import ModuleFinder
from torchcrew.client.script.source import (
    Function,
    is_guard,
    is_main_test,
    origin_of,
    parse_quietly,
)
from torchcrew.protocol.spec import Command, Imports

_MOST_BYTES = 400_000  # Of a large project. What the rest imports is learnt from its first run.
_NOT_PRELOADED = ("torchcrew", "__main__", "__mp_main__", "")


def script_imports(
    tree: ast.Module | None, command: Command, cwd: str, python_path: str
) -> Imports:
    if tree is None:
        return Imports()
    finder = ModuleFinder.for_command(command, cwd, python_path)
    reader = ImportReader(finder)
    reader.add(package := finder.package_of(command.target) if command.kind == "module" else "")
    return reader.read(tree, package)


def call_imports(function: object, sent: Iterable[object]) -> Imports:
    """Those of a function of @parallelize, and of the code and the objects that travel with it."""
    reader = ImportReader(ModuleFinder(sys.path))
    for each in (function, *sent):
        names = [_home(part) for part in (each.__mro__ if isinstance(each, type) else [each])]
        if isinstance(each, FunctionType):
            names += _code_imports(each.__code__, each.__globals__)
        for name in names:
            reader.add(name)
    found = reader.read(ast.Module([], []))
    return Imports(dict.fromkeys(found.targets, False), found.own)


def _code_imports(code: CodeType, namespace: Mapping[str, object]) -> Iterator[str]:
    import dis

    module = ""
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname == "IMPORT_NAME":
            yield (module := name)
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{name}"
        elif instruction.opname == "LOAD_GLOBAL" and name in namespace:
            yield _home(namespace[name])
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _code_imports(inner, namespace)


def _home(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, type | FunctionType) else type(value)).__module__ or "")


class ImportReader:
    """Follows the statements that a run comes to whatever its arguments, and the functions that
    they name. An import under a condition is left out, since it may be heavy and never be needed.
    """

    def __init__(self, finder: ModuleFinder) -> None:
        self._finder = finder
        self._targets: dict[str, bool] = {}
        self._own: dict[str, None] = {}
        self._functions: dict[str, list[tuple[Function, str]]] = {}  # With their packages.
        self._named: set[str] = set()
        self._aliases: dict[str, str] = {}  # The modules that `import` has bound, by name.
        self._at_top = True
        self._budget = _MOST_BYTES

    def read(self, tree: ast.Module, package: str = "") -> Imports:
        with suppress(RecursionError):
            self._visit(tree.body, package)
            self._at_top = False
            while called := sorted(self._named & self._functions.keys()):
                for name in called:
                    for function, home in self._functions.pop(name):
                        self._visit(function.body, home)
        return Imports(self._targets, tuple(self._own))

    def add(self, name: str) -> None:
        """Note an import of `name`: a module, or an attribute of one."""
        parts = name.split(".")
        if parts[0] in sys.stdlib_module_names or parts[0] in _NOT_PRELOADED:
            return
        if not self._finder.is_own(parts[0]):
            self._targets.setdefault(name, self._at_top)
            return
        for length in range(1, len(parts) + 1):
            module = ".".join(parts[:length])
            if module not in self._own and (spec := self._finder.find(module)):
                self._own[module] = None
                self._read_file(module, spec)

    def _read_file(self, name: str, spec: ModuleSpec) -> None:
        if not (spec.origin and spec.origin.endswith(".py")) or self._budget < 0:
            return
        try:
            with open(spec.origin, "rb") as file:
                self._budget -= len(text := file.read())
            tree = parse_quietly(text)
        except (OSError, SyntaxError, ValueError):  # The ranks will report it.
            return
        body = [node for node in tree.body if not is_guard(node)]
        self._visit(body, self._finder.package_of(name))

    def _visit(self, body: Iterable[ast.stmt], package: str) -> None:
        for node in body:
            match node:
                case ast.Import(names):
                    for each in names:
                        self.add(each.name)
                        bound = each.name if each.asname else each.name.partition(".")[0]
                        self._aliases[each.asname or bound] = bound
                case ast.ImportFrom(names=names):
                    self.add(origin := origin_of(node, package))
                    for each in names:
                        if each.name != "*":
                            self.add(f"{origin}.{each.name}")
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    self._functions.setdefault(node.name, []).append((node, package))
                case ast.ClassDef():
                    self._note_names(node.bases)
                    self._visit(node.body, package)
                    for member in node.body:
                        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                            self._functions.setdefault(node.name, []).append((member, package))
                case ast.If():
                    self._visit(node.body if is_main_test(node.test) else (), package)
                case ast.Try():
                    self._visit((*node.body, *node.orelse, *node.finalbody), package)
                case ast.With() | ast.For() | ast.While():
                    self._note_names(_expressions(node))
                    self._visit(node.body, package)
                case ast.Expr() | ast.Assign() | ast.AnnAssign() | ast.Return() | ast.Raise():
                    self._note_names([node])

    def _note_names(self, nodes: Iterable[ast.AST]) -> None:
        for node in (inner for outer in nodes for inner in ast.walk(outer)):
            if isinstance(node, ast.Name):
                self._named.add(node.id)
            elif isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
                self._named.add(node.attr)
                if isinstance(node.value, ast.Name) and node.value.id in self._aliases:
                    # It may be lazy, as transformers.Trainer is.
                    self.add(f"{self._aliases[node.value.id]}.{node.attr}")


def _expressions(node: ast.AST) -> Iterator[ast.AST]:
    return (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.stmt))
