"""Find the hidden modules that hold a function or a class which the rank has replaced since.

A package that is left to the ranks may patch another. An import after that takes the replacement,
where the template's import has taken the original.
"""

import sys
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType

from torchcrew.template.hidden import Hidden
from torchcrew.template.notes import definer, home, is_torch, namespace, package_of


def outdated(
    hidden: Hidden, coming: Collection[str], own: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Those of the `coming` modules, each with the cause. The rank has itself imported `own`."""
    patches: dict[str | int, dict[str, object]] = {}
    for name in coming:
        for source in () if is_torch(name) else hidden.steps[name]:
            if source not in patches:
                patches[source] = {} if source in own else _patches(source, own)
            for held in _held(hidden.modules[name]) if patches[source] else ():
                new = patches[source].get(held.__name__, held)
                is_original = definer(held) not in own and _is_from(held, str(source))
                if new is not held and is_original and home(held) != name:
                    yield name, f"{definer(new)} has replaced {source}.{held.__name__}"


def _patches(source: str | int, own: Collection[str]) -> dict[str, object]:
    members = namespace(sys.modules.get(str(source))).copy()
    return {
        key: value
        for key, value in members.items()
        if definer(value) in own and not issubclass(type(value), ModuleType)
    }


def _held(module: object) -> Iterator[type | FunctionType]:
    """Its functions and classes, and the bases of those."""
    for value in list(namespace(module).values()):
        if issubclass(type(value), type):
            yield from (value, *value.__bases__)
        elif type(value) in (FunctionType, type(len)):
            yield value


def _is_from(value: type | FunctionType, source: str) -> bool:
    """A built-in may name a private module, or none."""
    return package_of(home(value)) in ("", package_of(source))
