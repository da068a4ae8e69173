"""A function call on its way to the ranks, and its result on the way back.

Code from scripts and modules travels by name, and the rank imports it. Only what has no name
there, from a notebook, a closure or the body of the __main__ guard, travels by value.
"""

import importlib
import io
import pickle
import sys
from collections.abc import Callable, Container
from types import FunctionType
from typing import Any

import cloudpickle
from msgspec import Struct

RANK_MAIN = "__mp_main__"  # The name under which multiprocessing, too, imports a script again.

importing_main = False  # True in a rank, while it imports the caller's script.


class Preamble(Struct):
    """What the rank does before it can unpickle the call."""

    backend: str | None = None
    all_results: bool = False
    main_module: str | None = None
    sources: dict[str, list[str]] = {}  # Notebook cells, for tracebacks and the debugger.


class CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`main_names` holds the top-level names that importing the script again will define."""

    def __init__(self, file: io.BytesIO, main_names: Container[str] = ()) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._main_names = main_names
        self.by_value: list[Any] = []
        self.names_main = False

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type | FunctionType):
            return NotImplemented
        module, name = value.__module__, value.__qualname__
        if module != "__main__" or name.partition(".")[0] in self._main_names:
            depth = _depth(value, module, name)
            # Under a decorator, the name belongs to the wrapper, and pickle would refuse it.
            if depth or (depth == 0 and module == "__main__"):
                self.names_main |= module == "__main__"
                return find, (module, name, depth)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and module not in ("builtins", None):
            self.by_value.append(value)
        return reduced


def _depth(value: object, module: str, name: str) -> int | None:
    """How many decorators lie between the name and the value. None if it leads elsewhere."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    found = getattr(found, "__func__", found)
    for depth in range(20):
        if found is value:
            return depth
        found = getattr(found, "__wrapped__", None)
    return None


def find(module: str, name: str, depth: int) -> Any:
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    found = getattr(found, "__func__", found)
    for _ in range(depth):
        found = found.__wrapped__
    return found


class ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the caller's own classes back as references, so that they come home unchanged."""

    def __init__(
        self, file: io.BytesIO, received: list[Any], to_host: Callable[[Any], Any]
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._indices = {id(each): index for index, each in enumerate(received)}
        self._to_host = to_host

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._indices:
            return callers_own, (self._indices[id(value)],)
        if (moved := self._to_host(value)) is not value:
            return moved.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def callers_own(index: int) -> Any:
    """A placeholder, which ResultUnpickler replaces."""
    raise pickle.UnpicklingError("only the caller can load this result")


class ResultUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes | bytearray, sent: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._sent = sent

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "callers_own"):
            return self._sent.__getitem__
        return super().find_class("__main__" if module == RANK_MAIN else module, name)
