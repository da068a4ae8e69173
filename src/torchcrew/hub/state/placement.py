"""Which node has which ranks in one attempt."""

import bisect
import itertools
from collections.abc import Callable, Sequence

from torchcrew.diagnosis.observations import Snapshot
from torchcrew.hub.state.events import Steps
from torchcrew.hub.state.membership import Membership, Node
from torchcrew.protocol import messages as m

SNAPSHOT_SECONDS = 5.0


class Placement:
    """An attempt's nodes and their ranks, and the way to reach those."""

    def __init__(self, membership: Membership, nodes: Sequence[Node], counts: list[int]) -> None:
        self.nodes = nodes
        self._membership = membership
        *self._firsts, self.world_size = itertools.accumulate(counts, initial=0)
        shares = zip(nodes, self._firsts, counts, strict=True)
        self._ranks = {node: range(first, first + count) for node, first, count in shares}

    @property
    def has_outage(self) -> bool:
        return any(node in self._ranks for node in self._membership.silent)

    def ranks_of(self, node: Node) -> range:
        return self._ranks.get(node, range(0))

    def broadcast(self, message: m.HubToAgent) -> None:
        self._membership.broadcast(self.nodes, message)

    def send(self, rank: int, message: m.HubToAgent) -> None:
        node = self.nodes[max(0, bisect.bisect_right(self._firsts, rank) - 1)]
        self._membership.broadcast([node], message)

    def finish(self, timeout: float) -> Steps[None]:
        """Have the agents kill whatever still lives of the attempt."""
        return self._membership.ask(self.nodes, lambda _: m.Finish(), timeout).wait()

    def snapshots(self, unless: Callable[[], bool] = lambda: False) -> Steps[list[Snapshot]]:
        """One for each rank, whether or not its node answers in time."""
        request = self._membership.ask(self.nodes, lambda _: m.GetSnapshots(), SNAPSHOT_SECONDS)
        yield from request.wait(unless)
        found: list[Snapshot] = []
        for node, ranks in self._ranks.items():
            if isinstance(answer := request.answers.get(node), m.Snapshots):
                found += answer.snapshots
            else:
                found += (Snapshot(rank=rank, host=node.name, state="unwatched") for rank in ranks)
        return found
