"""Hooks in Python's own modules, which last for a block and leave no trace in a traceback."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import MethodType
from typing import Any, TypeVar

BOOTSTRAP: Any = importlib._bootstrap
_Function = TypeVar("_Function", bound=Callable[..., Any])
_ABSENT = object()


def as_importlib(function: _Function) -> _Function:
    """Have warnings and tracebacks skip the function's frames, as they do importlib's own."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the block. If a package replaces it meanwhile, that stands."""
    old = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)


@contextmanager
def _watching(owner: object, name: str, spy: "_Spy") -> Iterator[None]:
    with replaced(owner, name, spy):
        try:
            yield
        finally:
            spy.before = spy.after = None
            spy.call = spy.__wrapped__


def watched(
    owner: object,
    name: str,
    before: Callable[..., None] | None = None,
    after: Callable[[Any], None] | None = None,
) -> AbstractContextManager[None]:
    """For the block, give each call's arguments to `before`, and its result to `after`."""
    return _watching(owner, name, _Spy(getattr(owner, name), before, after))


def diverted(owner: object, name: str, way: Callable[..., Any]) -> AbstractContextManager[None]:
    """For the block, each call goes to `way`, with the function itself as the first argument."""
    spy = _Spy(getattr(owner, name), None, None)
    spy.call = partial(way, spy.__wrapped__)
    return _watching(owner, name, spy)


def unwatch(members: dict[str, Any]) -> None:
    """Give a module the functions themselves, where it has imported what stands in for them."""
    if _Spy in map(type, members.values()):
        members.update({k: v.__wrapped__ for k, v in members.items() if type(v) is _Spy})


class _Spy:
    """Stands in for a function, and passes for it in a package that keeps it."""

    def __init__(
        self, function: Any, before: Callable[..., None] | None, after: Callable[[Any], None] | None
    ) -> None:
        self.__wrapped__, self.before, self.after = function, before, after
        self.call = function

    @as_importlib
    def __call__(self, /, *args: object, **options: object) -> object:
        if self.before:
            self.before(*args, **options)
        result = self.call(*args, **options)
        if self.after:
            self.after(result)
        return result

    def __get__(self, instance: object, owner: object = None) -> object:
        binds = instance is not None and hasattr(self.__wrapped__, "__get__")
        return MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return list.pop, ([self.__wrapped__],)
