"""Names and numbers as text."""

import math
from collections.abc import Collection, Mapping, Sequence

from torchcrew.text import rank_list, visible


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return str(seconds)
    for unit, size, least in (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1), ("ms", 1e-3, 1e-3)):
        if seconds >= least * 0.9995:  # What would round up to 1000 takes the larger unit.
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


class Means(dict[str, float]):
    """Each metric's mean between two flushes. It prints as one line."""

    def __init__(
        self,
        means: Mapping[str, float] | None = None,
        step: int | None = None,
        timers: Collection[str] = (),
        nonfinite: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        super().__init__(means or {})
        self._step = step
        self._timers = timers
        self._nonfinite = nonfinite or {}

    def __str__(self) -> str:
        if not self:
            return "no metrics since the last flush"
        return "  ".join([f"step {self._step}", *map(self._describe, self)])

    def _describe(self, name: str) -> str:
        value = (
            duration(self[name]).replace(" ", "") if name in self._timers else number(self[name])
        )
        ranks = self._nonfinite.get(name)
        flag = f" (not finite on {rank_list(ranks)})" if ranks else ""
        return f"{visible(name)}={value}{flag}"
