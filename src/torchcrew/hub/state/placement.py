"""Which ranks each node has in one attempt."""

import bisect
import itertools
from collections.abc import Sequence

from torchcrew.diagnosis.observations import Snapshot
from torchcrew.hub.state.membership import Membership, Node, Request
from torchcrew.protocol import messages as m

SNAPSHOT_SECONDS = 5.0


class Placement:
    """An attempt's nodes and their ranks, and the way to reach those."""

    def __init__(self, membership: Membership, nodes: Sequence[Node], counts: list[int]) -> None:
        self.nodes, self.counts = nodes, counts
        self._membership = membership
        *self._firsts, self.world_size = itertools.accumulate(counts, initial=0)
        shares = zip(nodes, self._firsts, counts, strict=True)
        self._ranks = {node: range(first, first + count) for node, first, count in shares}

    def ranks_of(self, node: Node) -> range:
        return self._ranks.get(node, range(0))

    def node_of(self, rank: int) -> Node:
        return self.nodes[max(0, bisect.bisect_right(self._firsts, rank) - 1)]

    def broadcast(self, message: m.HubToAgent) -> None:
        self._membership.broadcast(self.nodes, message)

    def send(self, rank: int, message: m.HubToAgent) -> None:
        self._membership.broadcast([self.node_of(rank)], message)

    def ask_to_finish(self, timeout: float) -> Request:
        return self._membership.ask(self.nodes, lambda _: m.Finish(), timeout)

    def ask_for_snapshots(self) -> Request:
        return self._membership.ask(self.nodes, lambda _: m.GetSnapshots(), SNAPSHOT_SECONDS)

    def snapshots(self, request: Request) -> list[Snapshot]:
        """One for each rank, whether or not its node has answered."""
        found: list[Snapshot] = []
        for node, ranks in self._ranks.items():
            if isinstance(answer := request.answers.get(node), m.Snapshots):
                found += answer.snapshots
            else:
                found += (Snapshot(rank=rank, host=node.name, state="unwatched") for rank in ranks)
        return found
