"""Spare a fork the functions that the template's extensions have given to Py_AtExit.

They expect their modules to be freed, and a fork leaves those standing: nanobind, which triton is
built with, would list each of its types as leaked. Python has no call that removes one, so those
between two marks in its table are overwritten.
"""

import ctypes

_python = ctypes.pythonapi
_NOTHING = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p)
_runtime = (ctypes.c_void_p * 4096).in_dll(_python, "_PyRuntime")  # The table is near its start.
_marks: list[int] = []


def mark() -> None:
    """In the template, before its imports."""
    if _python.Py_AtExit(_NOTHING) == 0:
        places = range(_marks[-1] + 1 if _marks else 0, len(_runtime))
        _marks.append(next(at for at in places if _runtime[at] == _NOTHING.value))


def skip_since_mark() -> None:
    """In a fork, before its own imports."""
    mark()
    for at in range(min(_marks, default=0), max(_marks, default=0)):
        _runtime[at] = _NOTHING.value


def any_added() -> bool:
    """In a fork: whether its own imports have added one."""
    return len(_marks) < 2 or bool(_runtime[_marks[-1] + 1])
