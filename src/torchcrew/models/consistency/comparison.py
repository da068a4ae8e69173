"""Comparing tensors between ranks by checksums, so that little travels unless they differ."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchcrew.models.wrapped import is_dtensor
from torchcrew.runtime.nested import leaves

Gather = Callable[[Any], dict[int, Any]]  # Collective. Each rank's value, by global rank.

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE = 1 << 22  # Elements at a time, which bounds the memory that a conversion takes.
_INPUT_TENSORS = 64


@dataclass
class Part:
    """Tensors that ought to be equal on all ranks that have a part of this `label`.

    `starts` holds the checksums that some of them had before they were trained.
    """

    label: str
    tensors: Mapping[str, Tensor]
    starts: Mapping[str, Tensor] = field(default_factory=dict)


class Gap(NamedTuple):
    """About how far two copies of a tensor are apart, relative to its norm."""

    size: float
    epsilon: float
    began_equal: bool


@dataclass
class Difference:
    """Two ranks whose copies of a part differ, and the gap of each tensor that does."""

    ranks: tuple[int, int]
    gaps: dict[str, Gap]

    def beyond_rounding(self, epsilons: float = 100) -> list[str]:
        """The names of those that are further apart than this, or than half their digits."""
        limits = {name: min(epsilons * g.epsilon, g.epsilon**0.5) for name, g in self.gaps.items()}
        return [name for name, gap in self.gaps.items() if not gap.size <= limits[name]]


class _Details(NamedTuple):
    checksum: int
    start: int | None
    sums: list[float]  # Of the values, their sizes and their squares.
    epsilon: float


def compare(
    parts: list[Part], note: Any, gather: Gather
) -> tuple[dict[str, Difference], dict[int, Any]]:
    """Collective. The parts that differ, by label, and each rank's `note`. All ranks get the same.

    It takes one gather, and a second, to which two ranks contribute, if something differs.
    """
    sums: dict[tuple[str, object], dict[str, int]] = {}
    for part in parts:
        values = _read({name: checksum(t) for name, t in part.tensors.items() if is_readable(t)})
        for name, value in values.items():
            sums.setdefault((part.label, _shard_of(part.tensors[name])), {})[name] = value
    digests = {key: _digest(repr(values).encode()) for key, values in sums.items()}
    everyone = gather((digests, note))
    firsts: dict[object, tuple[int, bytes]] = {}
    splits: dict[str, tuple[tuple[str, object], tuple[int, int]]] = {}
    for rank, (theirs, _) in everyone.items():
        for key, digest in theirs.items():
            first, expected = firsts.setdefault(key, (rank, digest))
            if digest != expected:
                splits.setdefault(key[0], (key, (first, rank)))
    notes = {rank: each for rank, (_, each) in everyone.items()}
    if not splits:
        return {}, notes
    ours = {
        part.label: _details(part, sums[key])
        for part in parts
        for key, ranks in splits.values()
        if key[0] == part.label and torch.distributed.get_rank() in ranks
    }
    details, differences = gather(ours), {}
    for label, (_, ranks) in splits.items():
        if gaps := _gaps(*(details[rank][label] for rank in ranks)):
            differences[label] = Difference(ranks, gaps)
    return differences, notes


def is_readable(tensor: Any) -> bool:
    """Whether its values can be read as they lie in memory. Quantised subclasses cannot."""
    if is_lazy(tensor):
        return False
    local = _local(tensor)
    is_dense = local.layout == torch.strided and not (local.is_meta or local.is_quantized)
    return type(local.data) is Tensor and is_dense and local.numel() > 0


def checksum(tensor: Tensor) -> Tensor:
    """The sum of its bits, on its device. Integers add up alike in any order, on any hardware."""
    values = _real(tensor)
    bits = values.view(_INTEGERS[values.element_size()])
    if values.element_size() >= 4:
        return bits.sum(dtype=bits.dtype).long()
    return torch.stack([piece.sum(dtype=torch.int32) for piece in _pieces(bits)]).sum()


def digest_of_values(tensors: Mapping[str, Tensor]) -> bytes:
    sums = _read({name: checksum(t) for name, t in tensors.items() if is_readable(t)})
    return _digest(repr(sums).encode())


def with_nan(tensors: Mapping[str, Tensor]) -> list[str]:
    return _flagged(tensors, lambda values: values.amax().isnan())


def with_inf(tensors: Mapping[str, Tensor]) -> list[str]:
    return _flagged(tensors, lambda values: values.amax().isinf() | values.amin().isinf())


def _flagged(tensors: Mapping[str, Tensor], test: Callable[[Tensor], Tensor]) -> list[str]:
    plain = {name: _real(t) for name, t in tensors.items() if is_readable(t)}
    flags = {n: test(t) for n, t in plain.items() if t.is_floating_point() and t.element_size() > 1}
    return [name for name, flag in _read(flags).items() if flag]


def digest_of_inputs(inputs: Any) -> bytes:
    """Empty if there is no tensor among them."""
    tensors = [tensor for tensor in leaves(inputs) if is_readable(tensor)][:_INPUT_TENSORS]
    starts = (_pieces(_real(tensor))[0] for tensor in tensors)
    copies = (torch.empty(t.shape, dtype=t.dtype, device="cpu").copy_(t) for t in starts)
    return b"".join(_digest(copy.view(torch.uint8).numpy().data) for copy in copies)


def _digest(data: Any) -> bytes:
    return hashlib.sha256(data).digest()[:8]


def _local(tensor: Any) -> Tensor:
    if not is_dtensor(tensor):
        return tensor  # type: ignore[no-any-return]
    return tensor.detach().to_local()  # type: ignore[no-any-return]


def _real(tensor: Tensor) -> Tensor:
    values = _local(tensor).detach()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.reshape(-1).split(_PIECE))


def _shard_of(tensor: Any) -> object:
    """Equal on the ranks that hold the same piece of it."""
    if not is_dtensor(tensor):
        return None
    mesh = tensor.device_mesh
    places = zip(mesh.get_coordinate(), tensor.placements, strict=True)
    return int(mesh.mesh.min()), tuple(-1 if how.is_replicate() else at for at, how in places)


def _read(scalars: Mapping[str, Tensor]) -> dict[str, Any]:
    """With one wait for the device."""
    if not scalars:
        return {}
    device = next(iter(scalars.values())).device
    values = torch.stack([scalar.to(device) for scalar in scalars.values()]).tolist()
    return dict(zip(scalars, values, strict=True))


def _details(part: Part, checksums: dict[str, int]) -> dict[str, _Details]:
    starts, details = _read(part.starts), {}
    for name, value in checksums.items():
        values = _real(part.tensors[name])
        pieces = (piece.double() for piece in _pieces(values))
        sums = torch.stack([torch.stack([p.sum(), p.abs().sum(), p @ p]) for p in pieces]).sum(0)
        epsilon = torch.finfo(values.dtype).eps if values.is_floating_point() else 0.0
        details[name] = _Details(value, starts.get(name), sums.tolist(), epsilon)
    return details


def _gaps(ours: dict[str, _Details], theirs: dict[str, _Details]) -> dict[str, Gap]:
    gaps = {}
    for name, a in ours.items():
        if (b := theirs.get(name, a)).checksum != a.checksum:
            # Sums under two unrelated choices of signs each move by about the distance.
            distance = max(abs(a.sums[0] - b.sums[0]), abs(a.sums[1] - b.sums[1]))
            size = distance / (math.sqrt(max(a.sums[2], b.sums[2])) or 1.0)
            gaps[name] = Gap(size, a.epsilon, a.start is not None and a.start == b.start)
    return gaps
