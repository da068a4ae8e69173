"""A function call on its way to the ranks, and its result on the way back.

Code from scripts and modules travels by name, and the rank imports it. Only what has no name
there, from a notebook, a closure or the body of the __main__ guard, travels by value.
"""

import importlib
import io
import pickle
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
from msgspec import Struct

from torchcrew.diagnosis.breakpoints import calls_breakpoint
from torchcrew.errors import UsageError

RANK_MAIN = "__mp_main__"  # The name under which multiprocessing, too, imports a script again.
_MOST_DECORATORS = 20

importing_main = False  # True in a rank, while it imports the caller's script.


def refuse_while_importing(name: str) -> None:
    """For the calls that start or end ranks, which a rank must not repeat."""
    if importing_main:
        raise UsageError(
            f"{name}() is called whenever its script is imported, and each rank imports it. "
            'Put the call under: if __name__ == "__main__":'
        )


class Preamble(Struct):
    """What the rank does before it can unpickle the call."""

    backend: str | None = None
    all_results: bool = False
    main_module: str | None = None
    home: str = ""  # The function's module, unless that is the script.
    may_pause: bool = False  # Code that travels by value calls breakpoint().
    main_globals: list[str] = []  # The caller's, some of which a rank will lack.
    sources: dict[str, list[str]] = {}  # Notebook cells, for tracebacks and the debugger.


@dataclass
class CallerState:
    """The state that a call takes to the ranks. Rank 0's changes to it come back."""

    objects: list[Any]  # Those in the call that have a state: models, parameters, optimizers.
    script_states: dict[str, Any]  # The state dicts of such globals that a rank builds anew.
    generators: dict[str, Any]
    seeded: set[str]


Change = tuple[Any, str, str, Any]  # An object, and the kind, name and value of its member.


def has_state(value: Any) -> bool:
    """Whether it is a tensor that can be trained, or an object with a state dict."""
    torch: Any = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return isinstance(value, torch.nn.Parameter) or (value.requires_grad and value.is_leaf)
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`main_names` holds the top-level names that importing the script again will define."""

    def __init__(self, file: io.BytesIO, main_names: Container[str] = ()) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.main_names = main_names
        self.by_value: list[Any] = []
        self.by_name: list[Any] = []  # Those of the script.
        self.with_state: list[Any] = []
        self.may_pause = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # Newer cloudpickle drops the file name.
            self.may_pause |= calls_breakpoint(value)
            _, fields = self.dispatch_table[CodeType](value)
            return code_in_file, (fields, value.co_filename)
        if not isinstance(value, type | FunctionType):
            if has_state(value):
                self.with_state.append(value)
            return NotImplemented
        module, name = value.__module__, value.__qualname__
        if module != "__main__" or name.partition(".")[0] in self.main_names:
            layers = _layers(sys.modules.get(module), name)
            # Under a decorator, the name belongs to the wrapper, and pickle would refuse it.
            for height, layer in enumerate(layers):
                if layer is value and (module == "__main__" or layers[height + 1 :]):
                    self.by_name += [value] if module == "__main__" else []
                    return find, (module, name, height)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and module not in ("builtins", None):
            self.by_value.append(value)
        return reduced


def code_in_file(fields: tuple[Any, ...], name: str) -> CodeType:
    return CodeType(*fields).replace(co_filename=name)


def _layers(module: object, name: str) -> list[object]:
    """What a name leads to, from the bare function out to its outermost decorator."""
    found = module
    for part in name.split("."):
        found = getattr(found, part, None)
    found = getattr(found, "__func__", found)
    layers: list[object] = []
    while found is not None and len(layers) < _MOST_DECORATORS:
        layers.insert(0, found)
        found = getattr(found, "__wrapped__", None)
    return layers


def find(module: str, name: str, height: int) -> object:
    """Counted from the inside, since the caller may have added decorators after the import."""
    layers = _layers(importlib.import_module(module), name)
    if height >= len(layers):
        raise UsageError(
            f"importing {module} does not define {name} as the caller has it. If the file has "
            "been edited, start the caller again, or reload the module"
        )
    return layers[height]


class ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the caller's own classes back as references, so that they come home unchanged."""

    def __init__(
        self, file: io.BytesIO, received: list[Any], stand_in: Callable[[Any], Any]
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._positions = {id(each): index for index, each in enumerate(received)}
        self._stand_in = stand_in

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._positions:
            return callers_own, (self._positions[id(value)],)
        if (other := self._stand_in(value)) is not value:
            return same, (other,)
        return super().reducer_override(value)


def same(value: object) -> object:
    return value


def callers_own(index: int) -> Any:
    """A placeholder, which ResultUnpickler replaces."""
    raise pickle.UnpicklingError("only the caller can load this result")


class ResultUnpickler(pickle.Unpickler):
    """Loads a result in the caller, with the caller's own objects in place of their copies."""

    def __init__(self, data: bytes | bytearray, sent: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._sent = sent

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "callers_own"):
            return self._sent.__getitem__
        return super().find_class("__main__" if module == RANK_MAIN else module, name)
