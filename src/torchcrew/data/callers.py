"""Who draws from a loader: the script's calls, and the generators between it and its loop."""

import inspect
import itertools
import queue
import sys
from collections import deque
from collections.abc import Collection, Iterator, Sized
from types import CodeType, FrameType
from typing import Any

from torchcrew.runtime.positions import Position, position_of

Site = tuple[Position, ...]  # The calls that lead to a place in the code.


def _frames() -> Iterator[FrameType]:
    """The running frames, the innermost first, without this package's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def _generators() -> Iterator[FrameType]:
    return itertools.takewhile(
        lambda frame: frame.f_code.co_flags & inspect.CO_GENERATOR, _frames()
    )


def call_site() -> Site:
    return tuple(map(position_of, _frames()))


def site_in_script() -> Site:
    """The same for all of torchcrew's calls that one line of the script leads to."""
    own = (f for f in _frames() if not f.f_globals.get("__name__", "").startswith("torchcrew."))
    return tuple(map(position_of, own))


def reachable_queues() -> set["queue.Queue[Any]"]:
    """Those that the running functions name, or hold as attributes of `self`."""
    values: list[object] = []
    for frame in _frames():
        values += frame.f_locals.values()
        values += getattr(frame.f_locals.get("self"), "__dict__", {}).values()
        values += map(frame.f_globals.get, frame.f_code.co_names)
    return {each for each in values if type(each) is queue.Queue}


def empty_queues() -> list[Sized]:
    """The empty deques and lists of the drawing generators, which a prefetcher is about to fill."""
    found: list[Sized] = []
    for frame in _generators():
        variables = frame.f_locals
        found += [each for each in variables.values() if type(each) in (deque, list) and not each]
        if type(variables) is dict:  # A copy that the frame keeps, up to Python 3.12.
            variables.clear()
    return found


def keep_while_drawing(value: object, but: Collection[CodeType]) -> None:
    """Keep `value` alive until the drawing generators have finished, except those of `but`."""
    for frame in _generators():
        if frame.f_code not in but:
            frame.f_locals["torchcrew pass"] = value
