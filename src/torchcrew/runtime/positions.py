"""The position in the code at which a frame stands."""

import functools
import sys
from itertools import islice
from types import CodeType, FrameType

Position = tuple[CodeType, object]


def position_of(frame: FrameType) -> Position:
    """The same each time. `f_lasti` shifts once Python has specialised a loop or a call."""
    return frame.f_code, _in_source(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=1024)
def _in_source(code: CodeType, offset: int) -> object:
    if sys.version_info >= (3, 11):
        return next(islice(code.co_positions(), offset // 2, None))
    return offset
