"""Reads the stack of a thread that is running. Watching threads touch no frame but through this.

A frame that is held while its function returns keeps that function's files, tensors and iterators
alive. And before Python 3.12, making a frame's object can start a collection: a tensor that it
frees gives up the GIL, the thread returns from that frame, and the process crashes or deadlocks.
So a stack is copied by native calls alone, between which the GIL never changes hands.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, TypeVar

import msgspec

_T = TypeVar("_T")
_call = methodcaller("__call__")
_fields = attrgetter("f_code", "f_lasti", "f_lineno", "f_globals")


class FrameCopy(msgspec.Struct, frozen=True, eq=False):
    """A copy of where a frame stood."""

    thread: int
    f_code: CodeType
    f_lasti: int
    f_lineno: int | None
    f_globals: dict[str, Any]

    @property
    def module(self) -> str:
        return str(self.f_globals.get("__name__"))

    def original(self) -> FrameType | None:
        """None once it has returned. Ask only about a thread that waits, and let go at once."""
        frames: list[FrameType] = _without_collection(partial(list, _frames_of(self.thread)))
        return next((frame for frame in frames if frame.f_code is self.f_code), None)

    def variables(self) -> dict[str, Any]:
        frame = self.original()
        return dict(_without_collection(partial(getattr, frame, "f_locals"))) if frame else {}


Frames = list[FrameCopy]  # A stack, with the innermost frame first.


def threads() -> list[int]:
    idents: Iterator[list[int]] = map(list, map(_call, [sys._current_frames]))
    return _without_collection(idents.__next__)


def stack(thread: int) -> Frames:
    """Empty if the thread has ended."""
    copies = starmap(partial(FrameCopy, thread), map(_fields, _frames_of(thread)))
    return _without_collection(partial(list, copies))


def handled_exception(thread: int) -> BaseException | None:
    handled = _without_collection(sys._current_exceptions).get(thread)
    return handled[1] if isinstance(handled, tuple) else handled  # A triple before Python 3.12.


def _frames_of(thread: int) -> Iterator[Any]:
    """Nothing is read until it is iterated."""
    innermost = map(methodcaller("get", thread), map(_call, [sys._current_frames]))
    return takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))


def _without_collection(read: Callable[[], _T]) -> _T:
    """`read` is native, like each step here. So the script never sees the collector turned off."""
    was_on: list[bool] = []
    note = partial(was_on.extend, map(_call, [gc.isenabled]))
    restore: Callable[[], object] = partial(list, map(_call, compress([gc.enable], was_on)))
    results: list[Any] = list(map(_call, (note, gc.disable, read, restore)))
    return results[2]  # type: ignore[no-any-return]
