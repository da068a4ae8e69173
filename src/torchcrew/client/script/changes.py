"""What a script may change before its imports, read from its text and its own modules'.

The statements are followed in the order in which they run, into the functions that they name.
"""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from torchcrew.client.script.finder import ModuleFinder
from torchcrew.client.script.source import Function, is_main_test, origin_of, parse_quietly
from torchcrew.protocol.spec import ANYTHING, Command
from torchcrew.system.import_env import matters_in_script, may_be_read

_MOST_BYTES = 400_000  # Beyond that, only the modules that name the environment are read.
# They read few variables, so one that is set below them is as good as set above them.
_READ_LITTLE = ("torch", "torchcrew", "numpy", "dotenv")
# After one of these, an import does something else than it did in the template.
_CHANGES_IMPORTS = re.compile(
    r"sys\.(std(out|err|in)|modules\[.*|meta_path.*|path_hooks.*|set(trace|profile)|addaudithook)"
    r"|contextlib\.redirect_std(out|err)|os\.(chdir|dup2)|tracemalloc\.start|exec"
    r"|coverage\.[Cc]overage|(cProfile|profile)\.Profile|trace\.Trace|.*\.install_import_hook"
    r"|torch\.set_default_(dtype|device|tensor_type)"
)
_PATCHES = re.compile(r".*\.(monkey_?)?patch(_\w+|\.object)?")  # As gevent's patch_all.
# No import depends on these attributes, or a rank's import repeats what does.
_SETTINGS = re.compile(r"(sys|warnings|torch\.backends|torch\..*\.config)\..*|.*\[.*")
_ENV_FILE_NAME = re.compile(r"^\s*(?:export\s+)?'?([^=#\s']+)'?\s*=", re.MULTILINE)


@dataclass
class Changes:
    """The fields of a RunSpec by the same names."""

    early_variables: dict[str, str] = field(default_factory=dict)
    set_below: dict[str, tuple[str, ...]] = field(default_factory=dict)
    changing: dict[str, tuple[str, ...]] = field(default_factory=dict)
    import_folders: tuple[str, ...] = ()


@dataclass
class _Source:
    """One file of the user's."""

    folder: str
    package: str
    is_main: bool
    aliases: dict[str, str] = field(default_factory=dict)  # The full name of each imported one.
    values: dict[str, ast.expr | None] = field(default_factory=dict)  # None if it is not known.


def script_changes(
    tree: ast.Module | None, command: Command, cwd: str, env: Mapping[str, str]
) -> Changes:
    reader = _Reader(command, cwd, env)
    with suppress(RecursionError):  # A rank notices the rest for itself.
        reader.read(tree)
    return reader.changes


class _Reader:
    """Follows a script. `surely` says that each run comes to a statement."""

    def __init__(self, command: Command, cwd: str, env: Mapping[str, str]) -> None:
        self.changes = Changes()
        self._command, self._cwd, self._env = command, cwd, env
        self._finder = ModuleFinder.for_command(command, cwd, env.get("PYTHONPATH", ""))
        self._imported: dict[str, bool] = {}  # The installed modules so far, and whether surely.
        self._followed: set[str] = set()
        self._functions: dict[str, list[tuple[Function, _Source]]] = {}
        self._called_elsewhere: list[str] = []  # Methods and decorated functions.
        self._before_change: tuple[str, ...] | None = None  # It counts if an import follows.
        self._own_root = command.target.partition(".")[0] if command.kind == "module" else ""
        self._budget = _MOST_BYTES

    def read(self, tree: ast.Module | None) -> None:
        command, package = self._command, ""
        if command.kind == "module":
            package = self._finder.package_of(command.target)
            runs_code = any(word.endswith(".py") or word == "-m" for word in command.args)
            if runs_code and not self._finder.is_own(command.target):
                self._may_set(ANYTHING)  # Such as coverage, pdb or cProfile.
                return
            if self._own_root in ("torch", "torchcrew"):
                return
            self._import(package, True)
        if tree:
            source = _Source(command.folder(self._cwd), package, command.kind != "call")
            self._block(tree.body, source, True)
        while self._called_elsewhere:
            self._before_change = None
            self._enter(self._called_elsewhere.pop(), False)

    def _block(self, body: Iterable[ast.AST], source: _Source, surely: bool) -> None:
        for node in body:
            self._visit(node, source, surely)
            if surely and not isinstance(node, Function | ast.ClassDef):
                surely = not any(isinstance(each, ast.Return) for each in ast.walk(node))

    def _visit(self, node: ast.AST, source: _Source, surely: bool) -> None:
        match node:
            case ast.Import(names):
                for each in names:
                    root = each.name.partition(".")[0]
                    source.aliases[each.asname or root] = each.name if each.asname else root
                    self._import(each.name, surely)
            case ast.ImportFrom(names=names):
                origin = origin_of(node, source.package)
                for each in names:
                    source.aliases[each.asname or each.name] = f"{origin}.{each.name}"
                    self._import(f"{origin}.{each.name}".removesuffix(".*"), surely)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._functions.setdefault(node.name, []).append((node, source))
                self._called_elsewhere += [node.name] if node.decorator_list else []
            case ast.ClassDef():
                self._block(node.body, source, False)
                for method in (each for each in node.body if isinstance(each, Function)):
                    self._called_elsewhere.append(method.name)
                    if method.name == "__init__":
                        self._functions.setdefault(node.name, []).append((method, source))
            case ast.If(test, body, other):
                self._visit(test, source, surely)
                taken = source.is_main if is_main_test(test) else _truth(test)
                if taken is None:
                    self._block((*body, *other), source, False)
                else:
                    self._block(body if taken else other, source, surely)
            case ast.Try(body, handlers, other, final):
                self._block(body, source, surely)
                self._block((*handlers, *other, *final), source, False)
            case ast.For(ast.Name(name), values) | ast.comprehension(ast.Name(name), values):
                source.values[name] = ast.List([values])  # Any one of them.
                self._block(ast.iter_child_nodes(node), source, False)
            case ast.Assign(targets, value):
                self._visit(value, source, surely)
                for target in targets:
                    self._assign(target, value, source, surely)
            case ast.AugAssign(target, _, value) if _name(target, source) == "os.environ":
                self._update([value], [], source, surely)
            case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._visit(value, source, surely)
                self._assign(target, ast.List([value]), source, surely)
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, ast.List([]), source, surely)
            case ast.Call():
                self._block((*node.args, *node.keywords), source, False)
                self._call(node, source, surely)
            case ast.Name(name, ast.Load()):
                self._enter(source.aliases.get(name, name).rpartition(".")[2], False)
            case ast.Name(name):
                if not isinstance(source.values.get(name), ast.List):
                    source.values[name] = None
            case ast.Attribute(owner, name):
                self._visit(owner, source, False)
                self._enter(name, False)
            case ast.Constant():
                pass
            case _:
                plain = isinstance(node, ast.Expr | ast.With)
                self._block(ast.iter_child_nodes(node), source, surely and plain)

    def _enter(self, name: str, surely: bool) -> None:
        """Only the first call counts, since the fewest imports come before it."""
        functions = self._functions.pop(name, ())
        for function, source in functions:
            given = (each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg))
            values = {**source.values, **dict.fromkeys(given)}
            inner = _Source(source.folder, source.package, source.is_main, source.aliases, values)
            self._block(function.body, inner, surely and len(functions) == 1)

    def _assign(self, target: ast.expr, value: ast.expr, source: _Source, surely: bool) -> None:
        match target:
            case ast.Name(name):
                if (full := _name(value, source)).startswith(("os.", "sys.")) and "[" not in full:
                    source.aliases[name] = full
                source.values[name] = None if name in source.values else value
            case ast.Tuple(parts):
                for part in parts:
                    self._assign(part, ast.Name("", ast.Load()), source, surely)
            case ast.Subscript(owner, key) if _name(owner, source) == "os.environ":
                self._set(key, value, source, surely)
            case _ if (name := _name(target, source)) == "os.environ":
                self._may_set(ANYTHING)
            case _ if name.startswith("sys.path") and name != "sys.path_hooks":
                self._add_folders(value, source)
            case _ if _CHANGES_IMPORTS.fullmatch(name) or self._is_patch(name, source):
                self._change_imports()

    def _is_patch(self, name: str, source: _Source) -> bool:
        """Whether it is an attribute of an installed module, which a later import may take."""
        root = name.partition(".")[0]
        is_module = root in self._imported or root in sys.stdlib_module_names
        is_bound = any(full.partition(".")[0] == root for full in source.aliases.values())
        return is_module and is_bound and not _SETTINGS.fullmatch(name)

    def _change_imports(self) -> None:
        if self._before_change is None:
            self._before_change = self._surely_imported()

    def _call(self, call: ast.Call, source: _Source, surely: bool) -> None:
        name, args = _name(call.func, source), call.args
        match name, args:
            case "os.environ.setdefault", [key, value]:
                self._set(key, value, source, surely, default=True)
            case "os.environ.pop" | "os.putenv" | "os.unsetenv", [key, *_]:
                self._set(key, None, source, False)
            case "os.environ.update", _:
                self._update(args, call.keywords, source, surely)
            case "os.environ.clear" | "runpy.run_path" | "runpy.run_module", _:
                self._may_set(ANYTHING)
            case "dotenv.load_dotenv" | "dotenv.main.load_dotenv", _:
                self._load_env_file(call, source)
            case "importlib.import_module" | "__import__", [ast.Constant(str(module))]:
                self._import(module, surely)
            case _ if name.startswith(("sys.path.", "site.addsitedir")):
                self._add_folders(call, source)
            case _, [first, *rest] if name.endswith("patch.dict") and "environ" in _name(
                first, source
            ):
                self._update(rest, call.keywords, source, False)
            case "setattr", [owner, *_] if self._is_patch(f"{_name(owner, source)}.", source):
                self._change_imports()
            case _ if _PATCHES.fullmatch(name) and self._is_patch(name, source):
                self._change_imports()
            case _ if _CHANGES_IMPORTS.fullmatch(name):
                self._change_imports()
        if name.startswith(tuple(f"{each}." for each in self._followed)) or "." not in name:
            self._enter(name.rpartition(".")[2], surely)
        self._visit(call.func, source, False)

    def _update(
        self, args: list[ast.expr], keywords: list[ast.keyword], source: _Source, surely: bool
    ) -> None:
        for keyword in keywords:
            if keyword.arg:
                self._set(ast.Constant(keyword.arg), keyword.value, source, surely)
        for arg in (*args, *(each.value for each in keywords if not each.arg)):
            match arg:  # One that has a name may have been added to since.
                case ast.Dict(keys, values):
                    for key, value in zip(keys, values, strict=True):
                        self._set(key, value, source, surely)
                case ast.Call(ast.Name("dict"), inner, named):
                    self._update(inner, named, source, surely)
                case _:
                    self._may_set(ANYTHING)

    def _set(
        self,
        key: ast.expr | None,
        value: ast.expr | None,
        source: _Source,
        surely: bool,
        default: bool = False,
    ) -> None:
        changes, names = self.changes, _literal_strings(key, source)
        text = value.value if isinstance(value, ast.Constant) else None
        for name in names or [ANYTHING]:
            # Each rank is given a thread count, as under torchrun.
            if default and name in (*self._env, *changes.early_variables, "OMP_NUM_THREADS"):
                continue
            if name not in changes.changing and text is not None and text == self._value(name):
                continue
            earlier = tuple(self._imported)
            is_first = name not in changes.early_variables and name not in changes.changing
            is_constant = isinstance(key, ast.Constant) and isinstance(text, str)
            if surely and is_first and is_constant and _is_early(name, earlier):
                changes.early_variables[name], changes.set_below[name] = str(text), earlier
            else:
                self._may_set(name)

    def _value(self, name: str) -> str | None:
        return self.changes.early_variables.get(name, self._env.get(name))

    def _may_set(self, name: str) -> None:
        if name == ANYTHING or may_be_read(name):
            self.changes.changing.setdefault(name, self._surely_imported())

    def _surely_imported(self) -> tuple[str, ...]:
        return tuple(name for name, surely in self._imported.items() if surely)

    def _load_env_file(self, call: ast.Call, source: _Source) -> None:
        named = {each.arg: each.value for each in call.keywords}
        path = call.args[0] if call.args else named.get("dotenv_path") or named.get("stream")
        is_sought = path is None or "find_dotenv" in ast.unparse(path)
        words = _strings(path, source) if path else []
        files = [file for file in self._places(words or [".env"], source) if file.is_file()]
        if not (is_sought or (files and _is_fixed(path, source))):
            self._may_set(ANYTHING)
        overrides = len(call.args) > 3 or "override" in named
        for file in files:
            with suppress(OSError):
                for name in _ENV_FILE_NAME.findall(file.read_text(errors="replace")):
                    if overrides or name not in self._env:
                        self._may_set(name)

    def _add_folders(self, expression: ast.expr, source: _Source) -> None:
        """Guess where it leads. A wrong guess costs only time."""
        words = _strings(expression, source)
        places = self._places(words, source) if words else [*Path(source.folder, "_").parents][:3]
        folders = [str(place) for place in places if place.is_dir()]
        self.changes.import_folders += tuple(folders)
        self._finder.add_folders(folders)

    def _places(self, words: list[str], source: _Source) -> Iterator[Path]:
        """Where these parts of a path lead, from here, from the file and from the folders above."""
        starts = (Path(self._cwd, "_").parents, Path(source.folder, "_").parents)
        for start in dict.fromkeys(folder for folders in starts for folder in folders):
            for path in dict.fromkeys((os.path.join(*words), *words)):
                if os.path.exists(place := start / os.path.expanduser(path)):
                    yield Path(os.path.normpath(place))
                if ".." in path:
                    return

    def _import(self, name: str, surely: bool) -> None:
        parts = name.split(".")
        if not parts[0] or parts[0] in sys.stdlib_module_names:
            return
        is_own = parts[0] == self._own_root or self._finder.is_own(parts[0])
        for module in (".".join(parts[: end + 1]) for end in range(len(parts))):
            if is_own and parts[0] != "torchcrew":
                self._follow(module, surely)
            elif not self._imported.get(module):
                self._imported[module] = surely
                if self._before_change is not None:
                    self.changes.changing.setdefault(ANYTHING, self._before_change)

    def _follow(self, module: str, surely: bool) -> None:
        if module in self._followed or not (spec := self._finder.find(module)):
            return
        self._followed.add(module)
        with suppress(OSError, SyntaxError, ValueError):  # The ranks will report these.
            text = Path(str(spec.origin)).read_bytes()
            self._budget -= len(text)
            if self._budget > 0 or re.search(rb"environ\b|dotenv", text):
                package = self._finder.package_of(module)
                source = _Source(os.path.dirname(str(spec.origin)), package, False)
                self._block(parse_quietly(text).body, source, surely)


def _is_early(name: str, imported: tuple[str, ...]) -> bool:
    """Whether the template can be started with a constant that is set below these imports."""
    if not matters_in_script(name, (name,)):
        return False
    roots = {module.partition(".")[0] for module in imported}
    return roots <= ({"dotenv"} if matters_in_script(name, ()) else set(_READ_LITTLE))


def _name(node: ast.expr, source: _Source) -> str:
    """The dotted name that an expression begins with, as it was imported."""
    match node:
        case ast.Name(name):
            return source.aliases.get(name, name)
        case ast.Attribute(owner, name):
            return f"{_name(owner, source)}.{name}"
        case ast.Subscript(owner):
            return f"{_name(owner, source)}[]"
        case ast.Call(ast.Name("__import__"), [ast.Constant(str(name))]):
            return name
    return "?"


def _truth(test: ast.expr) -> bool | None:
    match test:
        case ast.Constant(value):
            return bool(value)
        case ast.Name("TYPE_CHECKING") | ast.Attribute(_, "TYPE_CHECKING"):
            return False
    return None


def _expand(node: ast.AST, source: _Source, depth: int = 4) -> Iterator[ast.AST]:
    """The parts of an expression in their order, with the values of its names where known."""
    if isinstance(node, ast.Name) and depth and (value := source.values.get(node.id)):
        yield from _expand(value, source, depth - 1)
    else:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _expand(child, source, depth)


def _strings(node: ast.AST, source: _Source) -> list[str]:
    constants = (each.value for each in _expand(node, source) if isinstance(each, ast.Constant))
    return [each for each in constants if isinstance(each, str) and "\0" not in each]


def _literal_strings(node: ast.expr | None, source: _Source) -> list[str]:
    """The strings that it may be. Empty if it is computed."""
    literal = ast.Constant | ast.List | ast.Tuple | ast.Set | ast.expr_context
    is_literal = node and all(isinstance(each, literal) for each in _expand(node, source))
    return _strings(node, source) if node and is_literal else []


def _is_fixed(path: ast.expr | None, source: _Source) -> bool:
    """Whether a path is made only of constants and the file's own place."""
    parts = _expand(path, source) if path else ()
    names = {_name(each, source) for each in parts if isinstance(each, ast.Name)}
    return all(name.startswith(("os", "pathlib", "__file__", "str")) for name in names)
