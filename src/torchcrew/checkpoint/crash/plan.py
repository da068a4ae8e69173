"""Whether the ranks together still hold the whole state of a call, and who is to write what.

A tensor is known by its content, so any rank that still holds it can write it for the others.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from torchcrew.checkpoint.failures import CheckpointError
from torchcrew.text import rank_list


class Piece(Struct, frozen=True, array_like=True):
    """A tensor of one rank's state, or its shard of one."""

    key: str
    dtype: str
    whole: tuple[int, ...]  # The shape.
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    mesh: int  # Its place among the offer's meshes.
    noted: str  # The digest of what was noted at the call.
    held: str  # That of the content, if this rank still has it.
    trains: bool


class Offer(Struct, frozen=True):
    """What one rank has of one call."""

    step: int
    obstacle: str = ""
    pieces: list[Piece] = []
    meshes: list[tuple[int, ...]] = []  # The ranks among which a tensor is shared out.
    has_parts: bool = False  # Its optimizer's state is a part of the whole.
    unshared: str = ""  # A parameter that no wrapper keeps alike on all ranks.
    cause: str = ""  # Why it no longer holds some pieces, if that is known.
    cut_short: bool = False  # The rest of the loop's body might have changed it.


class WriteOrder(Struct):
    """What one rank is to write."""

    record: int  # Its key.
    folder: str
    renamed: dict[str, str] = {}  # As in a Capture.
    writes: list[tuple[str, Piece]] = []  # Each with its key in the checkpoint.
    stands_for: list[int] = []  # The lost ranks that get a copy of its file.


def plan(
    offers: Mapping[int, Offer], lost: Sequence[int], record: int, folder: str
) -> dict[int, WriteOrder]:
    """Each live rank's order. Raises CheckpointError with the reason if the state is torn."""
    for rank, offer in offers.items():
        if offer.obstacle:
            raise CheckpointError(offer.obstacle + (f" on rank {rank}" if len(offers) > 1 else ""))
    if len({offer.step for offer in offers.values()}) > 1:
        raise CheckpointError("the ranks gave autosave different steps")
    orders = {rank: WriteOrder(record, folder) for rank in offers}
    if lost:
        _require_replicas(offers, lost)
        orders[min(offers)].stands_for = list(lost)
    sources = _sources(offers)
    firsts: dict[str, str] = {}
    names: dict[tuple[str, tuple[int, ...]], str] = {}
    written: set[str] = set()
    for rank, offer in sorted(offers.items()):
        for piece in offer.pieces:
            key, mesh = piece.key, offer.meshes[piece.mesh]
            if (key, mesh) not in names:
                shards = [sources[key][peer] for peer in mesh if peer in sources[key]]
                chunks = _chunks(shards, lost)
                content = repr(sorted((each.offsets, each.held) for _, each in chunks))
                is_like_first = rank == min(offers) or firsts.get(key) == content
                firsts.setdefault(key, content if is_like_first else "")
                name = key if is_like_first else f"{zlib.crc32(content.encode()):08x}/{key}"
                names[key, mesh] = name
                for holder, held in () if name in written else chunks:
                    orders[holder].writes.append((name, held))
                written.add(name)
            if names[key, mesh] != key:
                orders[rank].renamed[key] = names[key, mesh]
    return orders


_Source = tuple[int, Piece]  # A rank, and the piece as that rank holds it.


def _sources(offers: Mapping[int, Offer]) -> dict[str, dict[int, _Source]]:
    """By key and rank, who holds that rank's piece."""
    holders: dict[object, dict[str, _Source]] = defaultdict(dict)
    for rank, offer in sorted(offers.items()):
        for piece in offer.pieces:
            if piece.held:
                holders[piece.key, piece.offsets, piece.noted].setdefault(piece.held, (rank, piece))
    sources: dict[str, dict[int, _Source]] = defaultdict(dict)
    for rank, offer in sorted(offers.items()):
        for piece in offer.pieces:
            found = holders[piece.key, piece.offsets, piece.noted]
            if not piece.held and len(found) != 1:
                what = offer.cause or f"{piece.key} had changed since the last call of autosave"
                raise CheckpointError(what + (f" on rank {rank}" if len(offers) > 1 else ""))
            sources[piece.key][rank] = found[piece.held or min(found)]
    return sources


def _chunks(shards: list[_Source], lost: Sequence[int]) -> list[_Source]:
    """Each chunk of one tensor once."""
    first = shards[0][1]
    distinct = {(p.offsets, p.held): (rank, p) for rank, p in shards if math.prod(p.sizes)}
    size = sum(math.prod(piece.sizes) for _, piece in distinct.values())
    if size < math.prod(first.whole) and lost:
        raise CheckpointError(f"a shard of {first.key} was lost with {rank_list(lost)}")
    if size != math.prod(first.whole):
        raise CheckpointError(f"the ranks' shards of {first.key} do not fit together")
    return list(distinct.values()) or shards[:1]


def _require_replicas(offers: Mapping[int, Offer], lost: Sequence[int]) -> None:
    """Raise unless a live rank's weights and optimizer can stand for those of a lost one."""
    first, gone = offers[min(offers)], rank_list(lost)
    if first.has_parts:
        raise CheckpointError(f"a part of the optimizer's state was lost with {gone}")
    weights = [
        {(p.key, p.noted) for p in each.pieces if p.trains and len(each.meshes[p.mesh]) == 1}
        for each in offers.values()
    ]
    differing = set.union(*weights) - set.intersection(*weights)
    # Where no wrapper keeps a parameter alike, two live ranks may show that it is.
    if own := min(differing)[0] if differing else len(offers) == 1 and first.unshared:
        raise CheckpointError(f"{own} may differ between the ranks, and that of {gone} is lost")
