"""What communication this rank is waiting in, found without wrapping any of it."""

import dis
import functools
import os
import re
import sys
import time
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any, Literal

from msgspec.structs import replace

from torchcrew.diagnosis.observations import Call
from torchcrew.diagnosis.torch_output import longest_first, recorded_calls
from torchcrew.rank.frames import FrameCopy, Frames
from torchcrew.runtime import activity
from torchcrew.torch_private import recorder

_JOINING = {(recorder.C10D, "init_process_group"), ("torchcrew.runtime.lifecycle", "setup")}
_COLLECTIVE = re.compile(
    r"(all_|reduce|broadcast|gather|scatter|barrier|monitored_barrier|new_group)\w*"
)
_SUSPENDED = 3.0  # After a gap of this long between ticks, the rank was not running, or computed.


class WaitWatch:
    """The clock of a rank's waits.

    Cheap counters are read on every tick. The pending calls are read once one has stopped.
    """

    def __init__(self, report_after: float) -> None:
        self.report_after = report_after
        self.interval = min(report_after / 4, 1.0) or 1.0
        self._since: dict[Hashable, float] = {}  # When each mark was first seen.
        self._looked: set[Hashable] = set()
        self._waiting = False
        self._spot: Hashable = None
        self._frames = 0
        self._ticked = self._awoke = time.monotonic()

    def current_calls(self, stack: Frames) -> tuple[Call, ...]:
        """Pending calls, oldest first, and then each group's latest."""
        unmoved_for = self._age(self._spot)  # At one instruction of one call.
        calls = recorded_calls(recorder.entries(), group_members(), time.time())
        for each in _exchanges():
            call = Call(each.name, "all_reduce", each.started, unless_world(each.ranks))
            waited = unmoved_for if each.started > each.finished else None
            calls.append(replace(call, waited=waited, age=self._age(_mark(each))))
        if stack and all(call.waited is None for call in calls):
            calls += _calls_on_stack(stack, unmoved_for)
        return tuple(longest_first(calls))

    def _age(self, mark: Hashable) -> float:
        now = time.monotonic()
        return now - self._since.get(mark, now)

    def tick(self, stack: Frames) -> float | None:
        """Seconds waited if the rank has begun to stall, 0 if it moves again, else None."""
        now = time.monotonic()
        if now - self._ticked > _SUSPENDED:
            self._since, self._awoke = {}, now
        self._ticked = now
        marks = recorder.progress_marks()
        marks += map(_mark, _exchanges())
        self._spot = self._locate(stack, tuple(marks)) if stack else None
        self._since = {mark: self._since.get(mark, now) for mark in (self._spot, *marks)}
        if not self.report_after or activity.expected_waits:
            return None
        still = {mark for mark, since in self._since.items() if now - since >= self.report_after}
        unchanged, self._looked = still == self._looked, still
        if unchanged or not (still or self._waiting):
            return None
        longest = self.current_calls(stack)[:1]
        waited = min(longest[0].waited or 0, now - self._awoke) if longest else 0
        was_waiting, self._waiting = self._waiting, waited >= self.report_after
        if self._waiting:
            return waited
        return 0.0 if was_waiting else None

    def _locate(self, stack: Frames, progress: Hashable) -> Hashable:
        """A value that stays the same for as long as the main thread stays in one call."""
        frame = _joining(stack) or stack[0]  # setup() polls, so its inner frames come and go.
        if frame.module != recorder.C10D and not calls_wait(frame):
            return progress, id(frame.f_code), frame.f_lasti
        # No counter sees Gloo's send and recv. A frame's id is reused by the next call, and keeping
        # the frame would keep its tensors. So it is marked, with a flag that only debuggers heed.
        original = frame.original()
        if original and not original.f_trace_opcodes and original.f_trace is None:
            original.f_trace_opcodes = True
            self._frames += 1
        return self._frames, id(original), frame.f_lasti


def _mark(exchange: activity.Exchange) -> Hashable:
    return exchange.name, exchange.started, exchange.finished


def awaits_workers(stack: Frames) -> bool:
    """Whether a DataLoader waits there, in the standard library, for its workers' next batch."""
    standard = sys.stdlib_module_names
    others = (each.module for each in stack if each.module.partition(".")[0] not in standard)
    return next(others, None) == "torch.utils.data.dataloader"


def calls_made() -> int:
    """The collectives that this rank has started."""
    return recorder.calls_made() + sum(each.started for each in _exchanges())


def group_members() -> dict[str, tuple[int, ...]]:
    return {name: unless_world(ranks) for name, ranks in recorder.group_ranks().items()}


def unless_world(ranks: Sequence[int]) -> tuple[int, ...]:
    return () if str(len(ranks)) == os.environ.get("WORLD_SIZE") else tuple(ranks)


def _exchanges() -> list[activity.Exchange]:
    while True:
        with suppress(RuntimeError):  # The script has just added one.
            return list(activity.exchanges)


def _joining(stack: Frames) -> FrameCopy | None:
    """The outermost frame that is starting the default group."""
    joining = (each for each in reversed(stack) if (each.module, each.f_code.co_name) in _JOINING)
    return next(joining, None)


def _calls_on_stack(stack: Frames, waited: float) -> list[Call]:
    """The waits that the recorder lacks: joining, Gloo's send and recv, and older versions'."""
    frame, *callers = stack
    if _joining(stack):
        return [Call("", "init_process_group", waited=waited)]
    if frame.f_code.co_name == recorder.DDP_START:
        members = _members(frame.variables().get("process_group"))
        return [Call("", "DistributedDataParallel()", members=members, waited=waited)]
    if frame.module != recorder.C10D:
        return [Call("", "wait()", waited=waited, kind="unknown")] if _awaits_work(frame) else []
    while callers and callers[0].f_code.co_name.lstrip("_").startswith("new_group"):
        frame = callers.pop(0)
    name, arguments = frame.f_code.co_name, frame.variables()
    if name in ("send", "recv"):
        return [_transfer("send" if name == "send" else "recv", arguments, waited)]
    if _COLLECTIVE.fullmatch(name):
        members = _members(arguments.get("ranks") or arguments.get("group"))
        return [Call("", name, members=members, waited=waited)]
    return []


def _members(group: Any) -> tuple[int, ...]:
    """The members of a process group, a list of ranks, or None for the world."""
    with suppress(*recorder.CHANGED):
        if not isinstance(group, list | tuple | range):
            group = sys.modules[recorder.C10D].get_process_group_ranks(group)
        return unless_world(group)
    return ()


def _transfer(kind: Literal["send", "recv"], arguments: Mapping[str, Any], waited: float) -> Call:
    """A send or a recv, which names its peer by the global rank or by that in the group."""
    end = "dst" if kind == "send" else "src"
    with suppress(*recorder.CHANGED, IndexError):
        if (peer := arguments[end]) is None:
            members, index = _members(arguments["group"]), arguments[f"group_{end}"]
            peer = members[index] if members else index
        return Call("", kind, members=(int(peer),), waited=waited, kind=kind, peer=int(peer))
    return Call("", kind, waited=waited, kind="unknown")


def _awaits_work(frame: FrameCopy) -> bool:
    """Whether the frame stands at `work.wait()`, as after irecv or batch_isend_irecv."""
    if not calls_wait(frame):
        return False
    values = list(frame.variables().values())
    values += [value[0] for value in values if type(value) in (list, tuple) and value]
    unnamed = not {"isend", "irecv", "batch_isend_irecv"}.isdisjoint(frame.f_code.co_names)
    return unnamed or any(type(value).__name__ == "Work" for value in values)


def calls_wait(frame: FrameCopy) -> bool:
    return "wait" in frame.f_code.co_names and _last_method(frame.f_code, frame.f_lasti) == "wait"


@functools.lru_cache(maxsize=64)
def _last_method(code: CodeType, offset: int) -> str:
    """The method that the instruction at `offset` calls with simple arguments, or else ""."""
    name = ""
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset:
            break
        if instruction.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            name = instruction.argval
        elif instruction.opname.startswith(("POP_", "STORE_")):
            name = ""
    return name
