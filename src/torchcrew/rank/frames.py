"""Reads the frames of a thread that is running. Watching threads never touch `f_back` themselves.

Before Python 3.12, making a frame's object can start a collection. A tensor that it frees gives up
the GIL, the other thread returns from that frame, and the process crashes or deadlocks.
"""

import gc
import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate, compress, repeat, takewhile
from operator import methodcaller
from types import FrameType
from typing import Any, TypeVar

Frames = list[FrameType]  # A stack, with the innermost frame first.

_T = TypeVar("_T")
_call = methodcaller("__call__")


def innermost() -> dict[int, FrameType]:
    """The frame that each thread is in."""
    return _without_collection(sys._current_frames)


def handled_exceptions() -> dict[int, Any]:
    """The exception that each thread is handling. Before Python 3.12 it is a triple."""
    return _without_collection(sys._current_exceptions)


def stack(frame: FrameType | None) -> Frames:
    chain: Any = takewhile(bool, accumulate(repeat("f_back"), getattr, initial=frame))
    return _without_collection(partial(list, chain))


def variables(frame: FrameType) -> dict[str, Any]:
    return dict(_without_collection(partial(getattr, frame, "f_locals")))


def module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _without_collection(read: Callable[[], _T]) -> _T:
    """`read` is native, like each step here. So the script never runs, or forks, in between."""
    was_on: list[bool] = []
    note = partial(was_on.extend, map(_call, [gc.isenabled]))
    restore: Callable[[], object] = partial(list, map(_call, compress([gc.enable], was_on)))
    results: list[Any] = list(map(_call, (note, gc.disable, read, restore)))
    return results[2]  # type: ignore[no-any-return]
