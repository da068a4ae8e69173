"""One attempt at a run, from the start of its ranks to the verdict on a failure or a stall."""

import math
import signal
from collections.abc import Callable
from enum import Enum, auto

from msgspec.structs import replace

from torchcrew.diagnosis.blame import ExitKind, explain, kind_of, later_errors, root_cause
from torchcrew.diagnosis.observations import Category, RankExit, Snapshot
from torchcrew.diagnosis.report import Report, safe_line
from torchcrew.diagnosis.stalls import is_deadlock
from torchcrew.diagnosis.torch_output import category_of
from torchcrew.hub.state.crash_saves import CrashSaves
from torchcrew.hub.state.events import Context, Steps
from torchcrew.hub.state.membership import Node
from torchcrew.hub.state.pace import PaceWatch
from torchcrew.hub.state.placement import Placement
from torchcrew.hub.state.stall_watch import StallWatch
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.pieces import Pieces
from torchcrew.protocol.spec import RunSpec

SETTLE_SECONDS = 0.3
CULPRIT_SECONDS = 5.0  # A culprit may close its connections long before it exits.
CULPRIT_SECONDS_AFTER_TIMEOUT = 1.0
FAILURE_GRACE_SECONDS = 5.0
DEADLOCK_SECONDS = 2.0
REFORM_GRACE_SECONDS = 0.5  # Ranks that wait for a lost host run no handler, however long it is.
KILL_SECONDS = 20.0


class AttemptPhase(Enum):
    """What an attempt waits for. One that does not fail goes from RUNNING to STOPPING."""

    RUNNING = auto()  # Any reason to end.
    SETTLING = auto()  # Other ranks that fail at the same moment.
    POST_MORTEM = auto()  # The user, who may inspect the failed ranks.
    AWAITING_CULPRIT = auto()  # A rank that has not merely lost its connection to another.
    INSPECTING = auto()  # Snapshots of the survivors, since no culprit has shown itself.
    SAVING = auto()  # The outcome of the ranks' save at the failure.
    STOPPING = auto()  # The ranks' exits, after a signal.
    KILLING = auto()  # The agents' word that nothing of the attempt lives.


class AttemptState:
    """Follows the ranks of one attempt. After a failure, it waits for the culprit to report."""

    def __init__(
        self, context: Context, spec: RunSpec, placement: Placement, subscribers: Subscribers
    ) -> None:
        self.placement = placement
        self.phase = AttemptPhase.RUNNING
        self.call = Pieces(
            fetch=lambda wanted: context.send(subscribers.client, wanted),
            deliver=lambda piece: placement.send(piece.rank, piece),
        )
        self.pace = PaceWatch(context, placement, subscribers)
        self._context, self._spec, self._subscribers = context, spec, subscribers
        self._watch = StallWatch(context, spec, placement, subscribers)
        self._exits: dict[int, RankExit] = {}
        self._kinds: set[ExitKind] = set()  # Of the exits.
        self._gone: set[int] = set()
        self._saves = CrashSaves(context, placement, self._gone)
        self._stop_signal = 0
        self._at_once = False
        self.has_lost_host = False
        self.has_deadline = True  # For the ranks' exits. A scheduler may have its own.

    @property
    def agreed_signal(self) -> int:
        """The signal for which the script has ended itself early, or 0."""
        return max((each.stop_signal for each in self._exits.values()), default=0)

    @property
    def is_undisturbed(self) -> bool:
        """No rank has ended, is paused, or has been told to stop."""
        is_running = self.phase is AttemptPhase.RUNNING
        return is_running and not (self._exits or self._stop_signal or self._subscribers.prompts)

    def stop(self, number: int, *, at_once: bool = False) -> None:
        if not self._stop_signal:
            self._stop_signal = number
            # Python ignores SIGPIPE, and SIGQUIT would dump every rank's core.
            passed = signal.SIGTERM if number in (signal.SIGPIPE, signal.SIGQUIT) else number
            self.placement.broadcast(m.Signal(passed, stop=True))
        self._at_once |= at_once

    def on_rank(self, event: m.RankExited | m.RankNews) -> None:
        if isinstance(event, m.Autosaving | m.Saved):
            return self._saves.on_rank(event)
        if isinstance(event, m.Still):
            return self._watch.on_rank(event)
        rank = event.exit.rank if isinstance(event, m.RankExited) else event.rank
        if rank in self._gone:
            return
        match event:
            case m.RankExited():
                self._record(event.exit, gone=event.gone)
            case m.Waiting() | m.Moving():
                self._watch.on_rank(event)
            case m.Timing():
                self.pace.on_timing(event)
            case m.Prompt():
                self._subscribers.on_prompt(event)
            case m.Resumed():
                self._subscribers.on_resumed(event)

    def on_lost(self, node: Node) -> None:
        why = f"torchcrew's agent on its host is gone, since {node.loss}"
        stopped = bool(self._stop_signal)
        self.has_lost_host |= bool(self.placement.ranks_of(node))
        for rank in self.placement.ranks_of(node):
            if rank not in self._gone:
                lost = RankExit(
                    rank=rank, host=node.name, time=node.lost_at, lost=why, stopped=stopped
                )
                self._record(self._exits.get(rank, lost), gone=True)

    def follow(self) -> Steps[Report | None]:
        """The attempt's course. Returns the report if it has failed, once nothing of it lives."""
        stall, stalls = None, self._watch.follow()
        while not (self._is_failing() or self._is_ending() or (stall := next(stalls))):
            yield
        if not self._stop_signal:
            self._saves.order()
        survivors = (yield from self._find_culprit()) if self._is_failing() else []
        failed = self._is_failing()  # Before the ranks are stopped, which makes more of them fail.
        self.phase = AttemptPhase.SAVING
        yield from self._saves.wait(unless=self._is_ending)
        yield from self._await_exits(self._stop_ranks())
        self.phase = AttemptPhase.KILLING
        yield from self.placement.finish(KILL_SECONDS)
        self._subscribers.resume_all()
        report = stall or self._verdict(failed, survivors)
        later = later_errors(list(self._exits.values()), report)
        if report:
            return replace(report, later=later, safe=self._saves.outcomes())
        for line in later:
            self._subscribers.notify(NoticeCode.LATER_ERROR, error=line)
        for safe in self._saves.finished():  # As after a KeyboardInterrupt.
            self._subscribers.notify(NoticeCode.SAFE_STEP, line=safe_line(safe))
        return None

    def _find_culprit(self) -> Steps[list[Snapshot]]:
        """If none shows itself, this returns snapshots of the ranks that still live."""
        yield from self._settle()
        if self._knows_culprit():
            return []
        timed_out = category_of(root_cause(list(self._exits.values()))) is Category.TIMEOUT
        yield from self._wait(
            AttemptPhase.AWAITING_CULPRIT,
            lambda: self._knows_culprit() or self._is_ending(),
            CULPRIT_SECONDS_AFTER_TIMEOUT if timed_out else CULPRIT_SECONDS,
        )
        if self._knows_culprit() or self._is_ending():
            yield from self._settle()
            return []
        self.phase = AttemptPhase.INSPECTING
        snapshots = yield from self.placement.snapshots(unless=lambda: self._at_once)
        return [each for each in snapshots if each.rank not in self._exits]

    def _settle(self) -> Steps[None]:
        yield from self._wait(AttemptPhase.SETTLING, self._is_ending, SETTLE_SECONDS)
        if self._spec.post_mortem:
            prompts = self._subscribers.prompts
            yield from self._wait(
                AttemptPhase.POST_MORTEM, lambda: self._is_ending() or not prompts
            )

    def _wait(
        self, phase: AttemptPhase, done: Callable[[], bool], timeout: float = math.inf
    ) -> Steps[None]:
        self.phase = phase
        return self._context.until(done, timeout)

    def _stop_ranks(self) -> float:
        """Returns the time that they have to exit."""
        if not self._is_ending():
            self.placement.broadcast(m.Signal(signal.SIGTERM, stop=True))
        if self._stop_signal in (0, signal.SIGPIPE):
            if not self._all_gone():
                self.placement.broadcast(m.StopWaiting())
            reforms = self.has_lost_host and self._spec.min_hosts
            grace = REFORM_GRACE_SECONDS if reforms else FAILURE_GRACE_SECONDS
            return min(self._spec.shutdown_timeout, grace)
        return self._spec.shutdown_timeout

    def _await_exits(self, grace: float) -> Steps[None]:
        """A stopping signal finds the ranks at different calls, so they may all get stuck."""
        deadline, is_ctrl_c = self._context.now + grace, self._stop_signal == signal.SIGINT
        pause = DEADLOCK_SECONDS / 2 if is_ctrl_c else FAILURE_GRACE_SECONDS

        def is_over() -> bool:
            is_late = self.has_deadline and self._context.reached(deadline)
            return self._all_gone() or self._at_once or is_late

        while True:
            yield from self._wait(AttemptPhase.STOPPING, is_over, pause)
            if is_over():
                return
            snapshots = yield from self.placement.snapshots(unless=is_over)
            if is_deadlock(snapshots, DEADLOCK_SECONDS):
                self.placement.broadcast(m.StopWaiting())
                if is_ctrl_c:  # A rank that waits for its device at its exit has files to close.
                    exiting = any(each.excused for each in snapshots)
                    deadline = min(deadline, self._context.now + exiting * FAILURE_GRACE_SECONDS)

    def _verdict(self, failed: bool, survivors: list[Snapshot]) -> Report | None:
        exits = list(self._exits.values())
        if self._stop_signal:
            # A scheduler signals the ranks as well as us, and they then cut each other off. But an
            # error in a rank's own clean-up, such as a failed save, must not go unsaid.
            exits = [
                replace(each, stopped=False)
                for each in exits
                if each.raised and each.raised.type != "KeyboardInterrupt"
            ]
            failed = any(kind_of(each) is ExitKind.FAILED for each in exits)
        if not failed:
            return None
        full = self._spec.env.get("TORCHCREW_FULL_TRACEBACK", b"0") not in (b"0", b"")
        return explain(exits, survivors, logs=self._spec.logs.directory, full=full)

    def _record(self, rank_exit: RankExit, *, gone: bool) -> None:
        self._exits[rank_exit.rank] = rank_exit
        self._kinds.add(kind_of(rank_exit))
        if gone:
            self._gone.add(rank_exit.rank)
            self._watch.on_gone(rank_exit.rank)
            if rank_exit.rank in self._subscribers.prompts:
                self._subscribers.on_resumed(m.Resumed(rank_exit.rank))

    def _is_ending(self) -> bool:
        return bool(self._stop_signal) or self._all_gone()

    def _is_failing(self) -> bool:
        return not self._kinds.isdisjoint((ExitKind.KILLED, ExitKind.FAILED, ExitKind.VICTIM))

    def _knows_culprit(self) -> bool:
        return min(self._kinds) < ExitKind.VICTIM

    def _all_gone(self) -> bool:
        return len(self._gone) == self.placement.world_size
