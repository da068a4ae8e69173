"""Hosts that are told to stop, as at a shutdown or an eviction, in a job that may outlive them."""

from collections.abc import Callable

from torchcrew.hub.state.membership import Membership, Node, NodeState
from torchcrew.hub.state.run import RunState
from torchcrew.protocol.spec import HubConfig


class Departures:
    """A host leaves once its ranks have had their time to save."""

    def __init__(
        self, config: HubConfig, membership: Membership, dismiss: Callable[[Node, int], None]
    ) -> None:
        self._config, self._membership, self._dismiss = config, membership, dismiss
        self._leaving: dict[Node, int] = {}  # With the signal that each has received.

    def is_needed(self, node: Node, run: RunState | None) -> bool:
        """Whether this host's signal must stop the run, and the job."""
        config, membership = self._config, self._membership
        if run and run.uses(node) and not run.selection.is_elastic:
            return True
        if node.launcher:  # The first one runs the hub.
            return node is membership.nodes[0] or not run or run.is_stopping
        if not config.min_hosts:
            return True
        # A scheduler that ends the job signals every agent, and only ssh brings new ones.
        leaving = sum(each.state is NodeState.ACTIVE for each in {*self._leaving, node})
        return config.starter != "ssh" and membership.active - leaving < config.min_hosts

    def add(self, node: Node, number: int, run: RunState | None) -> None:
        self._leaving.setdefault(node, number)
        if run and run.uses(node):
            run.on_leaving()

    def let_go(self, run: RunState | None) -> bool:
        """Those that have no ranks. Returns whether there were any."""
        free = [node for node in self._leaving if not (run and (run.is_stopping or run.uses(node)))]
        for node in free:
            number = self._leaving.pop(node)
            if node.state is NodeState.ACTIVE:
                self._dismiss(node, number)
        return bool(free)
