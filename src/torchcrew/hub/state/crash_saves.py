"""The hub's part in a save at a failure: it tells the ranks, and waits for the outcome."""

from collections.abc import Callable, Set

from msgspec.structs import replace

from torchcrew.diagnosis.observations import TOO_LATE, SafeStep
from torchcrew.hub.state.events import Context, Steps
from torchcrew.hub.state.placement import Placement
from torchcrew.protocol import messages as m

MARGIN_SECONDS = 2.0  # So that the ranks, which know more, give up first.


class CrashSaves:
    """What one attempt's ranks have said about the directories that they autosave into."""

    def __init__(self, context: Context, placement: Placement, gone: Set[int]) -> None:
        self._context, self._placement, self._gone = context, placement, gone
        self._savers: dict[int, dict[str, float]] = {}  # By rank, as in Autosaving.
        self._steps: dict[str, SafeStep] = {}
        self._final: set[str] = set()
        self._dropped: set[str] = set()  # By the script, since it last began with another.
        self._told: tuple[int, ...] | None = None  # The ranks that were gone at the last order.
        self._late = False

    def on_rank(self, event: m.Autosaving | m.Saved) -> None:
        if isinstance(event, m.Autosaving):
            before = self._savers.get(event.rank, {}).keys()
            self._dropped |= before - event.seconds.keys()
            if event.seconds.keys() - before:
                self._dropped.clear()
            self._savers[event.rank] = event.seconds
        elif event.safe.directory not in self._final:
            self._steps[event.safe.directory] = event.safe
            if event.final:
                self._final.add(event.safe.directory)

    def order(self) -> None:
        """Have the ranks save, and tell them whom not to wait for."""
        if self._is_pending() and self._told != (gone := tuple(sorted(self._gone))):
            self._told = gone
            self._placement.broadcast(m.SaveLastCall(gone))

    def wait(self, unless: Callable[[], bool]) -> Steps[None]:
        def is_over() -> bool:
            if unless():
                return True
            self.order()
            return not self._is_pending()

        limits = (limit for each in self._savers.values() for limit in each.values())
        yield from self._context.until(is_over, max(limits, default=0) + MARGIN_SECONDS)
        self._late = self._is_pending()

    def finished(self) -> list[SafeStep]:
        return [self._steps[directory] for directory in sorted(self._final)]

    def outcomes(self) -> tuple[SafeStep, ...]:
        """For each directory. Where no rank has told one, it is the last regular checkpoint."""
        why = TOO_LATE if self._late else "no rank was left to save"
        reasons = {name: why for each in self._savers.values() for name in each}
        reasons |= dict.fromkeys(self._dropped, "the script no longer held its Checkpointer")
        return *self.finished(), *(
            replace(self._steps.get(name, SafeStep(name)), obstacle=reasons[name])
            for name in sorted(reasons.keys() - self._final)
        )

    def _is_pending(self) -> bool:
        live = (each for rank, each in self._savers.items() if rank not in self._gone)
        return any(each.keys() - self._final for each in live)
