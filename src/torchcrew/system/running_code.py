"""The source and the variables of code that is running."""

import ast
import functools
import inspect
import linecache
import sys
from types import FrameType
from typing import Any


def tree_of(path: str) -> ast.Module:
    """It is empty if the file is gone, or is being edited."""
    return _parsed("".join(linecache.getlines(path)))


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Its globals and locals, read so that no object lives longer for it."""
    own = frame.f_locals
    variables = frame.f_globals | dict(own)
    # Up to Python 3.12 the frame keeps this copy, and so may a script that called `locals()`.
    is_copy = type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(own) <= 3:
        own.clear()
    return variables
