"""The status with which this process ends, which Python keeps from its exit functions.

The interpreter reads `code` from the SystemExit that ends the script, with no Python frame beneath
the read. So that attribute is watched, which costs nothing while the script runs.
"""

import atexit
import ctypes
import functools
import gc
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType

_requested: int | None = None  # By the SystemExit that has ended the script.
_listeners: list[Callable[[int], None]] = []
_uncaught: Callable[[], BaseException | None]  # Set by `watch`.
_replacements: list[tuple[int, int, BaseException | None]] = []  # With the pid and the error.


def uncaught_from_now() -> Callable[[], BaseException | None]:
    """A function for the exit, which gives the exception that has ended the script, if any.

    An earlier one, at a prompt, has ended nothing.
    """
    old = getattr(sys, "last_value", None)
    return lambda: None if (last := getattr(sys, "last_value", None)) is old else last


@functools.cache
def watch() -> None:
    """Call it while the script runs, so that `requested` knows."""
    global _uncaught
    _uncaught, code = uncaught_from_now(), vars(SystemExit)["code"]

    def read(error: SystemExit) -> object:
        global _requested
        value = code.__get__(error)
        if sys._getframe().f_back is None:
            _requested = value & 0xFF if isinstance(value, int) else int(value is not None)
            while _listeners:
                _listeners.pop()(_requested)
        return value

    [members] = gc.get_referents(vars(SystemExit))  # The dict behind the class's read-only view.
    members["code"] = property(read, code.__set__, code.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        _have_exit_raise()


def _have_exit_raise() -> None:
    """Before Python 3.12, sys.exit makes no SystemExit object unless something catches it.

    The function is changed in place, since `sys.exit(main())` has looked it up already.
    """

    class Raiser(ModuleType):  # A built-in is pickled by its name only if it is bound to a module.
        def __call__(self, status: object = None, /) -> None:
            if isinstance(status, SystemExit):
                raise status
            raise SystemExit() if status is None else SystemExit(status)

    class Definition(ctypes.Structure):  # PyMethodDef, whose flag 1 is METH_VARARGS.
        _fields_ = (
            ("name", ctypes.c_char_p),
            ("function", ctypes.c_void_p),
            ("flags", ctypes.c_int),
            ("doc", ctypes.c_char_p),
        )

    python, raise_exit = ctypes.pythonapi, Raiser("sys")
    call = ctypes.cast(python.PyObject_CallObject, ctypes.c_void_p)
    definition = Definition(b"exit", call, 1)
    python.Py_IncRef(ctypes.py_object((definition, raise_exit)))
    python.Py_IncRef(ctypes.py_object(raise_exit))
    is_wrapped = not isinstance(sys.exit, BuiltinFunctionType)  # As by wandb.
    for each in gc.get_referrers(sys) if is_wrapped else [sys.exit]:
        if isinstance(each, BuiltinFunctionType) and each.__name__ == "exit":
            # PyCFunctionObject's m_ml, m_self, m_module, m_weakreflist and vectorcall.
            fields = (ctypes.c_void_p * 5).from_address(id(each) + object.__basicsize__)
            definition.doc = Definition.from_address(fields[0] or 0).doc
            fields[0], fields[1], fields[4] = ctypes.addressof(definition), id(raise_exit), None


def call_at_request(listener: Callable[[int], None]) -> None:
    """Give it the status of a SystemExit that ends the script, while its frames are still alive."""
    watch()
    _listeners.append(listener)


def requested() -> int:
    """In an exit function: the status of the SystemExit that has ended the script, or else 0."""
    return _requested or 0


def replace(status: int, *, after: BaseException | None = None) -> None:
    """End with `status` in place of 0, or in place of 1 if `after` is what ends the script."""
    watch()
    _replacements.append((os.getpid(), status, after))
    atexit.unregister(_apply)
    atexit.register(_apply)


def fail_at_exit() -> bool:
    """In an exit function, after `watch`: end with 1 in place of 0. False if it ends otherwise."""
    _replacements.append((os.getpid(), 1, None))
    _apply()
    return replacement() == 1


def replacement() -> int:
    """In an exit function: the status that takes the place of the script's own, or else 0."""
    ending = os.getpid(), _uncaught() if _replacements and _requested is None else None
    found = (status for pid, status, after in _replacements if (pid, after) == ending)
    return 0 if _requested else next(found, 0)


def _apply() -> None:
    if status := replacement():
        # As a handler of C's exit(), a second exit() runs the other handlers and has the last word.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(status), None)
