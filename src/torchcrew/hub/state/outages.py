"""Hosts that are silent: when they are named, and when they are given up."""

from torchcrew.hub.state.membership import Membership, Node
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.text import some

NAME_AFTER_SECONDS = 15
_ABOUT_AS_LONG = 2  # Hosts that were cut off together are named together.


class Outages:
    """Follows the silences that the server counts."""

    def __init__(self, membership: Membership, subscribers: Subscribers) -> None:
        self._membership, self._subscribers = membership, subscribers
        self._named: set[Node] = set()
        self._back: list[str] = []

    def on_silent(self, node: Node, seconds: int, *, stopping: bool) -> bool:
        """Returns whether the node is to be given up. A run that is `stopping` waits for none."""
        membership, lease = self._membership, self._membership.lease
        node.silence = seconds
        if not seconds:
            membership.silent.discard(node)
            if node in self._named:
                self._back.append(node.name)
                self.forget(node)
            return False
        membership.silent.add(node)
        limit = min(lease.seconds(), m.SPARE_TIMEOUT) if stopping else lease.seconds()
        if seconds >= limit:
            return True
        if seconds >= NAME_AFTER_SECONDS and node not in self._named:
            silent = membership.silent - self._named
            nodes = [each for each in silent if each.silence >= seconds - _ABOUT_AS_LONG]
            self._named.update(nodes)
            hosts = some(sorted(each.name for each in nodes))
            self._subscribers.notify(
                NoticeCode.HOSTS_SILENT, hosts=hosts, seconds=seconds, limit=limit
            )
        return False

    def forget(self, node: Node) -> None:
        self._named.discard(node)
        if self._back and not self._named:
            hosts, self._back = some(sorted(self._back)), []
            self._subscribers.notify(NoticeCode.HOSTS_BACK, hosts=hosts)
