"""Letting Gloo's threads finish before the interpreter does."""

import os
import time
from contextlib import suppress

_TASKS = "/proc/self/task"
_MOST_SECONDS = 10.0


def await_gloo_threads() -> None:
    """Give up the GIL until none of them is ready to run. Only Linux can tell.

    After a collective has returned, its thread still needs the GIL to free the tensors. If it
    asks once the interpreter has begun to shut down, the process aborts. If a quick exit is
    going through all objects by then, older versions of torch print a warning for each tensor.
    """
    if not os.path.isdir(_TASKS):
        time.sleep(0.05)
        return
    deadline, quiet = time.monotonic() + _MOST_SECONDS, 0
    # Twice, since a thread that waits for the GIL seems idle while we hold it to look.
    while quiet < 2 and time.monotonic() < deadline:
        time.sleep(0.0005)
        quiet = 0 if any(_runs(task) for task in os.listdir(_TASKS)) else quiet + 1


def _runs(task: str) -> bool:
    with suppress(OSError), open(f"{_TASKS}/{task}/stat", "rb") as stat:
        return b"(pt_gloo_runloop) R " in stat.read()
    return False
