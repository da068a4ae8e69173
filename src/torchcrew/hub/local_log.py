"""A launcher's recent output, for `torchcrew logs`. It never leaves its host, so no hub has it."""

from torchcrew.errors import TorchcrewError
from torchcrew.hub.server import MOST_BACKLOG
from torchcrew.hub.state.subscribers import TOO_FAST, RecentLog
from torchcrew.protocol import messages as m
from torchcrew.protocol.link import Link


class LocalLog:
    """Sends a run's client what it is to hear, and the same to whoever follows its output."""

    def __init__(self, client: Link) -> None:
        self._client, self._recent = client, RecentLog()
        self._followers: set[Link] = set()

    def tell(self, message: m.Message) -> None:
        self._client.send(message)
        if isinstance(message, m.Logged):
            self._recent.add(message)
        for link in list(self._followers):
            if link.closed or link.backlog > MOST_BACKLOG:
                self._followers.remove(link)
                link.send(m.Refusal(TorchcrewError(TOO_FAST)))
            elif isinstance(message, m.Logged):
                link.send(message)
            elif isinstance(message, m.Ended | m.Refusal):
                link.send(m.Done())

    def send_to(self, link: Link, *, follow: bool) -> None:
        for message in self._recent.messages():
            link.send(message)
        if follow:
            self._followers.add(link)
        else:
            link.send(m.Done())
