"""Which hosts a run uses, when they can come and go: the wait for enough, spares, and growth."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from torchcrew.cluster.host_shares import short_name
from torchcrew.errors import TorchcrewError
from torchcrew.hub.state.events import Context, Steps
from torchcrew.hub.state.membership import Membership, Node, NodeState, Request
from torchcrew.hub.state.startup import LAST_CALL_SECONDS, QUIET_SECONDS
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import HubConfig, RunSpec
from torchcrew.text import counted, numbered, some


class HostSelection:
    """One run's choice among the job's nodes. Unless it `is_flexible`, that is the first ones."""

    def __init__(
        self,
        context: Context,
        membership: Membership,
        subscribers: Subscribers,
        config: HubConfig,
        spec: RunSpec,
    ) -> None:
        self.is_elastic = spec.min_hosts is not None
        self.is_flexible = self.is_elastic or config.is_open
        limits = filter(None, (spec.layout.hosts, spec.layout.total))
        self._most = min(limits, default=len(membership.nodes))
        self._least = min(spec.min_hosts or self._most, self._most)
        self._context, self._membership, self._subscribers = context, membership, subscribers
        self._config, self._spec = config, spec
        self._last_call = config.rendezvous.last_call if config.rendezvous else LAST_CALL_SECONDS
        self._closes_at = math.inf  # When the first attempt waits for no more hosts.
        self._members: set[Node] = set()  # Of the latest attempt.
        self._warming: dict[Node, Request] = {}
        self._warm: set[Node] = set()
        self._ready: set[Node] = set()  # Warm, and not in use.
        self._named: set[Node] = set()  # Those of them that have been named as spares.
        self._ready_at = math.inf  # Since when there has been one.
        self._unfit: set[Node] = set()  # Used only if the run cannot go on otherwise.
        self._once_lost: set[str] = set()  # By name, since a host returns as a new node.
        membership.arrivals = membership.active_nodes()

    @property
    def has_begun(self) -> bool:
        return bool(self._members)

    def advance(self, attempt: m.AttemptId) -> None:
        """Warm the newcomers' templates, and keep the agents' lease up to date."""
        membership = self._membership
        arrivals, membership.arrivals = membership.arrivals, []
        lease = m.Lease(
            self._spec.host_timeout, self.is_elastic and membership.active > self._least
        )
        if lease != membership.lease:
            membership.lease = lease
            membership.broadcast(membership.nodes, lease)
        elif lease != m.Lease():
            membership.broadcast(arrivals, lease)
        if arrivals and self.is_flexible:
            order = m.Prepare(attempt, self._spec, alone=False, first=False, run=False)
            request = membership.ask(arrivals, lambda _: order)
            request.on_answer = self._on_warm
            self._warming.update(dict.fromkeys(request.awaited, request))

    def on_lost(self, node: Node) -> None:
        self._once_lost.add(node.name)
        self._warming.pop(node, None)
        for each in (self._warm, self._ready, self._unfit):
            each.discard(node)

    def _on_warm(self, node: Node, answer: m.Answer) -> None:
        self._warming.pop(node, None)
        if isinstance(answer, m.Refusal):
            if self._members and node not in self._members:  # Otherwise the attempt finds out.
                self._mark_unfit(node, str(answer.error))
            return
        self._warm.add(node)
        if self._members and node not in self._members:
            self._ready.add(node)
            self._ready_at = min(self._ready_at, self._context.now)
            if sum(each.state is NodeState.ACTIVE for each in self._members) >= self._most:
                self._name_spares()

    def _name_spares(self) -> None:
        if new := self._ready - self._named:
            self._subscribers.notify(NoticeCode.SPARES, hosts=_names(new))
        self._named = set(self._ready)

    def set_aside(self, reasons: Mapping[Node, str]) -> bool:
        """Only if the run can go on without these nodes. Returns whether it can."""
        left = set(self._membership.active_nodes()) - self._unfit - reasons.keys()
        if not self.is_elastic or len(left) < self._least:
            return False
        for node, reason in reasons.items():
            self._mark_unfit(node, reason)
        return True

    def _mark_unfit(self, node: Node, reason: str) -> None:
        self._unfit.add(node)
        self._ready.discard(node)
        self._subscribers.notify(NoticeCode.HOST_UNFIT, host=node.name, reason=reason)

    def can_recover(self) -> bool:
        """After a loss: whether enough hosts are left, or may yet come."""
        has_enough = self._membership.active >= self._least
        may_come = self._may_come() and self._deadline() > self._context.now
        return self.is_flexible and (has_enough or may_come)

    def newcomers(self) -> list[Node]:
        """Those for which to make room now. Others that are still warming get a moment."""
        room = self._most - len(self._members)
        if room <= 0 or not self._ready or self._membership.silent:
            return []
        is_last = not self._warming or len(self._ready) >= room
        if is_last or self._context.reached(self._ready_at + self._last_call):
            return sorted(self._ready, key=lambda node: node.index)[:room]
        return []

    def gather(self, unless: Callable[[], object]) -> Steps[TorchcrewError | None]:
        """Wait until there are enough hosts for an attempt."""
        if not self.is_flexible:
            return None
        context, membership, rendezvous = self._context, self._membership, self._config.rendezvous
        is_first = rendezvous is not None and not self._members
        began = context.now
        deadline = began + rendezvous.join_timeout if rendezvous and is_first else self._deadline()
        name_at = began + QUIET_SECONDS if is_first else began
        while membership.active < self._least and not unless():
            if not self._may_come() or context.reached(deadline):
                waited = f"no more came in {deadline - began:.0f} s" if is_first else ""
                return TorchcrewError("; ".join(filter(None, (self._shortage(), waited))))
            if context.reached(name_at):
                name_at = math.inf
                limit = deadline - context.now
                self._subscribers.notify(
                    NoticeCode.HOSTS_LACKING, shortage=self._shortage(), limit=limit
                )
            yield
        if is_first:
            self._closes_at = min(self._closes_at, context.now + self._last_call)
            yield from context.until(
                lambda: membership.active >= self._most or unless(), self._closes_at - context.now
            )
        return None

    def choose(self) -> list[Node]:
        """The nodes of the next attempt, in the order of their ranks, once there are enough."""
        if not self.is_flexible:
            return self._membership.nodes[: self._most]

        def drawbacks(node: Node) -> tuple[bool, bool, bool]:
            is_cold = bool(self._members) and node not in self._warm
            return node in self._unfit, bool(node.silence), is_cold

        def order(node: Node) -> tuple[object, ...]:
            is_new = node not in self._members
            return drawbacks(node), is_new, is_new and node.name in self._once_lost, node.index

        nodes = sorted(self._membership.active_nodes(), key=order)
        count = min(self._most, max(self._least, sum(not any(drawbacks(each)) for each in nodes)))
        return sorted(nodes[:count], key=lambda node: node.index)

    def begin(self, nodes: Sequence[Node], world_size: int) -> None:
        """An attempt starts on these nodes."""
        if not self.is_flexible:
            return
        before, self._members = self._members, set(nodes)
        self._warm |= self._members
        self._ready = self._warm - self._members - self._unfit
        self._ready_at = self._context.now if self._ready else math.inf
        if before and before != self._members:
            added = self._members - before
            returned = {node.name for node in added}
            gone = {node for node in before - self._members if node.name not in returned}
            changes = (("with", added), ("without", gone))
            self._subscribers.notify(
                NoticeCode.HOSTS_CHANGED,
                change=" and ".join(f"{word} {_names(each)}" for word, each in changes if each),
                size=f"{counted(world_size, 'rank')} on {counted(len(nodes), 'host')}",
            )
        self._name_spares()

    def _may_come(self) -> bool:
        """srun and mpiexec do not start an agent again, but one that was cut off may return."""
        config = self._config
        is_restarted = config.starter == "ssh" or self._membership.cut_off
        return bool(config.rendezvous or (config.min_hosts and is_restarted))

    def _deadline(self) -> float:
        return self._membership.missed_since + self._membership.lease.seconds(needed=True)

    def _shortage(self) -> str:
        membership, rendezvous = self._membership, self._config.rendezvous
        here = membership.active_nodes()
        names = [node.name for node in here]
        lost = [
            node for node in {*self._members, *membership.nodes} if node.state is NodeState.LOST
        ]
        known = set(map(short_name, names))
        expected = rendezvous.expected if rendezvous else ()
        absent = [name for name in expected if short_name(name) not in known]
        ranks = {node.launcher.node_rank if node.launcher else None for node in here}
        if lost:
            who = _names(lost)
        elif absent and len(absent) < len(expected):
            who = some(absent)
        elif None not in ranks:
            who = numbered("node rank", set(range(self._most)) - ranks)
        else:
            who = f"{self._least - len(here)} more"
        return (
            f"the run needs {counted(self._least, 'host')}, and has {some(names) or 'none'}; "
            f"missing: {who}"
        )


def _names(nodes: Iterable[Node]) -> str:
    return some(node.name for node in sorted(nodes, key=lambda node: node.index))
