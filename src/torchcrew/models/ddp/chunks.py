"""The arithmetic of averaging through a small shared buffer, one chunk at a time.

Gradients go straight from their own memory to the buffer and back, with no flat bucket between.
They are divided on the way in, so that half precision does not overflow, and added in the order
of the ranks, so that every rank gets the same bits however they were grouped.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

# The bytes that a rank hands over between two signals, a multiple of 64. Smaller chunks stay in
# the processor's cache, and larger ones cost fewer signals. Results do not depend on them.
PAIR_CHUNK_BYTES = 512 << 10
GROUP_CHUNK_BYTES = 1 << 20

_CACHE_LINE_BYTES = 64
_NOTE_BYTES = 4096

Barrier = Callable[[], object]  # Returns once every rank has called it.
Piece = tuple[int, tuple[int, ...], tuple[int, ...]]  # Its offset, shape and strides.


class ChunkLayout:
    """How tensors like `templates`, which have one dtype, are cut into pieces that fill chunks."""

    def __init__(self, templates: Sequence[Tensor], chunk_bytes: int) -> None:
        self._line = _CACHE_LINE_BYTES // templates[0].element_size()
        self._room = chunk_bytes // templates[0].element_size()
        self._splits: list[tuple[list[int] | None, list[int]] | None] = []
        self.chunks: list[list[Piece]] = [[]]
        self.lengths = [0]
        for template in templates:
            self._add(template)

    def _add(self, template: Tensor) -> None:
        count = template.numel()
        order = sorted(range(template.dim()), key=template.stride, reverse=True)
        if count <= self._room:
            self._splits.append(None)
            self._place(count, tuple(template.shape), _dense_strides(template.shape, order))
            return
        step = _round_up(-(-count // -(-count // self._room)), self._line)  # Even pieces.
        lengths = [min(step, count - start) for start in range(0, count, step)]
        self._splits.append((None if order == sorted(order) else order, lengths))
        for length in lengths:
            self._place(length, (length,), (1,))

    def _place(self, count: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        if self.lengths[-1] + count > self._room:
            self.chunks.append([])
            self.lengths.append(0)
        self.chunks[-1].append((self.lengths[-1], shape, strides))
        self.lengths[-1] += _round_up(count, self._line)

    def views(self, slot: Tensor) -> list[list[Tensor]]:
        """Where each piece of each chunk lies in `slot`."""
        start = int(slot.storage_offset())
        return [
            [slot.as_strided(shape, strides, start + offset) for offset, shape, strides in chunk]
            for chunk in self.chunks
        ]

    def pieces(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Views of `tensors`, chunk by chunk, for the caller to change in place."""
        pieces: list[Tensor] = []
        copies = []
        for tensor, split in zip(tensors, self._splits, strict=True):
            if split is None:
                pieces.append(tensor)
                continue
            order, lengths = split
            ordered = tensor.permute(order) if order else tensor
            dense = ordered.contiguous()
            if dense is not ordered:  # The gradient is laid out unlike its parameter.
                copies.append((ordered, dense))
            pieces += dense.view(-1).split_with_sizes(lengths)
        remaining = iter(pieces)
        for chunk in self.chunks:
            yield list(islice(remaining, len(chunk)))
        for ordered, dense in copies:
            ordered.copy_(dense)


class ShmBuffer:
    """The shared buffer as one rank sees it: equal slots, of one chunk each."""

    def __init__(self, position: int, size: int) -> None:
        self.position = position
        self.size = size
        self.chunk_bytes = PAIR_CHUNK_BYTES if size == 2 else GROUP_CHUNK_BYTES
        self.total_bytes = self.chunk_bytes * (2 if size == 2 else size + 1)
        self.memory = torch.empty(0, dtype=torch.uint8)
        self.own_slot = position  # Of a pair.

    def plan(self, templates: Sequence[Tensor]) -> "PairPlan | GroupPlan":
        """Make every view that averaging such tensors needs, once."""
        dtype = templates[0].dtype
        slots = self.memory.view(-1, self.chunk_bytes).view(dtype).unbind()
        # A Python number would be converted anew by each call.
        scale = torch.tensor(1 / self.size, dtype=_wide(dtype), device="cpu")
        kind = PairPlan if self.size == 2 else GroupPlan
        return kind(self, ChunkLayout(templates, self.chunk_bytes), slots, scale)

    def swap_notes(self, note: str, barrier: Barrier) -> list[str]:
        """Every rank's short `note`. No rank may still be reading a chunk."""
        slots = self.memory.view(-1, self.chunk_bytes)[: self.size, :_NOTE_BYTES]
        text = note.encode()[: slots.size(1)].ljust(slots.size(1))
        slots[self.position] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        barrier()
        notes = [bytes(slot).decode(errors="ignore").rstrip() for slot in slots.tolist()]
        barrier()
        return notes


class PairPlan:
    """The plan for two ranks: each adds up the whole chunk, and moves no more memory by that.

    At each signal they trade slots. So one signal per chunk is enough, and a rank writes to the
    slot that it has just read, which lies in its own core's cache.
    """

    def __init__(
        self, buffer: ShmBuffer, layout: ChunkLayout, slots: Sequence[Tensor], scale: Tensor
    ) -> None:
        self._buffer, self._layout, self._scale = buffer, layout, scale
        self._slots = [layout.views(slot) for slot in slots]

    def run(self, tensors: Sequence[Tensor], barrier: Barrier) -> None:
        buffer, scale, slots = self._buffer, self._scale, self._slots
        apart = _apart(tensors)
        for index, pieces in enumerate(self._layout.pieces(apart)):
            for piece, ours in zip(pieces, slots[buffer.own_slot][index], strict=True):
                torch.mul(piece, scale, out=ours)
            barrier()
            buffer.own_slot ^= 1
            for piece, theirs in zip(pieces, slots[buffer.own_slot][index], strict=True):
                piece.mul_(scale).add_(theirs)
        for tensor, mean in zip(tensors, apart, strict=True):
            if mean is not tensor:
                tensor.copy_(mean)


class GroupPlan:
    """The plan for more ranks: each adds up its share in the last slot, and all copy that slot."""

    def __init__(
        self, buffer: ShmBuffer, layout: ChunkLayout, slots: Sequence[Tensor], scale: Tensor
    ) -> None:
        self._layout, self._scale = layout, scale
        self._ours = layout.views(slots[buffer.position])
        self._means = layout.views(slots[-1])
        line = _CACHE_LINE_BYTES // slots[0].element_size()
        self._shares = {}
        for length in set(layout.lengths):
            step = _round_up(-(-length // buffer.size), line)
            start = step * buffer.position
            self._shares[length] = [slot[start : min(start + step, length)] for slot in slots]

    def run(self, tensors: Sequence[Tensor], barrier: Barrier) -> None:
        for index, pieces in enumerate(self._layout.pieces(tensors)):
            for piece, ours in zip(pieces, self._ours[index], strict=True):
                torch.mul(piece, self._scale, out=ours)
            barrier()
            *terms, mean = self._shares[self._layout.lengths[index]]
            _add_up(terms, mean, self._scale.dtype)
            barrier()
            for piece, result in zip(pieces, self._means[index], strict=True):
                piece.copy_(result)


def _apart(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """With copies of those that share an earlier one's memory, as the gradients of a + b can."""
    first: dict[int, int] = {}
    return [
        each if first.setdefault(each.untyped_storage().data_ptr(), n) == n else each.clone()
        for n, each in enumerate(tensors)
    ]


def _add_up(terms: list[Tensor], result: Tensor, precision: torch.dtype) -> None:
    narrow = precision != result.dtype
    first, second, *others = terms
    total = first.to(precision).add_(second) if narrow else torch.add(first, second, out=result)
    for term in others:
        total.add_(term)
    if narrow:
        result.copy_(total)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a tensor without gaps whose dimensions lie in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order):
        strides[dimension] = step
        step *= max(shape[dimension], 1)
    return tuple(strides)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
