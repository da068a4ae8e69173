"""The process groups that carry our own messages, and how groups end."""

import threading
import weakref
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from torchcrew.errors import UsageError
from torchcrew.runtime import activity, devices
from torchcrew.runtime.identity import get_rank, get_world_size
from torchcrew.system.processes import await_gloo_threads
from torchcrew.torch_private.groups import keep, release_ended

LONGEST_TIMEOUT = timedelta(days=24)  # The most milliseconds that fit a C int.
DEFAULT_TIMEOUT = timedelta(minutes=30)  # torch's own, for Gloo.
_DESTROY_SECONDS = 10.0

timeout = DEFAULT_TIMEOUT  # That of the default group, if setup() started it.

_side_groups: dict[tuple[str, dist.ProcessGroup], dist.ProcessGroup] = {}
_with_cpu: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()  # Each step asks.


def has_group() -> bool:
    """Whether the default process group is running."""
    return dist.is_available() and dist.is_initialized()


def world() -> dist.ProcessGroup:
    """The default group, or an error that says how to get one."""
    if not has_group():
        raise UsageError(
            f"this is rank {get_rank()} of {get_world_size()}, but the ranks are not connected: "
            "call torchcrew.setup() first, and cleanup() only after the last collective"
        )
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def backends(group: dist.ProcessGroup | None = None) -> dict[str, str]:
    """The group's backend for each device type, as in {"cpu": "gloo", "cuda": "nccl"}."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device: backend for device, _, backend in pairs}


def cpu_group() -> dist.ProcessGroup:
    """A group of all ranks that takes CPU tensors. Call it on every rank."""
    group = world()
    # Only a group that the script started itself can lack a CPU backend.
    if group not in _with_cpu:
        if "cpu" not in backends(group):
            return _side_group("cpu", None)
        _with_cpu.add(group)
    return group


def untimed_group() -> dist.ProcessGroup:
    """A CPU group of all ranks for waits of any length. It still notices a rank that dies."""
    return _side_group("untimed", LONGEST_TIMEOUT)


def keep_groups() -> None:
    """Hold on to every running group, so that ending it cannot deadlock."""
    keep(world())


def release_ended_groups() -> None:
    """Free the sockets and threads of earlier groups, which are idle by the next setup."""
    _side_groups.clear()
    release_ended()


def end_groups() -> None:
    """End all groups, and give up on one that waits for a rank that will never answer."""
    keep_groups()
    thread = threading.Thread(target=_destroy, name="cleanup", daemon=True)
    with suppress(RuntimeError):  # Python 3.12 starts no thread at exit, which ends them anyway.
        thread.start()
        activity.join(thread, _DESTROY_SECONDS)
    await_gloo_threads()


def _destroy() -> None:
    if devices.is_bound():  # A new thread starts on GPU 0, and would take memory there.
        devices.bind(devices.get_device())
    dist.destroy_process_group()


def _side_group(purpose: str, limit: timedelta | None) -> dist.ProcessGroup:
    key = (purpose, world())
    if key not in _side_groups:
        _side_groups[key] = dist.new_group(backend="gloo", timeout=limit)
        keep_groups()
    return _side_groups[key]
