"""Whether a rank's main thread waits for other ranks at this instant, or else its line."""

import _thread
import functools
import os
import re
import sys
import zlib
from contextlib import suppress
from enum import Enum, auto

from torchcrew.rank import frames
from torchcrew.rank.device_waits import DeviceWaits
from torchcrew.rank.waits import calls_wait
from torchcrew.system.installed import STANDARD_LIBRARY, in_site_packages, is_installed
from torchcrew.torch_private.batches import awaited_batch, awaits_batch

Line = tuple[str, int, str]  # Its file, its number and its function.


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


def _code_of(frame: frames.FrameCopy) -> _Code:
    return _code_in(frame.f_code.co_filename)


@functools.cache
def _code_in(file: str) -> _Code:
    is_library = is_installed(file)
    for pattern, code in _FILES.items():
        if re.search(pattern, file) and (is_library or code is _Code.LIBRARY):
            return code
    if not is_library:
        return _Code.USER
    is_standard = file.startswith(STANDARD_LIBRARY) and not in_site_packages(file)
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

    def working_at(self) -> Line | None:
        """The user's innermost line, or the innermost of all. None while it waits."""
        stack = main = frames.stack(self._ident)
        loader = next((each for each in main if awaits_batch(each.f_code, each.f_globals)), None)
        self.batch = awaited_batch(loader.variables()) if loader else None
        if self._device.name and _code_of(main[0]) is _Code.BACKWARD:
            others = set(frames.threads()) - {self._ident, _thread.get_ident()}
            stack = next(filter(_is_hook, map(frames.stack, others)), main)
        frame = next((each for each in stack + main if _code_of(each) is _Code.USER), stack[0])
        line = frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name
        return None if self._waits(stack) else line

    def _waits(self, stack: frames.Frames) -> bool:
        frame = next((each for each in stack if _code_of(each) is not _Code.STANDARD), stack[-1])
        if (code := _code_of(frame)) in (_Code.USER, _Code.LIBRARY, _Code.STANDARD):
            if not (frame is stack[0] and calls_wait(frame)):  # As for an asynchronous collective.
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


def _is_hook(stack: frames.Frames) -> bool:
    """For a device, torch runs backward on a thread that neither the script nor we have started."""
    return bool(stack) and stack[-1].module not in ("threading", "torchcrew.rank.monitor")
