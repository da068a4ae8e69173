"""What the mirrors of a project hold, and so what a client must send them."""

from torchcrew.hub.state.events import Steps
from torchcrew.hub.state.membership import Membership, Node
from torchcrew.protocol import messages as m

Stamps = dict[str, str]  # By path. An empty one matches no file.


class Sync:
    """The record of the files that have been passed on to the hosts that mirror the project."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._held: Stamps = {}
        self._offered: Stamps = {}
        self._whole: Stamps = {}  # Passed on to their ends since the last commit.

    @property
    def mirrors(self) -> list[Node]:
        return [node for node in self._membership.nodes if node.mirrored]

    def wanted(self, files: Stamps) -> m.Wanted:
        self._offered, self._whole = files, {}
        changed = [path for path, stamp in files.items() if self._held.get(path) != stamp]
        removed = tuple(self._held.keys() - files.keys())
        # First, because a file may give way to a folder of the same name.
        self._membership.broadcast(self.mirrors, m.Commit(removed))
        for path in removed:
            del self._held[path]
        self._held.update(dict.fromkeys(changed, ""))  # Until the commit, they may be torn.
        return m.Wanted(changed)

    def pass_on(self, chunk: m.FileChunk) -> None:
        self._membership.broadcast(self.mirrors, chunk)
        if len(chunk.data) < m.CHUNK:
            self._whole[chunk.path] = self._offered.get(chunk.path, "")

    def commit(self) -> Steps[m.Done | m.Refusal]:
        """Ask the mirrors whether they have written the files since the last commit."""
        stamps, self._whole = self._whole, {}
        request = self._membership.ask(self.mirrors, lambda _: m.Commit())
        yield from request.wait()
        if error := request.error():
            return m.Refusal(error)
        self._held.update(stamps)
        return m.Done()
