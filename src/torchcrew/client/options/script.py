"""What can be learnt from a script's text, before any rank has been started."""

import ast
import os
import sys
import warnings
from collections.abc import Container, Iterator, Mapping
from importlib.machinery import PathFinder

from torchcrew.cluster.device_choice import MASKS
from torchcrew.errors import UsageError
from torchcrew.protocol.spec import Command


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


def _parse(source: str | bytes, name: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The ranks will print them.
            compile(tree := ast.parse(source, name), name, "exec", dont_inherit=True)
        return tree
    except (SyntaxError, ValueError) as error:
        import traceback

        *place, what = "".join(traceback.format_exception_only(error)).splitlines()
        raise UsageError("\n".join([f"{name} cannot run: {what}", *place])) from None


def early_variables(tree: ast.Module, env: Mapping[str, str]) -> dict[str, str | None]:
    """What the top level puts in os.environ above `import torch`. None is an unknown value."""
    found: dict[str, str | None] = {}
    for node in _executed(tree):
        match node:
            case ast.Import(names):
                if any(each.name.partition(".")[0] == "torch" for each in names):
                    return found
            case ast.ImportFrom(str(name)):
                if name.partition(".")[0] == "torch":
                    return found
        found |= _variable_set(node, env)
    return found


def device_masks(tree: ast.Module, env: Mapping[str, str]) -> dict[str, str]:
    """The masks, such as CUDA_VISIBLE_DEVICES, that the top level always sets to a fixed value."""
    found: dict[str, str | None] = {}
    for node in tree.body:
        for statement in node.body if isinstance(node, ast.If) and _is_guard(node) else [node]:
            found |= _variable_set(statement, {**env, **found})
    names = [name for masks in MASKS.values() for name in masks]
    return {name: value for name in names if (value := found.get(name)) is not None}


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
    definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    imported = {
        node.name for node in _executed(tree, guarded=False) if isinstance(node, definitions)
    }
    guards = [node for node in tree.body if _is_guard(node)]
    guarded = [node for guard in guards for node in _executed(guard)]
    assigned = (each for node in guarded if isinstance(node, ast.Assign) for each in node.targets)
    return imported - {
        *(node.name for node in guarded if isinstance(node, definitions)),
        *(target.id for target in assigned if isinstance(target, ast.Name)),
    }


def _is_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


def _executed(parent: ast.AST, *, guarded: bool = True) -> Iterator[ast.AST]:
    """Statements in their order, without the bodies of functions and classes."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt | ast.ExceptHandler) and (guarded or not _is_guard(node)):
            yield node
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                yield from _executed(node, guarded=guarded)
