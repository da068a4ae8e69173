"""What the mirrors of a project hold, and so what a client must send them."""

from torchcrew.hub.membership import Membership, Node
from torchcrew.protocol import messages as m


class Sync:
    def __init__(self, crew: Membership) -> None:
        self._crew = crew
        self._held: dict[str, str] = {}  # Stamps by path. An empty one matches no file.
        self._offered: dict[str, str] = {}
        self._whole: list[str] = []  # Passed on to their ends since the last commit.

    @property
    def mirrors(self) -> list[Node]:
        return [member for member in self._crew.members if member.mirrored]

    def wanted(self, manifest: m.FileList) -> m.Wanted:
        self._offered, self._whole = manifest.files, []
        changed = [path for path, stamp in manifest.files.items() if self._held.get(path) != stamp]
        removed = tuple(self._held.keys() - manifest.files.keys())
        # First, because a file may give way to a folder of the same name.
        self._crew.broadcast(self.mirrors, m.Commit(removed))
        for path in removed:
            del self._held[path]
        self._held.update(dict.fromkeys(changed, ""))  # Until the commit, they may be torn.
        return m.Wanted(changed)

    def pass_on(self, chunk: m.FileChunk) -> None:
        self._crew.broadcast(self.mirrors, chunk)
        if len(chunk.data) < m.CHUNK:
            self._whole.append(chunk.path)

    async def commit(self) -> m.Done:
        """Returns when the mirrors have written all that was passed on."""
        stamps = {path: self._offered.get(path, "") for path in self._whole}
        self._whole = []
        await self._crew.demand(self.mirrors, lambda _: m.Commit())
        self._held.update(stamps)
        return m.Done()
