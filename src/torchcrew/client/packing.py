"""Pack a call of a @parallelize function for the ranks, or say what cannot be packed."""

import inspect
import io
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import msgspec

from torchcrew.client.script import importable_names, read_source
from torchcrew.core.calls import CallPickler, Preamble
from torchcrew.core.errors import UsageError
from torchcrew.core.spec import Command


class PackedCall:
    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        preamble: Preamble,
    ) -> None:
        main = sys.modules["__main__"]
        path = getattr(main, "__file__", None) or ""
        is_script = path.endswith(".py") and os.path.isfile(path)
        tree = read_source(Command("call", path), "/") if is_script else None
        names = importable_names(tree) if tree else set()
        body = io.BytesIO()
        pickler = CallPickler(body, names)
        try:
            pickler.dump((function, args, kwargs))
        except Exception as error:  # noqa: BLE001 - An object's own __reduce__ may raise anything.
            raise UsageError(_why_not(function, args, kwargs, names, error)) from None
        self.all_results = preamble.all_results
        self.sent = list(pickler.by_value)
        pickler.dump(self.sent)
        # A script that only calls a library's function is not imported again, and needs no guard.
        imports_main = is_script and (pickler.names_main or function.__module__ == "__main__")
        spec = getattr(main, "__spec__", None)
        preamble.main_module = spec.name if imports_main and spec else None
        preamble.sources = dict(_sources_without_files(self.sent))
        self.command = Command(
            "call", os.path.abspath(path) if imports_main else "", tuple(sys.argv)
        )
        self.payload = pickle.dumps(msgspec.msgpack.encode(preamble)) + body.getvalue()


def _sources_without_files(sent: list[Any]) -> Iterator[tuple[str, list[str]]]:
    for name in {each.__code__.co_filename for each in sent if isinstance(each, FunctionType)}:
        if not os.path.exists(name) and (lines := linecache.getlines(name)):
            yield name, lines


def _why_not(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    names: set[str],
    error: Exception,
) -> str:
    title = f"{getattr(function, '__name__', 'the function')}()"
    for role, name, value in _parts(function, args, kwargs):
        try:
            CallPickler(io.BytesIO(), names).dump(value)
        except Exception as own:  # noqa: BLE001
            return (
                f"the {role} {name!r} of {title}, a {type(value).__name__}, cannot be sent to the "
                f"ranks: {own}. Make it inside the function, or pass what it is made from"
            )
    return f"{title} cannot be sent to the ranks: {error}"


def _parts(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[str, str, object]]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    for name, value in bound.arguments.items():
        if bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            yield from (("argument", key, each) for key, each in value.items())
        else:
            yield "argument", name, value
    with suppress(TypeError, ValueError):
        used = inspect.getclosurevars(function)
        yield from (("enclosing variable", name, value) for name, value in used.nonlocals.items())
        yield from (("global", name, value) for name, value in used.globals.items())
