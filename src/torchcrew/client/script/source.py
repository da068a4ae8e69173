"""Parse a script, and read its top level: the device masks that it sets, and what it defines."""

import ast
import os
import sys
import warnings
from collections.abc import Container, Iterator, Mapping
from importlib.machinery import PathFinder

from torchcrew.cluster.device_choice import MASKS
from torchcrew.errors import UsageError
from torchcrew.protocol.spec import Command

Function = ast.FunctionDef | ast.AsyncFunctionDef

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def read_source(command: Command, cwd: str) -> ast.Module | None:
    """None if it is not to be found from here. A missing script or a syntax error raises."""
    if command.kind == "code":
        return _parse(command.target, "<string>")
    if command.kind == "module":
        path = _module_file(command.target, cwd)
    else:
        path = command.target if command.kind in ("script", "call") else None
    if not path:
        return None
    try:
        with open(os.path.join(cwd, path), "rb") as file:
            return _parse(file.read(), path)
    except FileNotFoundError:
        where = "" if os.path.isabs(path) else f" in {cwd}"
        raise UsageError(f"there is no script {path}{where}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _module_file(name: str, cwd: str) -> str | None:
    """Found without importing its packages, which may be slow, and are the ranks' business."""
    folders = [cwd, *sys.path]
    for part in (*name.split("."), "__main__"):
        spec = PathFinder.find_spec(part, folders)
        if spec is None or spec.submodule_search_locations is None:
            return spec.origin if spec and spec.origin and spec.origin.endswith(".py") else None
        folders = [os.path.join(folder, part) for folder in folders]
    return None


def parse_quietly(source: str | bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The ranks will print them.
        return ast.parse(source)


def _parse(source: str | bytes, name: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(tree := ast.parse(source, name), name, "exec", dont_inherit=True)
        return tree
    except (SyntaxError, ValueError) as error:
        import traceback

        *place, what = "".join(traceback.format_exception_only(error)).splitlines()
        raise UsageError("\n".join([f"{name} cannot run: {what}", *place])) from None


def device_masks(tree: ast.Module, env: Mapping[str, str]) -> dict[str, str]:
    """The masks, such as CUDA_VISIBLE_DEVICES, that the top level always sets to a fixed value."""
    found: dict[str, str | None] = {}
    for node in _unconditional(tree.body):
        found |= _variable_set(node, {**env, **found})
    names = [name for masks in MASKS.values() for name in masks]
    return {name: value for name in names if (value := found.get(name)) is not None}


def _unconditional(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that a run of the script always comes to, in their order."""
    for node in body:
        if isinstance(node, ast.With) or (isinstance(node, ast.If) and is_main_test(node.test)):
            yield from _unconditional(node.body)
        else:
            yield node


def _variable_set(node: ast.AST, already_set: Container[str]) -> dict[str, str | None]:
    match node:
        case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], value):
            if _is_environ(owner):
                return {name: _text(value)}
        case ast.Expr(
            ast.Call(ast.Attribute(owner, "setdefault"), [ast.Constant(str(name)), value])
        ):
            if _is_environ(owner) and name not in already_set:
                return {name: _text(value)}
    return {}


def _is_environ(node: ast.expr) -> bool:
    return ast.unparse(node) in ("os.environ", "environ")


def _text(node: ast.expr) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def importable_names(tree: ast.Module) -> set[str]:
    """The functions and classes that importing the script defines, outside its __main__ guard."""
    imported = {
        node.name for node in _statements(tree, guarded=False) if isinstance(node, _DEFINITIONS)
    }
    guarded = [node for guard in tree.body if is_guard(guard) for node in _statements(guard)]
    assigned = (each for node in guarded if isinstance(node, ast.Assign) for each in node.targets)
    return imported - {
        *(node.name for node in guarded if isinstance(node, _DEFINITIONS)),
        *(target.id for target in assigned if isinstance(target, ast.Name)),
    }


def is_main_test(test: ast.expr) -> bool:
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")


def is_guard(node: ast.AST) -> bool:
    """Whether it is an `if` whose body an import of the script skips."""
    match node:
        case ast.If(ast.BoolOp(ast.And(), tests)):
            return any(map(is_main_test, tests))
    return isinstance(node, ast.If) and is_main_test(node.test)


def _statements(parent: ast.AST, *, guarded: bool = True) -> Iterator[ast.AST]:
    """The statements inside `parent` in their order, without those in functions and classes."""
    if isinstance(parent, _DEFINITIONS):
        return
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt | ast.ExceptHandler) and (guarded or not is_guard(node)):
            yield node
            yield from _statements(node, guarded=guarded)


def origin_of(node: ast.ImportFrom, package: str) -> str:
    """The full name of the module that a statement in `package` imports from."""
    parts = package.split(".")
    base = parts[: len(parts) + 1 - node.level] if node.level else []
    return ".".join(filter(None, (*base, node.module)))
