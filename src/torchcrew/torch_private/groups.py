"""The one list that keeps process groups alive, and what else torch keeps private about them.

Whoever drops the last reference to a Gloo group joins its threads while holding the GIL, which a
thread that has just finished a collective needs. That deadlocks, most often in DDP's reducer.
"""

import ctypes
import sys
from contextlib import suppress
from typing import Any

from torchcrew.torch_private.features import Feature, available

_RECENTLY_ENDED = 8  # Groups that ended before these are idle, and give their sockets back.

_kept: list[object] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))  # Through the interpreter's shutdown too.


def keep(*groups: object) -> None:
    """Hold on to `groups`, and to every running group, until long after each has ended."""
    release_ended(spare=_RECENTLY_ENDED)
    for group in (*groups, *(_running() or ())):
        if group not in _kept:
            _kept.append(group)


def release_ended(spare: int = 0) -> None:
    """Let go of the groups that have ended, but for the latest `spare` of them."""
    if (running := _running()) is not None:
        ended = [group for group in _kept if group not in running]
        for group in ended[: max(len(ended) - spare, 0)]:
            _kept.remove(group)


def timeout_of(group: Any) -> float:
    """The present timeout of the group's Gloo backend in seconds. Needs Feature.GROUP_TIMEOUT."""
    backend = group._get_backend(sys.modules["torch"].device("cpu"))
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    return float(backend.options._timeout.total_seconds())


def _running() -> list[Any] | None:
    """None if torch does not tell."""
    if not available(Feature.GROUP_LIST):
        return None
    c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
    return list(c10d._world.pg_map)


def has_failed_on(device: Any) -> bool:
    """Whether some group's watchdog has seen an error on this device. torch 2.6 does not tell."""
    for group in _running() or ():
        with suppress(AttributeError, RuntimeError):  # It may have no back end for the device.
            if group._get_backend(device).get_error().name != "SUCCESS":
                return True
    return False


def store_of(group: Any) -> Any:
    """The key-value store of a process group, or None."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    lookup = getattr(
        sys.modules["torch.distributed.distributed_c10d"], "_get_process_group_store", None
    )
    return lookup and lookup(group)
