"""The exit status of a script that stopped at `should_stop()`, where our launcher cannot set it.

Python tells no exit handler with which status the script ends. So the outermost frame is traced:
it sees the SystemExit, or the return. Only rank 0's status changes, and it exits last, because
torchrun and mpiexec end the other ranks at the first status that is not 0.
"""

import atexit
import dis
import os
import sys
import threading
import traceback
from contextlib import suppress
from datetime import timedelta
from types import FrameType
from typing import Any

import torch.distributed as dist

from torchcrew.runtime import groups
from torchcrew.runtime.identity import get_rank, get_world_size
from torchcrew.torch_private.autograd import store_of

_LONGEST_WAIT = timedelta(minutes=5)  # For the other ranks, which may still be saving.


def replace_zero(status: int) -> None:
    """From now on the run ends with `status` in place of 0. Call it on every rank."""
    _Ending(status).watch()


class _Ending:
    def __init__(self, status: int) -> None:
        self._status, self._owner = status, os.getpid()
        self._rank, size = get_rank(), get_world_size()
        self._keys = [f"torchcrew/stopped/{rank}" for rank in range(size)]
        self._store: Any = store_of(groups.world()) if size > 1 else None
        self._is_replaced = False

    def watch(self) -> None:
        if self._store is not None:
            atexit.register(self._at_exit)
        is_free = sys.gettrace() is None  # A debugger's tracing must stay.
        if self._rank == 0 and is_free and threading.current_thread() is threading.main_thread():
            *_, (outermost, _) = traceback.walk_stack(sys._getframe())
            outermost.f_trace, outermost.f_trace_lines = self._trace, False
            sys.settrace(lambda *_: None)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if os.getpid() != self._owner:
            return None
        if event == "exception" and isinstance(error := argument[1], SystemExit):
            if error.code in (None, 0):
                error.code, self._is_replaced = self._status, True
        # A frame that an exception leaves has this event too, at another instruction.
        elif event == "return" and "RETURN" in dis.opname[frame.f_code.co_code[frame.f_lasti]]:
            self._is_replaced = True
            raise SystemExit(self._status)
        return self._trace

    def _at_exit(self) -> None:
        if os.getpid() == self._owner:
            with suppress(dist.DistError):  # A rank has died, and the store may have gone with it.
                self._store.set(self._keys[self._rank], "")
                if self._is_replaced:
                    self._store.wait(self._keys, _LONGEST_WAIT)
