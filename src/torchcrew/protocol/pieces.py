"""Passing on a call's pickle, which ranks fetch piece by piece from the client that holds it."""

from collections.abc import Callable

from msgspec.structs import replace

from torchcrew.protocol import messages as m

MOST_KEPT = 16


class Pieces:
    """Serves several ranks from one copy of each piece, and keeps only the latest few.

    Nothing travels unasked, so a call of any size takes bounded memory on its way.
    """

    def __init__(
        self, fetch: Callable[[m.GetPayload], None], deliver: Callable[[m.Payload], None]
    ) -> None:
        self._fetch, self._deliver = fetch, deliver
        self._kept: dict[int, m.Payload] = {}
        self._askers: dict[int, list[int]] = {}  # By piece that is on its way.

    def ask(self, wanted: m.GetPayload) -> None:
        if wanted.index in self._kept:
            self._deliver(replace(self._kept[wanted.index], rank=wanted.rank))
        elif wanted.index in self._askers:
            self._askers[wanted.index].append(wanted.rank)
        else:
            self._askers[wanted.index] = [wanted.rank]
            self._fetch(wanted)

    def add(self, piece: m.Payload) -> None:
        self._kept[piece.index] = piece
        if len(self._kept) > MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        for rank in self._askers.pop(piece.index, ()):
            self._deliver(replace(piece, rank=rank))
