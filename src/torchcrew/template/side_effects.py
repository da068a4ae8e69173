"""Notice what an import does to its process that a fork loses, or that a script would see."""

import _signal  # type: ignore[import-not-found]  # signal makes an enum of each result.
import _thread
import ctypes
import logging
import multiprocessing
import operator
import os
import random
import re
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

from torchcrew.template.notes import namespace

_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dri/")
# Such as NVML's, which a package opens by asking whether there is a GPU.
_HARMLESS_FILES = ("/dev/", "/proc/", "anon_inode:")
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)  # PyArrow's allocator, which has handlers for a fork.
_NEVER_SHARED = ("starts the accelerator", "starts a thread", "prints")
_SHARED_MAPPING = re.compile(rb" rw.s \S+ (\S+ \d+) +(?! |/dev/(?!zero|shm/))")  # Not a driver's.
_SIGNALS = range(1, 32)
_MUCH_USED = re.compile(
    r"numpy(\.(random|linalg))?|torch(\.(amp|autograd|cuda|distributed|serialization))?"
    r"|torch\.(nn|optim|utils\.data)(\.[a-z]\w*)*"
)
_libc = ctypes.CDLL(None)
_libc.initstate.restype = ctypes.c_void_p


class ProcessState:
    """The process as it was at the last look. Descriptor 1 must be a file."""

    def __init__(self) -> None:
        while random.getstate()[1][-1] > 100:  # Then its words last for some hundreds of draws.
            random.getrandbits(2048)
        self._path = list(sys.path)
        self._files, self._threads = _open_files(), _threads()
        self._settings = self._read_settings()

    def change(self, *, settings: bool) -> str:
        """What has happened since the last look, as in "starts a thread".

        Without `settings`, only what a fork loses counts.
        """
        files, threads, now = _open_files(), _threads(), self._read_settings()
        watched = self._settings if settings else _NEVER_SHARED
        changes = [what for what in watched if self._settings[what] not in (None, now[what])]
        if any(path.startswith(_DRIVER_FILES) for _, path in files - self._files):
            changes.append("starts the accelerator")
        if threads - self._threads and _outlive_a_fork(threads - self._threads):
            changes.append("starts a thread")
        if any(not path.startswith(_HARMLESS_FILES) for _, path in files - self._files):
            changes.append("keeps a file or a socket open")
        self._files, self._threads, self._settings = files, threads, now
        return changes[0] if changes else ""

    def _read_settings(self) -> dict[str, object]:
        torch: Any = sys.modules["torch"]
        numpy: Any = getattr(sys.modules.get("numpy.random.mtrand"), "get_state", None)
        _libc.fflush(None)
        return {
            "starts the accelerator": has_started_accelerator(),
            "starts a thread": _thread._count(),
            "prints": os.fstat(1).st_size,
            "seeds Python's random generator": random.getstate()[1][:4],
            "uses C's random generator": _c_random_state(),
            "uses NumPy's random generator": numpy and _numpy_position(numpy(legacy=False)),
            "uses torch's random generator": torch.get_rng_state()[:64].tolist(),
            "changes a setting of torch": _torch_settings(torch),
            "configures logging": (logging.root.level, *logging.root.handlers),
            "handles a signal": list(map(_signal.getsignal, _SIGNALS)),
            "replaces a standard stream": (sys.stdin, sys.stdout, sys.stderr),
            "changes sys.path": sys.path[: len(self._path)],  # setuptools appends a folder.
            "changes the working directory": os.readlink("/proc/self/cwd"),
            "changes a setting of Python": (
                *(sys.excepthook, threading.excepthook, sys.gettrace(), sys.getrecursionlimit()),
                multiprocessing.get_start_method(allow_none=True),
            ),
        }


def _c_random_state() -> bytes:
    """That of rand(), which shows only when it is exchanged for another."""
    other = ctypes.create_string_buffer(128)
    state = ctypes.c_void_p(_libc.initstate(1, other, len(other)))
    words = ctypes.string_at(state, 128)
    _libc.setstate(state)
    return words


def _numpy_position(state: dict[str, Any]) -> object:
    words = state["state"]
    return (words["pos"], *words["key"][:4].tolist()) if "key" in words else state


def _torch_settings(torch: Any) -> list[object]:
    settings = [
        *(torch.get_default_dtype(), torch.empty(0).device, torch.is_grad_enabled()),
        *(torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled()),
        *(torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
        *(torch.backends.cudnn.enabled, torch.multiprocessing.get_sharing_strategy()),
    ]
    with suppress(RuntimeError):  # They refuse once the newer way to set them has been used.
        settings += [torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32]
    return settings


def has_started_accelerator() -> bool:
    torch = sys.modules["torch"]
    return bool(torch.cuda.is_initialized() or torch.xpu.is_initialized())


def holds_driver() -> bool:
    return any(path.startswith(_DRIVER_FILES) for _, path in _open_files())


def shared_memory() -> set[bytes]:
    """The writable mappings that all forks would have in common, such as a semaphore's."""
    with open("/proc/self/maps", "rb") as maps:
        return set(_SHARED_MAPPING.findall(maps.read()))


def _open_files() -> set[tuple[str, str]]:
    files = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            files.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return files


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def _outlive_a_fork(threads: set[str]) -> bool:
    """A pool that is made for forking, as OpenBLAS's is, ends its threads before each fork."""
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    for thread in threads:
        with suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            if name.read().strip() not in _FORK_SAFE_THREADS:
                return True
    return False


class Functions:
    """The functions and methods that scripts use most, to notice an import that replaces one."""

    def __init__(self, modules: Mapping[str, ModuleType]) -> None:
        self._owners: list[Mapping[str, Any]] = []
        self._names: list[str] = []
        self._originals: list[object] = []
        self._labels: list[str] = []
        self._classes: set[int] = set()
        for name, module in modules.items():
            if name in sys.stdlib_module_names or _MUCH_USED.fullmatch(name):
                self._add(name, members := namespace(module))
                for key, value in members.items():
                    if issubclass(type(value), type) and key[:1] != "_":
                        self._add_class(name, key, value)

    def _add_class(self, module: str, name: str, cls: type) -> None:
        home = vars(cls).get("__module__")
        if str(home).startswith(module) and id(cls) not in self._classes:
            self._classes.add(id(cls))
            self._add(f"{module}.{name}", vars(cls))

    def _add(self, label: str, members: Mapping[str, Any]) -> None:
        names = [name for name, value in members.items() if callable(value)]
        self._owners += [members] * len(names)
        self._labels += [label] * len(names)
        self._names += names
        self._originals += map(members.__getitem__, names)

    def replaced(self) -> tuple[str, object] | None:
        """The full name and the new value of one that has been replaced since the last look."""
        with suppress(KeyError):
            current = map(operator.getitem, self._owners, self._names)
            if all(map(operator.is_, current, self._originals)):
                return None
        before = self._originals
        self._originals = [o.get(name) for o, name in zip(self._owners, self._names, strict=True)]
        for at, value in enumerate(self._originals):
            if value is not before[at]:
                return f"{self._labels[at]}.{self._names[at]}", value
        return None
