"""Pickle a call of @parallelize for the ranks, or name the part of it that cannot be sent."""

import inspect
import io
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import msgspec

from torchcrew.client.script.imports import call_imports
from torchcrew.client.script.source import importable_names, read_source
from torchcrew.errors import UsageError
from torchcrew.protocol import generators
from torchcrew.protocol.calls import (
    CallerState,
    CallPickler,
    Preamble,
)
from torchcrew.protocol.spec import Command

_Part = tuple[str, str | int, object, object]  # Its role, its name, its function and its value.


class PackedCall:
    """A function and its arguments, pickled for the ranks, and the command that makes the call."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        preamble: Preamble,
    ) -> None:
        main = sys.modules["__main__"]
        path = getattr(main, "__file__", None) or ""
        # An editor's interactive window sets __file__ too, though only some cells have been run.
        is_script = (
            path.endswith(".py") and os.path.isfile(path) and "get_ipython" not in vars(main)
        )
        tree = read_source(Command("call", path), "/") if is_script else None
        names = importable_names(tree) if tree else set()
        body = io.BytesIO()
        pickler = CallPickler(body, names)
        try:
            pickler.dump((function, args, kwargs))
        except Exception as error:  # noqa: BLE001 - An object's own __reduce__ may raise anything.
            raise UsageError(_why_not(function, args, kwargs, pickler, error)) from None
        self.all_results = preamble.all_results
        self.sent = list(pickler.by_value)
        self.with_state = list(pickler.with_state)
        self.imports = call_imports(function, (*self.sent, *self.with_state))
        caller_state = CallerState(
            self.with_state, _script_states(pickler.by_name), *generators.for_ranks()
        )
        pickler.dump((self.sent, caller_state))
        # A script that only calls a library's function is not imported again, and needs no guard.
        imports_main = is_script and bool(pickler.by_name or function.__module__ == "__main__")
        spec = getattr(main, "__spec__", None)
        preamble.main_module = spec.name if imports_main and spec else None
        preamble.home = _home(function, self.sent)
        preamble.may_pause = pickler.may_pause
        preamble.main_globals = list(vars(main)) if imports_main else []
        preamble.sources = dict(_sources_without_files(self.sent))
        self.command = Command(
            "call", os.path.abspath(path) if imports_main else "", tuple(sys.argv)
        )
        self.payload = pickle.dumps(msgspec.msgpack.encode(preamble)) + body.getvalue()


def _script_states(code: list[Any]) -> dict[str, Any]:
    """The state of the script's global models and optimizers that this code may use."""
    main, todo, used = vars(sys.modules["__main__"]), list(code), set[str]()
    while todo:
        each = todo.pop()
        if isinstance(each, type) and each.__module__ == "__main__":
            todo += [member for member in vars(each).values() if not isinstance(member, type)]
        elif isinstance(each, FunctionType) and inspect.unwrap(each).__module__ == "__main__":
            names = set(_global_names(getattr(inspect.unwrap(each), "__code__", each.__code__)))
            todo += [main.get(name) for name in names - used]
            used |= names
    if not (torch := sys.modules.get("torch")):
        return {}
    kinds = torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
    return {k: main[k].state_dict() for k in sorted(used) if isinstance(main.get(k), kinds)}


def _home(function: object, sent: list[Any]) -> str:
    if not isinstance(function, FunctionType) or function in sent:
        return ""
    return "" if function.__module__ in (None, "__main__") else function.__module__


def _sources_without_files(sent: list[Any]) -> Iterator[tuple[str, list[str]]]:
    for name in {each.__code__.co_filename for each in sent if isinstance(each, FunctionType)}:
        if not os.path.exists(name) and (lines := linecache.getlines(name)):
            yield name, lines


def _why_not(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    failed: CallPickler,
    error: Exception,
) -> str:
    # The function that was met last is the closest to the cause.
    functions = [each for each in reversed(failed.by_value) if isinstance(each, FunctionType)]
    suspects = [part for each in functions for part in _variables(each)]
    for role, name, owner, value in (*suspects, *_arguments(function, args, kwargs)):
        try:
            CallPickler(io.BytesIO(), failed.main_names).dump(value)
        except Exception as own:  # noqa: BLE001
            return (
                f"the {role} {name!r} of {title(owner)}(), a {type(value).__name__}, cannot be "
                f"sent to the ranks: {own}. Make it inside the function, or pass what it is made "
                "from"
            )
    return f"{title(function)}() cannot be sent to the ranks: {error}"


def title(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[_Part]:
    names: list[str] = []
    with suppress(ValueError):  # A built-in may have no signature.
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    for index, value in enumerate(args):
        yield "argument", names[index] if index < len(names) else index, function, value
    for name, value in kwargs.items():
        yield "argument", name, function, value


def _variables(function: FunctionType) -> Iterator[_Part]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has not been set yet.
            yield "enclosing variable", name, function, cell.cell_contents
    for name in _global_names(function.__code__):
        if name in function.__globals__:
            yield "global", name, function, function.__globals__[name]


def _global_names(code: CodeType) -> Iterator[str]:
    import dis

    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)
