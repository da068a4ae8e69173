"""What communication this rank is waiting in, found without wrapping any of it."""

import linecache
import re
import time
from collections.abc import Hashable
from types import FrameType

from torchcrew.diagnosis.observations import Call
from torchcrew.rank import torch_internals
from torchcrew.runtime import activity

_JOINING = {"init_process_group", "setup"}
_PEER_ARGUMENTS = {"recv": ("from", "src"), "send": ("to", "dst")}
_COLLECTIVE = re.compile(
    r"(all_|reduce|broadcast|gather|scatter|barrier|monitored_barrier|new_group)\w*"
)
_RUNTIME = "torchcrew.runtime.lifecycle"


class WaitWatch:
    """Cheap counters are read on every tick. The costly look is taken once one has stood still."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.interval = min(patience / 4, 1.0) or 1.0
        self._since: dict[Hashable, float] = {}  # When each mark was first seen.
        self._looked: set[Hashable] = set()
        self._waiting = False
        self._spot: Hashable = None
        self._frames = 0

    def unmoved_for(self) -> float:
        """How long the main thread has been at one instruction of one call."""
        return time.monotonic() - self._since.get(self._spot, time.monotonic())

    def tick(self, frame: FrameType | None) -> float | None:
        """Seconds waited if the rank has begun to stall, 0 if it moves again, else None."""
        now = time.monotonic()
        self._spot = self._locate(frame)
        marks = [self._spot, *torch_internals.progress_marks()]
        marks += [(each.name, each.started, each.finished) for each in _exchanges()]
        self._since = {mark: self._since.get(mark, now) for mark in marks}
        if not self.patience or activity.expected_waits:
            return None
        still = {mark for mark, since in self._since.items() if now - since >= self.patience}
        unchanged, self._looked = still == self._looked, still
        if unchanged or not (still or self._waiting):
            return None
        waited = max(
            (each.waited or 0 for each in current_calls(frame, self.unmoved_for())), default=0
        )
        was_waiting, self._waiting = self._waiting, waited >= self.patience
        if self._waiting:
            return waited
        return 0.0 if was_waiting else None

    def _locate(self, frame: FrameType | None) -> Hashable:
        if frame is None:
            return None
        while _joining(frame.f_back):  # setup() polls, so its inner frames come and go.
            assert frame.f_back is not None
            frame = frame.f_back
        # Ids are reused, and keeping the frame would keep its tensors. So it is marked instead,
        # with a flag that does nothing unless a debugger is tracing it.
        if not frame.f_trace_opcodes and frame.f_trace is None:
            frame.f_trace_opcodes = True
            self._frames += 1
        return self._frames, id(frame), frame.f_lasti


def _exchanges() -> list[activity.Exchange]:
    while True:
        try:
            return list(activity.exchanges)
        except RuntimeError:  # The script has just added one.
            continue


def _joining(frame: FrameType | None) -> bool:
    """Whether this frame, or one of its callers, is starting the default group."""
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name in _JOINING and module in (torch_internals.C10D, _RUNTIME):
            return True
        frame = frame.f_back
    return False


def current_calls(frame: FrameType | None, unmoved_for: float) -> tuple[Call, ...]:
    """Pending calls, oldest first, and then each group's latest."""
    calls = torch_internals.recorded_calls()
    for each in _exchanges():
        waited = unmoved_for if each.started > each.finished else None
        members = torch_internals.unless_world(each.ranks)
        calls.append(Call(each.name, each.operation, each.started, members, waited=waited))
    if frame is not None and all(call.waited is None for call in calls):
        calls += _calls_on_stack(frame, unmoved_for)
    return tuple(sorted(calls, key=lambda call: -1 if call.waited is None else call.waited)[::-1])


def _calls_on_stack(frame: FrameType, waited: float) -> list[Call]:
    """For what the flight recorder lacks: joining, Gloo's send and recv, and older versions."""
    if _joining(frame):
        return [Call("join", "init_process_group", waited=waited)]
    if frame.f_code.co_name == "_verify_param_shape_across_processes":
        # Often a script's first collective, in which NCCL connects before it records anything.
        members = torch_internals.members_of(frame.f_locals.get("process_group"))
        return [Call("stack", "DistributedDataParallel()", members=members, waited=waited)]
    if frame.f_globals.get("__name__") != torch_internals.C10D:
        return [Call("unknown", "wait()", waited=waited)] if _waits_for_work(frame) else []
    while frame.f_back and frame.f_back.f_code.co_name.lstrip("_").startswith("new_group"):
        frame = frame.f_back
    name, arguments = frame.f_code.co_name, frame.f_locals
    if name in _PEER_ARGUMENTS:
        word, argument = _PEER_ARGUMENTS[name]
        peer = torch_internals.peer_of(arguments, argument)
        if peer is None:
            return [Call("unknown", name, waited=waited)]
        return [Call("peer", f"{name} {word} rank {peer}", members=(peer,), waited=waited)]
    if _COLLECTIVE.fullmatch(name):
        members = torch_internals.members_of(arguments.get("ranks") or arguments.get("group"))
        return [Call("stack", name, members=members, waited=waited)]
    return []


def _waits_for_work(frame: FrameType) -> bool:
    """Whether it stands at `work.wait()`, as after irecv or batch_isend_irecv."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    if ".wait(" not in line:
        return False
    values = list(frame.f_locals.values())
    values += [value[0] for value in values if type(value) in (list, tuple) and value]
    return bool(re.search("i(send|recv)", line)) or any(
        type(value).__name__ == "Work" for value in values
    )
