"""End a rank with all that a script can see of a normal exit, without its second of teardown."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from types import FunctionType, GeneratorType
from typing import Any, NoReturn

from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.rank.monitor import Monitor
from torchcrew.runtime import activity
from torchcrew.system.processes import await_gloo_threads
from torchcrew.torch_private import recorder
from torchcrew.torch_private.used_devices import used_devices

# Their open files are completed by native destructors, which only Python's own exit runs.
_NEED_TEARDOWN = ("h5py", "netCDF4", "cv2", "av")
# NCCL's own threads may still be sending what a finished kernel has handed them.
_SENDING_SECONDS = 0.25


def end_process(status: int, monitor: Monitor, *, quickly: bool) -> NoReturn:
    """Exit with `status`, or die of the signal that a negative one names."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except BaseException:  # noqa: BLE001 - As the interpreter does, it reports and goes on.
        traceback.print_exc()
    atexit._run_exitfuncs()
    # After a failure, queued work may wait for ranks that will never come.
    stuck = status == 0 and monitor.is_ours() and not _finish_device_work(monitor)
    monitor.fall_silent()
    await_gloo_threads()
    slowly = not quickly or any(name in sys.modules for name in _NEED_TEARDOWN)
    if status >= 0 and slowly and not stuck:  # The interpreter's exit could wait for the device.
        sys.exit(status)
    _finalized = _finalize_objects()  # Kept, since freeing them would call __del__ again.
    _flush_standard_streams()
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status % 256)


def _finish_device_work(monitor: Monitor) -> bool:
    """Wait for the work queued on the devices in use. Returns False if time runs out.

    The CPU runs ahead of them, and the other ranks need this one's part in the last collectives.
    """
    if not (devices := used_devices()):
        return True

    def synchronize() -> None:
        torch = sys.modules["torch"]
        for device in devices:
            torch.accelerator.synchronize(None if device == "mps" else device)
        if recorder.group_ranks():
            time.sleep(_SENDING_SECONDS)

    # A thread, since the wait has no timeout of its own. It prints a device's error, if any.
    waiter = threading.Thread(target=synchronize, name="torchcrew-exit", daemon=True)
    seconds = max(monitor.spawn.exit_timeout, 2 * _SENDING_SECONDS)
    with activity.expected_wait(), suppress(KeyboardInterrupt):
        waiter.start()
        waiter.join(seconds)
        if waiter.is_alive():
            rank = monitor.spawn.rank
            monitor.send(m.Notice(NoticeCode.DEVICE_WORK_DROPPED, {"rank": rank, "limit": seconds}))
    return not waiter.is_alive()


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
    if Monitor not in map(type, objects):  # The script has called gc.freeze() too.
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
