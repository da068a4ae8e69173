"""Whether a rank's main thread waits for other ranks at this instant, or else its line."""

import _thread
import functools
import gc
import os
import re
import sys
import zlib
from contextlib import suppress
from enum import Enum, auto
from types import FrameType

from torchcrew.diagnosis.sources import is_installed
from torchcrew.rank.device_waits import DeviceWaits
from torchcrew.rank.waits import calls_wait
from torchcrew.torch_private.batches import awaited_batch

Place = tuple[str, int, str]  # A file, a line and a function.

# There, a collection inside sys._current_frames() can deadlock.
_COLLECTS_UNDER_LOCK = (3, 11) <= sys.version_info < (3, 11, 9)


class _Code(Enum):
    """What a file holds. A thread that sleeps in one of the last three waits for other ranks."""

    USER = auto()
    STANDARD = auto()  # Its caller says what it is doing.
    LIBRARY = auto()
    COLLECTIVES = auto()
    BACKWARD = auto()  # DDP waits inside autograd's engine.
    PARALLEL = auto()  # These call collectives, or wait for their results.


_FILES = {
    r"/torch/distributed/checkpoint/|/torchinductor_|^<eval_with_key|^<frozen": _Code.LIBRARY,
    r"/torch/distributed/distributed_c10d\.py$": _Code.COLLECTIVES,
    r"/torch/autograd/(graph|__init__)\.py$": _Code.BACKWARD,
    r"/torch/(distributed/|nn/parallel/|futures/|_ops\.py$)": _Code.PARALLEL,
    r"/torchcrew/(models|runtime|torch_private)/": _Code.PARALLEL,
}


@functools.cache
def _code_in(file: str) -> _Code:
    is_library = is_installed(file)
    for pattern, code in _FILES.items():
        if re.search(pattern, file) and (is_library or code is _Code.LIBRARY):
            return code
    if not is_library:
        return _Code.USER
    is_standard = file.startswith(os.path.dirname(os.__file__)) and "-packages/" not in file
    return _Code.STANDARD if is_standard else _Code.LIBRARY


class MainThread:
    """The thread that makes this, as another thread sees it."""

    def __init__(self, device: DeviceWaits) -> None:
        self._ident, self._device = _thread.get_ident(), device
        self._id = _thread.get_native_id()
        self._queued = 0.0
        self.batch: tuple[int, int] | None = None  # What it awaited of a loader at the last look.

    def newly_queued(self) -> float:
        """The seconds since the last call in which it was ready to run, and had no CPU."""
        before, times = self._queued, self._read("schedstat").split()
        self._queued = int(times[1]) / 1e9 if times else before
        return self._queued - before

    def cpus(self) -> int:
        """A number for its host and the CPUs that it may use there."""
        own = sorted(os.sched_getaffinity(self._id)) if sys.platform == "linux" else []
        return zlib.crc32(repr((os.uname().nodename, own)).encode())

    def doing(self) -> Place | None:
        """The user's innermost line, or the innermost of all. None while it waits."""
        frames = _current_frames()
        del frames[_thread.get_ident()]  # A cycle through it would keep the script's tensors alive.
        frame = main = frames.pop(self._ident)
        self.batch = awaited_batch(main)
        if self._device.name and _code_in(main.f_code.co_filename) is _Code.BACKWARD:
            frame = next(filter(_is_hook, frames.values()), main)
        place = _user_line(frame) or _user_line(main) or _line(frame)
        return None if self._waits(frame) else place

    def _waits(self, frame: FrameType) -> bool:
        innermost = frame
        while (code := _code_in(frame.f_code.co_filename)) is _Code.STANDARD and frame.f_back:
            frame = frame.f_back
        if code in (_Code.USER, _Code.LIBRARY, _Code.STANDARD):
            if not (frame is innermost and calls_wait(frame)):  # As for an asynchronous collective.
                return False
        elif self._device.is_timed and code is not _Code.COLLECTIVES:
            return False  # It only queues work, and the device's own waits are measured.
        return self._sleeps() and self._device.is_idle()

    def _sleeps(self) -> bool:
        """Whether it neither computes nor is ready to. Only Linux tells."""
        return self._read("stat").rpartition(b") ")[2][:1] in (b"S", b"")

    def _read(self, name: str) -> bytes:
        with suppress(OSError):
            file = os.open(f"/proc/self/task/{self._id}/{name}", os.O_RDONLY)
            try:
                return os.read(file, 64)
            finally:
                os.close(file)
        return b""


def _current_frames() -> dict[int, FrameType]:
    if not (_COLLECTS_UNDER_LOCK and gc.isenabled()):
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def _is_hook(frame: FrameType) -> bool:
    """For a device, torch runs backward on a thread that neither the script nor we have started."""
    while frame.f_back:
        frame = frame.f_back
    return frame.f_globals.get("__name__") not in ("threading", "torchcrew.rank.monitor")


def _user_line(frame: FrameType | None) -> Place | None:
    while frame and _code_in(frame.f_code.co_filename) is not _Code.USER:
        frame = frame.f_back
    return frame and _line(frame)


def _line(frame: FrameType) -> Place:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name
