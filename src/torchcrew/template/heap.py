"""Lay out the template's memory so that it and its forks take fewer page faults."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

_SIZES = (1 << 16, 4096, 1024, 256, 128, 64, 32)  # With glibc's header of 8 bytes.
_NEAR = 1 << 17
_MOST_BYTES = 1 << 25
_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_room_for_frames(function: _Function) -> _Function:
    """Make its frame so large that Python's block for it has half a megabyte to spare.

    Frames otherwise lie in blocks of 16 kB, and each call across the end of one maps and unmaps
    the next. The deep stacks of imports do that tens of thousands of times.
    """
    function.__code__ = function.__code__.replace(co_stacksize=1 << 16)
    return function


def fill_gaps() -> None:
    """Allocate malloc's free blocks for good, so that a fork puts its own on new pages.

    The blocks are all over the heap, and a fork copies each page that it writes to.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    malloc, end = libc.malloc, libc.sbrk
    malloc.restype = end.restype = ctypes.c_size_t
    libc.malloc_trim(0)
    for size in _SIZES:
        for _ in range(min(_MOST_BYTES // size, 20_000)):
            if abs(end(0) - malloc(size - 8)) < _NEAR + size:
                break
