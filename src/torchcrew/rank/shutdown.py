"""End a rank with all that a script can see of a normal exit, without its second of teardown."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from types import FunctionType, GeneratorType
from typing import Any, NoReturn

from torchcrew.rank.monitor import Probe
from torchcrew.system.threads import await_gloo_threads

# Their open files are completed by native destructors, which only Python's own exit runs.
_NEED_TEARDOWN = ("h5py", "netCDF4", "cv2", "av")


def leave(status: int, probe: Probe, *, quickly: bool) -> NoReturn:
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except BaseException:  # noqa: BLE001 - As the interpreter does, it reports and goes on.
        traceback.print_exc()
    atexit._run_exitfuncs()
    probe.fall_silent()
    await_gloo_threads()
    if status >= 0 and (not quickly or any(name in sys.modules for name in _NEED_TEARDOWN)):
        sys.exit(status)
    _finalized = _finalize_objects()  # Kept, since freeing them would call __del__ again.
    _flush_standard_streams()
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status % 256)


def _turn(kind: type) -> int | None:
    """When objects of this type are finalized: wrappers before the files that they write to."""
    if kind is GeneratorType:
        return 0
    own = isinstance(getattr(kind, "__del__", None), FunctionType)
    if not issubclass(kind, io.IOBase):
        return 2 if own else None
    if issubclass(kind, io.TextIOBase):
        return 1 if own else 3
    if kind.__module__ != "_io":
        return 4
    return 6 if kind is io.FileIO else 5


def _finalize_objects() -> list[Any]:
    """The template's objects are frozen, so this sees only what the script made."""
    objects = gc.get_objects()
    if Probe not in map(type, objects):  # The script has called gc.freeze() too.
        gc.unfreeze()
        objects = gc.get_objects()
    turns = {kind: _turn(kind) for kind in set(map(type, objects))}
    mortal: list[Any] = [each for each in objects if turns[type(each)] is not None]
    mortal.sort(key=lambda each: turns[type(each)] or 0)
    warnings.simplefilter("ignore", ResourceWarning)
    threading.excepthook = lambda _: None  # A daemon thread may find its file closed.
    files = [each for each in mortal if isinstance(each, io.IOBase)]
    for file in files:  # First, because a finalizer may read or rename what was written.
        with suppress(Exception):
            file.flush()
    for each in mortal:
        with suppress(Exception):
            if not _is_standard_stream(each):
                each.__del__()
    return objects


def _is_standard_stream(candidate: object) -> bool:
    try:
        return isinstance(candidate, io.IOBase) and candidate.fileno() <= 2
    except (OSError, ValueError, AttributeError):
        return False


def _flush_standard_streams() -> None:
    import ctypes

    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    ctypes.CDLL(None).fflush(None)
