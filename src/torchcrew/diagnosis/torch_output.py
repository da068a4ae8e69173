"""What torch's own output means: the texts of its errors, and its flight recorder's entries."""

import re
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from torchcrew.diagnosis.observations import Call, Category, RankExit
from torchcrew.text import grouped
from torchcrew.torch_private.recorder import Entry

Members = Mapping[str, tuple[int, ...]]  # By the name of each running group. Empty for the world.

_SIZE_MISMATCH = "op.preamble.length <= op.nbytes"
# The first match counts. Each pattern holds a name that a script has no reason to write.
_TEXTS = {
    r"EADDRINUSE|[Aa]ddress already in use|Unable to find (address|interface) for": Category.OWN,
    _SIZE_MISMATCH: Category.SIZE_MISMATCH,
    r"DataLoader worker \(.*(killed by signal: Killed|exited unexpectedly$)": (
        Category.WORKER_KILLED
    ),
    r"(CUDA|HIP) error: invalid device ordinal": Category.NO_SUCH_DEVICE,
    r"Watchdog caught collective operation timeout|failed to pass monitoredBarrier"
    r"|^(Operation timed out!|Application timeout caused pair closure)$": Category.TIMEOUT,
    r"gloo/transport/|connectFullMesh|ncclRemoteError|NCCL communicator was aborted"
    r"|NCCL[\s\S]*Connection (closed|reset) by (remote )?peer|retrieving ncclUniqueId"
    r"|\bDist(Network|Store)Error\b": Category.CONNECTION_LOST,
    # torch turns an exception in a future's callback into a RuntimeError that names its type.
    r"\bPeerLost: ": Category.CONNECTION_LOST,
}
# How torch's log of an error begins, and C++'s last words. What comes before is the script's own.
_NATIVE_ERROR = re.compile(r"\[[EF]\d* [^\]]*\.cpp:\d+\]|terminat(e called|ing )")
_TIMED_OUT = re.compile(r"timed out|timeout(?!\(ms\))", re.IGNORECASE)
_DEVICE_FAULT = re.compile(
    r"uncorrectable (ECC|NVLink) error|fallen off the bus|GPU is lost|GPU requires reset"
    r"|CUDA error: system not yet initialized|CUDA-capable device\(s\) is/are busy or unavailable"
)
_SAME_TENSORS = re.compile(r"all_?reduce$|broadcast|reduce$|_?all_?gather|_?reduce_scatter")
_PEER = re.compile(r"(->|<-)(\d+)")
_CALLS_PER_GROUP = 4


def categorize(error_type: str, message: str) -> Category:
    """The category of an exception that torch's code, or native code, has raised.

    `error_type` has its module, as in a traceback.
    """
    if error_type != "RuntimeError" and not error_type.startswith("torch."):
        return Category.OWN
    category = _match(f"{error_type}\n{message}")
    if category is Category.CONNECTION_LOST and _TIMED_OUT.search(message):
        return Category.TIMEOUT
    return category


def category_of(ending: RankExit) -> Category:
    """The category of a rank's exception, or of the error with which native code aborted it."""
    # Gloo and NCCL abort from threads of their own, where Python sees no exception.
    if _SIZE_MISMATCH in ending.stderr:
        return Category.SIZE_MISMATCH
    if ending.error:
        return ending.error.category
    native = _NATIVE_ERROR.search(ending.stderr) if ending.status == -signal.SIGABRT else None
    return categorize("RuntimeError", ending.stderr[native.start() :]) if native else Category.OWN


def device_fault(ending: RankExit) -> str:
    """The words, if any, with which a driver has told a rank that its hardware has failed."""
    found = _DEVICE_FAULT.search(ending.error.message if ending.error else ending.stderr)
    return found[0] if found else ""


def _match(text: str) -> Category:
    found = (each for pattern, each in _TEXTS.items() if re.search(pattern, text, re.MULTILINE))
    return next(found, Category.OWN)


def recorded_calls(entries: Iterable[Entry], members: Members, now: float) -> list[Call]:
    """Each running group's oldest pending calls, the longest wait first, and its latest ones."""
    groups = grouped(entries, lambda entry: (entry.group, entry.backend))
    calls = [call for group in groups if group[0].group in members for call in _batched(group)]
    # A rank is moving for as long as its calls complete, however long one of them has been queued.
    moved: dict[str, float] = {}
    for entry, _ in calls:
        for key in () if entry.is_pending else (entry.thread_id, f"group {entry.group}"):
            moved[key] = max(moved.get(key, 0), entry.last_change)
    found = []
    for series in grouped(calls, lambda call: (call[0].group, call[0].backend, bool(call[1]))):
        pending = [call for call in series if call[0].is_pending][:_CALLS_PER_GROUP]
        latest = [call for call in series[-_CALLS_PER_GROUP:] if call not in pending]
        for entry, transfers in pending + latest:
            keys = entry.thread_id, f"group {entry.group}"
            since = max(entry.last_change, *(moved.get(key, 0) for key in keys))
            waited = max(0.0, now - since) if entry.is_pending else None
            call = _to_call(entry, transfers, members[entry.group], waited)
            found.append(replace(call, age=max(0.0, now - entry.last_change)))
    return longest_first(found)


def longest_first(calls: Iterable[Call]) -> list[Call]:
    return sorted(calls, key=lambda call: 1 if call.waited is None else -call.waited)


def _batched(entries: Sequence[Entry]) -> list[tuple[Entry, list[Entry]]]:
    """One group's calls, each with the sends and receives that it consists of, if any.

    NCCL records each part of a batch and then the batch itself, all under the same numbers. Only
    the batch is ever marked as finished, and only its parts say whether they are point-to-point.
    """
    calls: list[tuple[Entry, list[Entry]]] = []
    for entry in entries:
        if entry.pg_id != entries[-1].pg_id:  # A group that has ended had the same name.
            continue
        parts = [entry]
        while entry.closes_batch and calls and _is_part(calls[-1][0], entry):
            parts.append(calls.pop()[0])
        calls.append((entry, [part for part in parts if part.is_p2p]))
    return calls


def _is_part(entry: Entry, batch: Entry) -> bool:
    numbers = entry.collective_seq_id, entry.p2p_seq_id
    return entry.is_pending and numbers == (batch.collective_seq_id, batch.p2p_seq_id)


def _to_call(
    entry: Entry, transfers: Sequence[Entry], members: tuple[int, ...], waited: float | None
) -> Call:
    operation = entry.operation
    if not transfers:
        pairs = zip(entry.input_dtypes, entry.input_sizes, strict=False)
        tensors = ", ".join(f"{dtype.lower()}{sizes}" for dtype, sizes in pairs)[:100]
        operation = "barrier" if operation.endswith("barrier") else operation
        return Call(
            group=f"{entry.backend}:{entry.group}",
            operation=operation,
            number=entry.collective_seq_id,
            members=members,
            tensors=tensors if _SAME_TENSORS.match(operation) else "",
            waited=waited,
            started=entry.state == "started",
        )
    ends = [end for each in transfers if (end := _PEER.search(each.operation))]
    indices = sorted({int(end[2]) for end in ends})
    peers = tuple(members[at] for at in indices if at < len(members)) if members else (*indices,)
    if entry.closes_batch or not peers:
        name = "batch_isend_irecv" if entry.closes_batch else operation
        return Call("", name, members=peers, waited=waited, kind="unknown")
    kind: Literal["send", "recv"] = "send" if ends[0][1] == "->" else "recv"
    return Call("", kind, members=peers, waited=waited, kind=kind, peer=peers[0])
