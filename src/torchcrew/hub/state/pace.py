"""The pace of an attempt's ranks: what `top` shows, and the report of a straggler."""

import math
from collections import defaultdict, deque

from msgspec.structs import replace

from torchcrew.diagnosis.observations import Frame
from torchcrew.diagnosis.overview import Overview, RankFigures
from torchcrew.diagnosis.stragglers import (
    KEPT_PERIODS,
    Period,
    Straggler,
    find_straggler,
    is_in_doubt,
    latest,
    moving_part,
)
from torchcrew.hub.state.events import Context, Steps
from torchcrew.hub.state.membership import Membership
from torchcrew.hub.state.placement import Placement
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.system.resources import Gpu

RECENT_SECONDS = 10  # The figures of `top` are means over this long.
USAGE_SECONDS = 2.0
_RANKS_JUDGED_A_SECOND = 250
_BETWEEN_FAST_SAMPLING = 600  # In seconds, so that they add little to the cost of watching.


class PaceWatch:
    """Keeps the ranks' recent timings, and reports each straggler once."""

    def __init__(self, context: Context, placement: Placement, subscribers: Subscribers) -> None:
        self._context, self._placement, self._subscribers = context, placement, subscribers
        self._hosts = {r: node.name for node in placement.nodes for r in placement.ranks_of(node)}
        self._timings: dict[int, deque[m.Timing]] = defaultdict(
            lambda: deque(maxlen=RECENT_SECONDS)
        )
        self._periods: dict[int, deque[Period]] = defaultdict(lambda: deque(maxlen=KEPT_PERIODS))
        self._places: dict[Frame, Frame] = {}  # One copy of each, for all periods of all ranks.
        self._straggler: Straggler | None = None
        self._judged_at = self._seen_at = self._sped_up_at = -math.inf

    def on_timing(self, timing: m.Timing) -> None:
        self._timings[timing.rank].append(timing)
        if period := timing.period:
            period.end = self._context.now
            for tally in (period.usual, period.rare):
                tally.lines = [(self._places.setdefault(at, at), each) for at, each in tally.lines]
            self._periods[timing.rank].append(period)
            pause = max(0.5, len(self._hosts) / _RANKS_JUDGED_A_SECOND)
            if period.end >= self._judged_at + pause:
                self._judge()

    def overview(self, membership: Membership) -> Steps[Overview]:
        has_gpus = any(own[-1].gpu for own in self._timings.values())
        question = m.GetUsage(has_gpus)
        request = membership.ask(self._placement.nodes, lambda _: question, USAGE_SECONDS)
        yield from request.wait()
        usages = [each for each in request.answers.values() if isinstance(each, m.Usage)]
        memory = {rank: size for each in usages for rank, size in each.memory.items()}
        gpus = {uuid: gpu for each in usages for uuid, gpu in each.gpus.items()}
        ranks = [self._figures(rank, memory.get(rank), gpus) for rank in self._hosts]
        if any(self._kinds()):
            ranks = self._beside_the_slowest(ranks)
        waits = [
            {at: seconds for timing in own for at, seconds in timing.waits.items()}
            for own in self._timings.values()
        ]
        moving = moving_part(waits) * sum(each.waiting for each in ranks) / len(ranks)
        is_recent = self._judged_at - self._seen_at < RECENT_SECONDS  # So that it does not flicker.
        straggler = self._straggler if is_recent else None
        return Overview(ranks, straggler, round(max(moving, 0.0), 3), bool(self._timings))

    def _kinds(self) -> set[bool]:
        """Waits that include the GPU's work cannot be compared with those that do not."""
        return {own[-1].is_relative for own in self._timings.values()}

    def _beside_the_slowest(self, ranks: list[RankFigures]) -> list[RankFigures]:
        """The GPUs keep the pace of the slowest rank, and wait for as long as they are busier."""
        relative = {rank for rank, own in self._timings.items() if own[-1].is_relative}
        rate = min(each.steps_per_second for each in ranks if each.rank in relative)
        busy = min(each.waiting for each in ranks if each.rank in relative)
        return [
            replace(each, steps_per_second=rate, waiting=round(each.waiting - busy, 3))
            if each.rank in relative
            else each
            for each in ranks
        ]

    def _judge(self) -> None:
        self._judged_at = self._context.now
        if self._judged_at > self._sped_up_at + _BETWEEN_FAST_SAMPLING and is_in_doubt(
            self._periods
        ):
            self._sped_up_at = self._judged_at
            self._placement.broadcast(m.SampleFaster())
        if len(self._kinds()) == 1 and (found := find_straggler(self._periods)):
            self._straggler, self._seen_at = found, self._judged_at
            reported = self._subscribers.stragglers
            if (found.rank, self._hosts[found.rank]) not in reported:
                reported |= {(rank, self._hosts[rank]) for rank in (found.rank, *found.alike)}
                report = "\n".join(found.describe(self._hosts[found.rank]))
                self._subscribers.notify(NoticeCode.STRAGGLER, report=report)

    def _figures(self, rank: int, memory: int | None, gpus: dict[str, Gpu]) -> RankFigures:
        timings = self._timings.get(rank, deque())
        seconds = sum(each.seconds for each in timings)
        waiting = min(sum(each.waited for each in timings) / seconds, 1.0) if seconds else 0.0
        gpu = gpus.get(timings[-1].gpu, Gpu()) if timings else Gpu()
        return RankFigures(
            rank=rank,
            host=self._hosts[rank],
            steps_per_second=round(self._rate(rank), 3),
            waiting=round(waiting, 3),
            memory=memory,
            gpu_memory=gpu.memory,
            gpu_memory_total=gpu.memory_total,
            gpu_load=gpu.load,
        )

    def _rate(self, rank: int) -> float:
        """It is 0 once the next period is long overdue."""
        recent = latest(self._periods.get(rank, ()), RECENT_SECONDS)
        if not recent or self._context.now - recent[-1].end > 2 * recent[-1].seconds + 3:
            return 0.0
        return sum(each.steps for each in recent) / sum(each.seconds for each in recent)
