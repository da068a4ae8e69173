"""A job's nodes: the connection that each has, its ranks, and the requests it has yet to answer."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from weakref import WeakValueDictionary

from msgspec.structs import replace

from torchcrew.cluster.hosts import Host
from torchcrew.errors import TorchcrewError
from torchcrew.hub.state.events import Connection, Context, Steps
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import on_hosts

Question = m.Configure | m.Prepare | m.GetSnapshots | m.GetUsage | m.Finish | m.Commit
_UNRANKED = 1 << 30  # Launchers without a node rank follow those that have one.


class NodeState(Enum):
    """Where a node is in its life."""

    JOINING = auto()
    ACTIVE = auto()
    LOST = auto()


class Node:
    """One stay of a host in the job. Its ranks belong to an attempt. `index` orders the nodes."""

    def __init__(self, index: int, host: Host, launcher: m.LauncherInfo | None = None) -> None:
        self.index, self.host, self.launcher = index, host, launcher
        self.name = host.name.rpartition("@")[2]
        self.state = NodeState.JOINING
        self.connection: Connection | None = None
        self.address = self.hub_address = ""  # The two ends of its connection.
        self.mirrored = False
        self.silence = 0  # In seconds.
        self.loss = ""  # Why it is lost.
        self.lost_at = 0.0  # By the wall clock.


class Request:
    """One question to several nodes, and the answers so far."""

    def __init__(self, context: Context, nodes: Sequence[Node], timeout: float) -> None:
        self.nodes = nodes
        self.answers: dict[Node, m.Answer] = {}
        self.awaited = {node for node in nodes if node.state is NodeState.ACTIVE}
        self.on_answer: Callable[[Node, m.Answer], None] = lambda node, answer: None
        self._context, self._deadline = context, context.now + timeout

    def wait(self, unless: Callable[[], bool] = lambda: False) -> Steps[None]:
        """Until each node has answered, is lost, or is too late."""
        while self.awaited and not (unless() or self._context.reached(self._deadline)):
            yield

    def error(self) -> TorchcrewError | None:
        """The first node's reason for not doing as it was asked, if any has one."""
        for node in self.nodes:
            answer = self.answers.get(node)
            if answer is None:
                return TorchcrewError(f"{node.name} was lost: {node.loss}")
            if isinstance(answer, m.Refusal):
                alike = [
                    each.name for each in self.nodes if _is_alike(self.answers.get(each), answer)
                ]
                is_here = len(self.nodes) == 1 and not node.address
                return answer.error if is_here else on_hosts(answer.error, alike)
        return None


def _is_alike(answer: m.Answer | None, refusal: m.Refusal) -> bool:
    return isinstance(answer, m.Refusal) and answer.error.args == refusal.error.args


class Membership:
    """The job's nodes: those of its host list, or else the launchers as they have come."""

    def __init__(self, context: Context, hosts: Sequence[Host]) -> None:
        self.nodes = [Node(index, host) for index, host in enumerate(hosts)]
        self.joining = len(hosts)
        self.lost = 0
        self.arrivals: list[Node] = []  # For the run to take.
        self.silent: set[Node] = set()
        self.lease = m.Lease()  # As the agents were last told.
        self.missed_since = context.now  # When the node that was lost last was last heard.
        self.cut_off = False  # Some node was lost by silence, so its agent may yet live.
        self._by_index = dict(enumerate(self.nodes))
        self._unranked = itertools.count(_UNRANKED)
        self._context = context
        self._by_connection: dict[Connection, Node] = {}
        self._tokens = itertools.count(1)
        # A request is forgotten once nothing waits for it, and its late answers with it.
        self._requests: WeakValueDictionary[int, Request] = WeakValueDictionary()

    def node_on(self, connection: Connection) -> Node | None:
        return self._by_connection.get(connection)

    @property
    def active(self) -> int:
        return len(self._by_connection)

    def active_nodes(self) -> list[Node]:
        return list(self._by_connection.values())

    def place_of(self, join: m.Join) -> Node | None:
        """The latest node in the place that it asks for."""
        index = join.launcher.node_rank if join.launcher else join.index
        return None if index is None else self._by_index.get(index)

    def admit(self, connection: Connection, join: m.Join) -> Node | None:
        """None if the job has no such place, or another agent has taken it."""
        node = self.place_of(join)
        if node and node.state is NodeState.ACTIVE:
            return None
        if launcher := join.launcher:
            index = next(self._unranked) if launcher.node_rank is None else launcher.node_rank
            self.nodes.append(node := Node(index, Host(launcher.host), launcher))
        elif node is None:
            return None
        elif node.state is NodeState.LOST:  # The attempt that has lost it keeps the old one.
            node = self.nodes[join.index] = Node(node.index, node.host)
        else:
            self.joining -= 1
        node.state, node.connection = NodeState.ACTIVE, connection
        node.address, node.hub_address = join.address, join.hub_address
        self._by_index[node.index] = self._by_connection[connection] = node
        self.arrivals.append(node)
        return node

    def lose(self, node: Node, reason: str, time: float) -> None:
        """For one that has never come, too."""
        if node.connection is None:
            self.joining -= 1
        else:
            del self._by_connection[node.connection]
        if node.launcher:
            self.nodes.remove(node)
            del self._by_index[node.index]
        node.state, node.connection = NodeState.LOST, None
        node.loss, node.lost_at = reason, time
        self.lost += 1
        self.missed_since = self._context.now - node.silence
        self.cut_off |= node.silence >= self.lease.seconds()
        self.silent.discard(node)
        for request in self._requests.values():
            request.awaited.discard(node)

    def broadcast(self, nodes: Iterable[Node], message: m.HubToAgent) -> None:
        connections = [node.connection for node in nodes if node.connection is not None]
        self._context.broadcast(connections, message)

    def ask(
        self, nodes: Sequence[Node], question: Callable[[Node], Question], timeout: float = math.inf
    ) -> Request:
        token = next(self._tokens)
        request = self._requests[token] = Request(self._context, nodes, timeout)
        for node in nodes:
            self._context.send(node.connection, replace(question(node), token=token))
        return request

    def on_answer(self, node: Node, answer: m.Answer) -> None:
        request = self._requests.get(answer.token)
        if request and node in request.awaited:
            request.awaited.remove(node)
            request.answers[node] = answer
            request.on_answer(node, answer)
