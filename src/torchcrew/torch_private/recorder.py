"""torch's flight recorder: the calls that a process's groups have started and finished.

Nothing here imports torch. A rank that was not forked does so when its script does, and an agent
never. If torch has changed, each function finds nothing.
"""

import os
import socket
import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

C10D = "torch.distributed.distributed_c10d"
CHANGED = (AttributeError, KeyError, TypeError, ValueError, RuntimeError)
# DDP's first collective is often a script's first, in which NCCL connects before it records it.
DDP_START = "_verify_param_shape_across_processes"

_NATIVE = "torch._C._distributed_c10d"
_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace", "_dump_xccl_trace")
_HANDLERS = ("fr_trace_json", "dump_nccl_trace_json")
_SERVER_GREETING = b"Server listening to UNIX"
_FETCH_SECONDS = 1.0


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """One recorded call, with torch's names for its fields."""

    profiling_name: str
    process_group: tuple[str, str]  # The name, which a later group may reuse, and a description.
    pg_id: int
    is_p2p: bool
    collective_seq_id: int
    p2p_seq_id: int
    state: str
    retired: bool
    time_created_ns: int
    time_discovered_completed_ns: int | None = None
    record_id: int = 0
    duration_ms: float | None = None
    thread_id: str = ""
    thread_name: str = ""
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []

    @property
    def group(self) -> str:
        return self.process_group[0]

    @property
    def backend(self) -> str:
        return self.profiling_name.partition(":")[0]

    @property
    def operation(self) -> str:
        return self.profiling_name.partition(":")[2]

    @property
    def is_of_backward(self) -> bool:
        """Whether a device's backward pass has made it."""
        return self.thread_name.startswith("pt_autograd")

    @property
    def closes_batch(self) -> bool:
        return self.profiling_name.endswith("coalesced")

    @property
    def is_pending(self) -> bool:
        # Gloo leaves `state` at "scheduled" for ever, and NCCL retires an entry some time after it.
        return not self.retired and self.state != "completed"

    @property
    def last_change(self) -> float:
        """When it was made, or seen to be complete, in seconds since the epoch."""
        return max(self.time_created_ns, self.time_discovered_completed_ns or 0) / 1e9


class _Trace(msgspec.Struct):
    """The part of a dump that we read."""

    entries: list[Entry] = []


def turn_on() -> None:
    """Give the recorder the size that later versions default to, before the first group starts."""
    dumps = set(dir(sys.modules.get(_NATIVE))) & set(_DUMPS)
    if dumps and "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:
        name = "TORCH_FR" if "_dump_fr_trace" in dumps else "TORCH_NCCL_TRACE"
        os.environ.setdefault(f"{name}_BUFFER_SIZE", "2000")


def is_timed() -> bool:
    """Whether the user has NCCL's collectives timed. We never do: it can hang torch's watchdog."""
    return os.environ.get("TORCH_NCCL_ENABLE_TIMING", "").lower() in ("1", "y", "yes", "t", "true")


def _dumps(*, with_entries: bool) -> Iterator[Any]:
    import pickle  # Not above: every process of a run imports this module, and few need it.

    for name in _DUMPS:
        with suppress(*CHANGED):
            if sys.modules[C10D].is_initialized():
                yield pickle.loads(getattr(sys.modules[_NATIVE], name)(with_entries, False, False))


def progress_marks() -> list[Hashable]:
    """A value for each group that changes whenever it starts or completes a call. It is cheap."""
    with suppress(*CHANGED):
        return [
            (index, group, *status.values())
            for index, dump in enumerate(_dumps(with_entries=False))
            for group, status in dump.get("pg_status", {}).items()
        ]
    return []


def calls_made() -> int:
    """The number of collectives that the groups have started. It is cheap."""
    with suppress(*CHANGED):
        return sum(
            max(int(status["last_enqueued_collective"]), 0)
            for dump in _dumps(with_entries=False)
            for status in dump.get("pg_status", {}).values()
        )
    return 0


def entries() -> list[Entry]:
    """This process's entries, each backend's oldest first."""
    with suppress(msgspec.ValidationError):
        traces = [msgspec.convert(dump, _Trace) for dump in _dumps(with_entries=True)]
        return [entry for trace in traces for entry in trace.entries]
    return []


def group_ranks() -> dict[str, list[int]]:
    """The global ranks of each running group, by the name that its entries carry."""
    with suppress(*CHANGED):
        world = sys.modules[C10D]._world
        return {name: list(world.pg_group_ranks[pg]) for pg, name in list(world.pg_names.items())}
    return {}


def serve(path: str) -> bool:
    """Let `fetch` read this process's entries, from native threads that need no GIL.

    Returns whether torch can. The server is never shut down, since that would print warnings.
    """
    import ctypes
    import tempfile

    with suppress(*CHANGED, OSError), tempfile.TemporaryFile(dir=os.path.dirname(path)) as said:
        stderr = os.dup(2)
        os.dup2(said.fileno(), 2)  # It announces itself there, with a warning.
        try:
            server = sys.modules[_NATIVE]._WorkerServer(path)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            said.seek(0)
            os.write(2, b"".join(line for line in said if _SERVER_GREETING not in line))
        return True
    return False


def timed_entries(path: str) -> list[Entry]:
    """This process's entries of NCCL. If it serves them at `path`, they cost it little GIL."""
    found = fetch(path, _HANDLERS[1:]) if os.path.exists(path) else []
    return found or [entry for entry in entries() if entry.backend == "nccl"]


def fetch(path: str, handlers: Sequence[str] = _HANDLERS) -> list[Entry]:
    """The entries of the process that serves them at `path`."""
    found = []
    for handler in handlers:  # A handler that this torch lacks answers with plain text.
        with suppress(OSError, msgspec.DecodeError), socket.socket(socket.AF_UNIX) as server:
            server.settimeout(_FETCH_SECONDS)
            server.connect(path)
            request = f"POST /handler/{handler} HTTP/1.0\r\nContent-Length: 0\r\n\r\n"
            server.sendall(request.encode())
            with server.makefile("rb") as answer:
                body = answer.read().partition(b"\r\n\r\n")[2]
            found += msgspec.json.decode(body, type=_Trace).entries
    return found
