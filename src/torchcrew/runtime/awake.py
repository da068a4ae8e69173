"""Waiting for other ranks without going to sleep, where a wait is short and a core is free."""

import ctypes
import os
import time
from collections.abc import Callable

# Before Python 3.13, os.sched_yield keeps the GIL, and the awaited thread may need it.
_yield_core = ctypes.CDLL(None).sched_yield
_CORES = os.cpu_count() or 1


def stay_awake(is_over: Callable[[], bool], seconds: float, ranks: int) -> None:
    """Ask `is_over` for at most `seconds`, until it says so.

    Any thread that wants the core gets it. If this host's `ranks` must share cores, it asks once.
    """
    deadline = time.perf_counter() + (seconds if ranks <= _CORES else 0)
    while not is_over() and time.perf_counter() < deadline:
        _yield_core()
