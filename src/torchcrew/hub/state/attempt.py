"""One attempt at a run, from the start of its ranks to the verdict on a failure or a stall."""

import math
import signal
from collections.abc import Hashable
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from torchcrew.diagnosis.blame import ExitKind, explain, kind_of, root_cause
from torchcrew.diagnosis.observations import Category, RankExit, Snapshot
from torchcrew.diagnosis.report import Report
from torchcrew.diagnosis.stalls import diagnose
from torchcrew.diagnosis.torch_output import category_of
from torchcrew.hub.state.events import Context
from torchcrew.hub.state.membership import Node, Placement, Request
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import RunSpec

SETTLE_SECONDS = 0.3
CULPRIT_SECONDS = 5.0  # A culprit may close its connections long before it exits.
CULPRIT_SECONDS_AFTER_TIMEOUT = 1.0
FAILURE_GRACE_SECONDS = 5.0
KILL_SECONDS = 20.0
CHECK_INTERVAL = 0.1


class Phase(Enum):
    """What an attempt waits for. One that does not fail goes from RUNNING to STOPPING."""

    RUNNING = auto()  # Any reason to end.
    SETTLING = auto()  # Other ranks that fail at the same moment.
    POST_MORTEM = auto()  # The user, who may inspect the failed ranks.
    AWAITING_CULPRIT = auto()  # A rank that has not merely lost its connection to another.
    INSPECTING = auto()  # Snapshots of the survivors, since no culprit has shown itself.
    STOPPING = auto()  # The ranks' exits, after a signal.
    KILLING = auto()  # The agents' word that nothing of the attempt lives.
    OVER = auto()


class AttemptState:
    """Follows the ranks of one attempt. When it is OVER, `report` says who is to blame, if any."""

    def __init__(
        self, context: Context, spec: RunSpec, placement: Placement, subscribers: Subscribers
    ) -> None:
        self.placement = placement
        self.phase = Phase.RUNNING
        self.report: Report | None = None
        self._context, self._spec, self._subscribers = context, spec, subscribers
        self._watch = StallWatch(context, spec, placement, subscribers)
        self._deadline = math.inf  # The phase's.
        self._request: Request | None = None  # The phase's.
        self._exits: dict[int, RankExit] = {}
        self._kinds: set[ExitKind] = set()  # Of the exits.
        self._gone: set[int] = set()
        self._survivors: list[Snapshot] = []
        self._failed = False  # Whether a rank had failed before we began to stop them.
        self._stop_signal = 0
        self._at_once = False

    @property
    def preempted(self) -> bool:
        return any(each.preempted for each in self._exits.values())

    def stop(self, number: int, *, at_once: bool = False) -> None:
        if not self._stop_signal:
            self._stop_signal = number
            # Python ignores SIGPIPE, and SIGQUIT would dump every rank's core.
            passed = signal.SIGTERM if number in (signal.SIGPIPE, signal.SIGQUIT) else number
            self.placement.broadcast(m.Signal(passed, stop=True))
        self._at_once |= at_once

    def on_rank(self, event: m.RankExited | m.Waiting | m.Moving | m.Prompt | m.Resumed) -> None:
        rank = event.exit.rank if isinstance(event, m.RankExited) else event.rank
        if rank in self._gone:
            return
        match event:
            case m.RankExited():
                self._record(event.exit, gone=event.gone)
            case m.Waiting():
                self._watch.on_waiting(event)
            case m.Moving():
                self._watch.on_moving(rank)
            case m.Prompt():
                self._subscribers.on_prompt(event)
            case m.Resumed():
                self._subscribers.on_resumed(event)

    def on_lost(self, node: Node) -> None:
        why = f"torchcrew's agent on its host is gone, since {node.loss}"
        stopped = bool(self._stop_signal)
        for rank in self.placement.ranks_of(node):
            if rank not in self._gone:
                lost = RankExit(
                    rank=rank, host=node.name, time=node.lost_at, lost=why, stopped=stopped
                )
                self._record(self._exits.get(rank, lost), gone=True)

    def advance(self) -> None:
        while (phase := self._next_phase()) is not None:
            self._enter(phase)

    def _next_phase(self) -> Phase | None:
        """None while the present one lasts."""
        match self.phase:
            case Phase.RUNNING:
                return self._after_running()
            case Phase.SETTLING:
                return Phase.POST_MORTEM if self._has_waited_enough() else None
            case Phase.POST_MORTEM:
                return self._after_post_mortem()
            case Phase.AWAITING_CULPRIT:
                return self._after_awaiting_culprit()
            case Phase.INSPECTING:
                return self._after_inspecting()
            case Phase.STOPPING:
                is_over = self._all_gone() or self._at_once or self._context.reached(self._deadline)
                return Phase.KILLING if is_over else None
            case Phase.KILLING:
                assert self._request
                return Phase.OVER if self._request.is_settled() else None
            case Phase.OVER:
                return None

    def _after_running(self) -> Phase | None:
        if self._is_failing():
            return Phase.SETTLING
        if self._stop_signal or self._all_gone():
            return Phase.STOPPING
        self.report = self._watch.advance()
        return Phase.STOPPING if self.report else None

    def _after_post_mortem(self) -> Phase | None:
        if self._spec.post_mortem and self._subscribers.prompts and not self._has_waited_enough():
            return None
        return Phase.STOPPING if self._knows_culprit() else Phase.AWAITING_CULPRIT

    def _after_awaiting_culprit(self) -> Phase | None:
        if self._knows_culprit():
            return Phase.SETTLING
        if self._stop_signal or self._all_gone():
            return Phase.STOPPING
        return Phase.INSPECTING if self._context.reached(self._deadline) else None

    def _after_inspecting(self) -> Phase | None:
        assert self._request
        if not (self._at_once or self._request.is_settled()):
            return None
        snapshots = self.placement.snapshots(self._request)
        self._survivors = [each for each in snapshots if each.rank not in self._exits]
        return Phase.STOPPING

    def _enter(self, phase: Phase) -> None:
        self.phase, self._request, seconds = phase, None, math.inf
        if phase is Phase.SETTLING:
            seconds = SETTLE_SECONDS
        elif phase is Phase.AWAITING_CULPRIT:
            timed_out = category_of(root_cause(list(self._exits.values()))) is Category.TIMEOUT
            seconds = CULPRIT_SECONDS_AFTER_TIMEOUT if timed_out else CULPRIT_SECONDS
        elif phase is Phase.INSPECTING:
            self._request = self.placement.ask_for_snapshots()
        elif phase is Phase.STOPPING:
            seconds = self._stop_ranks()
        elif phase is Phase.KILLING:
            self._request = self.placement.ask_to_finish(KILL_SECONDS)
        elif phase is Phase.OVER:
            self._subscribers.resume_all()
            self.report = self.report or self._verdict()
        self._deadline = self._context.now + seconds

    def _stop_ranks(self) -> float:
        """Returns the time that they have to exit."""
        self._failed = self._is_failing()
        if not self._stop_signal and not self._all_gone():
            self.placement.broadcast(m.Signal(signal.SIGTERM, stop=True))
        if self._stop_signal in (0, signal.SIGPIPE):
            return min(self._spec.shutdown_timeout, FAILURE_GRACE_SECONDS)
        return self._spec.shutdown_timeout

    def _verdict(self) -> Report | None:
        exits, failed = list(self._exits.values()), self._failed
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
        return explain(exits, self._survivors, logs=self._spec.logs.directory, full=full)

    def _record(self, rank_exit: RankExit, *, gone: bool) -> None:
        self._exits[rank_exit.rank] = rank_exit
        self._kinds.add(kind_of(rank_exit))
        if gone:
            self._gone.add(rank_exit.rank)
            if rank_exit.rank in self._subscribers.prompts:
                self._subscribers.on_resumed(m.Resumed(rank_exit.rank))

    def _has_waited_enough(self) -> bool:
        return bool(self._stop_signal) or self._all_gone() or self._context.reached(self._deadline)

    def _is_failing(self) -> bool:
        return not self._kinds.isdisjoint((ExitKind.KILLED, ExitKind.FAILED, ExitKind.VICTIM))

    def _knows_culprit(self) -> bool:
        return min(self._kinds) < ExitKind.VICTIM

    def _all_gone(self) -> bool:
        return len(self._gone) == self.placement.world_size


class _Episode(Struct):
    """A stretch of time in which some rank is always waiting."""

    began: float
    check_at: float
    due: float  # The length of wait at which snapshots are next taken.
    floor: float = -math.inf  # Waiting before this time does not count.
    waited: float = 0.0
    overdue: bool = False  # The wait is longer than the timeout.
    snapshots: Request | None = None
    reported: bool = False


class StallWatch:
    """Reports an attempt's stalls as they come, and finds the one that is to end it."""

    def __init__(
        self, context: Context, spec: RunSpec, placement: Placement, subscribers: Subscribers
    ) -> None:
        self._context, self._spec = context, spec
        self._placement, self._subscribers = placement, subscribers
        self._since: dict[int, float] = {}  # By waiting rank.
        self._timeout = spec.stall_timeout
        self._episode: _Episode | None = None
        self._reported: set[Hashable] = set()

    def on_waiting(self, waiting: m.Waiting) -> None:
        now = self._context.now
        began = self._since[waiting.rank] = now - waiting.seconds
        self._timeout = min(filter(None, (self._timeout, waiting.timeout)), default=None)
        if self._episode is None:
            self._episode = _Episode(began, now + CHECK_INTERVAL, self._spec.report_after)

    def on_moving(self, rank: int) -> None:
        self._since.pop(rank, None)

    def advance(self) -> Report | None:
        """Returns the report of a stall that is to end the attempt."""
        while episode := self._episode:
            if episode.snapshots:
                if not episode.snapshots.is_settled():
                    break
                if report := self._judge(episode, episode.snapshots):
                    return report
            elif self._context.reached(episode.check_at):
                self._check(episode)
            else:
                break
        return None

    def _check(self, episode: _Episode) -> None:
        now = self._context.now
        episode.check_at = now + CHECK_INTERVAL
        if not self._since:
            self._end(episode)
        elif self._subscribers.prompts:  # Time in the debugger does not count.
            episode.floor, episode.due = now, self._spec.report_after
        else:
            episode.waited = now - max(episode.floor, min(self._since.values()))
            episode.overdue = self._timeout is not None and episode.waited >= self._timeout
            if episode.overdue or episode.waited >= episode.due:
                episode.snapshots = self._placement.ask_for_snapshots()

    def _judge(self, episode: _Episode, request: Request) -> Report | None:
        episode.snapshots, episode.check_at = None, self._context.now + CHECK_INTERVAL
        if self._subscribers.prompts:
            return None
        stall = diagnose(self._placement.snapshots(request), episode.waited)
        if stall is None:
            episode.floor = self._context.now
            return None
        if episode.overdue or stall.permanent:
            return stall.report
        if self._spec.stall_after and stall.place not in self._reported:
            self._reported.add(stall.place)
            self._subscribers.tell(m.Stalled(stall.report))
            episode.reported = True
        episode.due = 2 * episode.waited  # A snapshot costs each rank a moment, so they get rarer.
        return None

    def _end(self, episode: _Episode) -> None:
        self._episode = None
        if episode.reported:
            seconds = self._context.now - episode.began
            self._subscribers.tell(m.Notice(NoticeCode.MOVING_AGAIN, {"seconds": seconds}))
