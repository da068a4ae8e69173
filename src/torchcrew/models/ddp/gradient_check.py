"""Compare the gradients of all ranks, when the script asks for it."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from torchcrew.runtime.objects import gather_by_rank
from torchcrew.text import rank_list

_NAN = "nan"


@dataclass(frozen=True)
class GradientConsistency:
    """A verdict that is true if all ranks hold the same gradients, and none holds a NaN.

    `mismatches` maps each other parameter to the ranks at fault: those with a NaN, or else those
    that differ from the majority, or from the first rank in a tie. `str()` says it in words.
    """

    mismatches: dict[str, list[int]]
    _with_nan: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return not self.mismatches

    def __repr__(self) -> str:
        faults = (
            f"{name} {'has a NaN' if name in self._with_nan else 'differs'} on {rank_list(ranks)}"
            for name, ranks in self.mismatches.items()
        )
        return "The gradients agree" if self else f"The gradients disagree: {'; '.join(faults)}"


def compare_gradients(
    parameters: Mapping[str, Tensor], group: dist.ProcessGroup | None
) -> GradientConsistency:
    """Collective. Only digests travel, so the cost does not grow with the number of ranks."""
    ours = {name: _digest(parameter.grad) for name, parameter in parameters.items()}
    everyone = {0: ours} if group is None else gather_by_rank(group, ours)
    mismatches, with_nan = {}, set()
    for name in dict.fromkeys(name for digests in everyone.values() for name in digests):
        values = {rank: digests.get(name) for rank, digests in everyone.items()}
        usual = Counter(values.values()).most_common(1)[0][0]
        if ranks := [rank for rank, value in values.items() if value == _NAN]:
            with_nan.add(name)
        if ranks := ranks or [rank for rank, value in values.items() if value != usual]:
            mismatches[name] = ranks
    return GradientConsistency(mismatches, frozenset(with_nan))


def _digest(gradient: Tensor | None) -> str | None:
    if gradient is None:
        return None
    gradient = gradient.detach()
    if gradient.is_sparse:
        gradient = gradient.coalesce()
    parts = [gradient.values(), gradient.indices()] if gradient.is_sparse else [gradient]
    if parts[0].isnan().any():
        return _NAN
    digest = hashlib.sha256()
    for part in parts:
        flat = torch.empty(part.numel(), dtype=part.dtype, device="cpu")
        flat.view(part.shape).copy_(part)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
