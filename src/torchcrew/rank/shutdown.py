"""End a rank by the interpreter's own exit, without the second that tearing down torch takes.

The modules that came from the template are left standing. Everything else is freed as usual.
"""

import ctypes
import faulthandler
import gc
import io
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from types import FunctionType, GeneratorType
from typing import Any, NamedTuple, NoReturn

from torchcrew.system.libraries import destructors

_python = ctypes.pythonapi
_SCRIPT = {"__main__", "__mp_main__"}
_TORCHS_LIBRARY = re.compile(rb"/lib(torch|c10)(_\w+)?\.so$")
_HANDLER_SECONDS = 3.0  # Less than a rank has after a failure.

_exits_quickly = False
_UNPLANNED = ctypes.c_void_p(id(_TORCHS_LIBRARY))  # Any address that is no library's handle.
_WRITERS = (io.TextIOWrapper, io.BufferedWriter)


class Inherited(NamedTuple):
    """What a fork has from its template."""

    modules: Collection[str]
    finalizable: Iterable[object]
    has_exit_functions: bool  # Of Py_AtExit, beyond the template's.


def skip_earlier_exit_handlers() -> None:
    """In the template: spare its forks the exit handlers of torch's native libraries.

    Those unregister each operator, which copies much of the shared memory. So exit() runs the
    handlers that are added from now on, and then turns into quick_exit(), which runs the other
    libraries' destructors. Nothing is skipped with LD_PRELOAD, which profilers use, or when native
    code calls exit() before the script has ended.
    """
    global _exits_quickly
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit") and not os.environ.get("LD_PRELOAD"):
        _exits_quickly = True
        libc["__cxa_atexit"](libc.fflush, None, None)
        libc.on_exit(libc.quick_exit, None)
        libc["__cxa_at_quick_exit"](libc.fflush, None)
        libc["__cxa_at_quick_exit"](libc["__cxa_finalize"], _UNPLANNED)  # It runs all the rest.
        with suppress(AttributeError, OSError):  # These wait for torch's handlers to flush them.
            cxx = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)
            for stream in ("_ZSt4cout", "_ZSt4clog"):
                libc["__cxa_atexit"](cxx["_ZNSo5flushEv"], cxx[stream], None)


def _queue_destructors() -> None:
    if _exits_quickly:
        libc = ctypes.CDLL(None)
        libc["__cxa_finalize"](_UNPLANNED)  # This drops that handle's function from quick_exit().
        register = libc["__cxa_at_quick_exit"]
        for address in reversed(destructors(lambda path: not _TORCHS_LIBRARY.search(path))):
            register(ctypes.c_void_p(address), None)


def exit_interpreter(status: int, inherited: Inherited | None, *, wait: float) -> NoReturn:
    """Exit with `status`, or die of the signal that a negative one names.

    Children that read from the rank have `wait` seconds to finish.
    """
    # Python drops the first of these just before it frees the modules, and the second just after.
    if inherited:
        vars(sys)["__interactivehook__"] = _Teardown(inherited)
        # Those functions are yet to come, and a stream that fails to flush changes the status.
        has_own_streams = sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__
        if _exits_quickly and not (inherited.has_exit_functions or has_own_streams):
            _exit_after_last_collection(max(status, 0))
    vars(sys)["_torchcrew_exit"] = _LastStep(status, wait)
    _queue_destructors()
    raise SystemExit(max(status, 0))  # The script may have replaced sys.exit.


def _exit_after_last_collection(status: int) -> None:
    """Python then only frees its own types and strings, which copies much of the shared memory."""
    leave = staticmethod(partial(ctypes.CDLL(None).exit, status))
    vars(sys)["__builtins__"] = type("Exit", (), {"__del__": leave})()  # This name is dropped last.


def exit_without_freeing(status: int, inherited: Inherited | None) -> NoReturn:
    """For a rank whose device is stuck, where freeing an object could wait for it."""
    threading.excepthook = lambda _: None  # A daemon thread may find its file closed.
    _finalize(gc.get_objects(), inherited.finalizable if inherited else ())
    _LastStep(status, 0).run()
    _run_exit_handlers_in_child()
    os._exit(status % 256)


def _run_exit_handlers_in_child() -> None:
    """Let native libraries write what they hold. A child has no device that it could wait for."""
    _queue_destructors()
    faulthandler.disable()  # If the child crashes, the rank has not.
    libc = ctypes.PyDLL(None)
    if (child := libc.fork()) == 0:
        libc.exit(0)
    deadline = time.monotonic() + _HANDLER_SECONDS
    with suppress(ChildProcessError):
        while child > 0 and os.waitpid(child, os.WNOHANG) == (0, 0):
            if time.monotonic() > deadline:
                return os.kill(child, signal.SIGKILL)
            time.sleep(0.01)


class _Teardown:
    """Frees the script's modules as Python would, and keeps the template's from it."""

    def __init__(self, inherited: Inherited) -> None:
        self._inherited = inherited

    def __del__(self) -> None:
        kept = [sys.modules.get(name) for name in set(self._inherited.modules) - _SCRIPT]
        _python.Py_IncRef(ctypes.py_object(kept))
        sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__
        for name in [name for name in sys.modules if name != "warnings"]:
            del sys.modules[name]
        gc.collect()
        # The template's objects are frozen, so these are the script's that its modules still hold.
        _finalize(gc.get_objects(), self._inherited.finalizable)
        for members in [each for each in gc.get_objects() if _is_module_namespace(each)]:
            members.update(dict.fromkeys(members.keys() - {"__builtins__", "__name__"}))
        gc.collect()
        sys.modules.clear()  # Not before: what a finalizer warns of needs the script's filters.


def _is_module_namespace(value: Any) -> bool:
    return type(value) is dict and "__loader__" in value and "__builtins__" in value


def has_finalizer(kind: type) -> bool:
    """Whether the class has a __del__ that is written in Python."""
    return any(type(vars(base).get("__del__")) is FunctionType for base in kind.__mro__)


def _finalize_order(kind: type) -> int | None:
    """When objects of this type are finalized: wrappers before the files that they write to."""
    if kind is GeneratorType:
        return 0
    own = kind not in (_Teardown, _LastStep) and has_finalizer(kind)
    if io.IOBase.__base__ not in kind.__mro__:
        return 2 if own else None
    if issubclass(kind, io.TextIOBase):
        return 1 if own else 3
    if kind.__module__ != "_io":
        return 4
    return 6 if kind is io.FileIO else 5


def _finalize(objects: list[Any], inherited: Iterable[object]) -> None:
    """Call each finalizer once, as the collector does. Python prints what they raise."""
    objects += inherited
    order = {kind: _finalize_order(kind) for kind in set(map(type, objects))}
    pending = [each for each in objects if order[type(each)] is not None]
    pending.sort(key=lambda each: order[type(each)] or 0)
    for each in pending:
        if not _is_standard_stream(each):
            _python.PyObject_CallFinalizer(ctypes.py_object(each))


def _is_standard_stream(candidate: Any) -> bool:
    standard = (sys.__stdin__, sys.__stdout__, sys.__stderr__)
    buffers = [getattr(stream, "buffer", None) for stream in standard]
    layers = (*standard, *buffers, *(getattr(buffer, "raw", None) for buffer in buffers))
    return any(candidate is layer for layer in layers)


class _LastStep:
    """What follows the freeing of the modules. It binds what it needs, as globals may be gone."""

    def __init__(self, status: int, wait: float) -> None:
        readers, pipes = _piped_children() if wait else ([], [])
        flushes = [stream.flush for stream in (sys.__stdout__, sys.__stderr__) if stream]
        flush_c, pid = ctypes.CDLL(None).fflush, os.getpid()
        close, waitpid, write, kill = os.close, os.waitpid, os.write, os.kill
        sleep, no_hang = time.sleep, os.WNOHANG
        collect, get_objects, writers = gc.collect, gc.get_objects, _WRITERS
        if status < 0:
            signal.signal(-status, signal.SIG_DFL)

        def attempt(function: Callable[..., Any], *args: object) -> Any:
            try:
                return function(*args)
            except (OSError, ValueError):  # It is closed, or has been collected.
                return None

        def run() -> None:
            for flush in flushes:
                attempt(flush)
            flush_c(None)
            if pipes:  # Python has one more collection to come, which may free their files.
                for each in get_objects():
                    if type(each) in writers and attempt(each.fileno) in pipes:
                        attempt(each.flush)
                collect()
            for pipe in pipes:
                attempt(close, pipe)
            left = wait
            for reader in readers:
                while left > 0 and attempt(waitpid, reader, no_hang) == (0, 0):
                    sleep(0.01)
                    left -= 0.01
            if readers and left <= 0:
                line = f"torchcrew: a child that reads from this rank has not ended in {wait:g} s"
                attempt(write, 2, f"{line}; a larger --shutdown-timeout waits longer\n".encode())
            if status < 0:
                kill(pid, -status)

        self.run = run

    def __del__(self) -> None:
        self.run()


def _piped_children() -> tuple[list[int], list[int]]:
    """The children that this process has given a pipe as their stdin, and its ends of those.

    What a run leaves behind is killed, and these may still have to write what they have read.
    """
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ours = {int(name): _opened("self", name) for name in os.listdir("/proc/self/fd")}
    except (AttributeError, OSError):  # It has no child, or this is not Linux.
        return [], []
    import psutil

    inputs = {child.pid: _opened(child.pid, 0) for child in psutil.Process().children()}
    piped = {
        pid: file for pid, file in inputs.items() if file[:5] == "pipe:" and file != ours.get(0)
    }
    return list(piped), [number for number, file in ours.items() if file in piped.values()]


def _opened(process: int | str, descriptor: int | str) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{process}/fd/{descriptor}")
    return ""
