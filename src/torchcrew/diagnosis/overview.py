"""The state of a live run as `torchcrew top` shows it, and its text."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from torchcrew.diagnosis.stragglers import Straggler

_WORST_RANKS = 5
_NOTABLE_DELAYS = 0.1


class RankFigures(Struct, frozen=True):
    """One rank's recent figures. They are printed by `top --json`, so none may be renamed."""

    rank: int
    host: str
    steps_per_second: float
    waiting: float  # The share of its time.
    memory: int | None = None  # Resident bytes.
    gpu_memory: int | None = None  # Bytes in use on its GPU, by any process.
    gpu_memory_total: int | None = None
    gpu_load: float | None = None  # The share of the time in which a kernel ran.


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def _rate(rate: float) -> str:
    return f"{rate:.1f}" if rate >= 1 or not rate else f"{rate:.2g}"


_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "steps_per_second": ("steps/s", _rate),
    "waiting": ("waiting", "{:.0%}".format),
    "memory": ("memory", _size),
    "gpu_memory": ("GPU memory", _size),
    "gpu_load": ("GPU load", "{:.0%}".format),
}


class Overview(Struct, frozen=True):
    """A live run. It has no ranks between two attempts."""

    ranks: list[RankFigures] = []
    straggler: Straggler | None = None
    moving_delays: float = 0.0  # The share of the time lost to delays that are no one rank's.
    is_measured: bool = True  # False until some rank has told its figures.

    def as_json(self) -> dict[str, Any]:
        straggler: dict[str, Any] | None = None
        if found := self.straggler:
            straggler = {"rank": found.rank, "share": round(found.share, 3)}
            place = {
                name: getattr(found.place, name, None) for name in ("file", "line", "function")
            }
            straggler |= {**place, "alike": list(found.alike)}
        ranks = msgspec.to_builtins(self.ranks)
        return {"ranks": ranks, "straggler": straggler, "moving_delays": self.moving_delays}

    def lines(self, height: int) -> list[str]:
        """A row for each rank if that fits in `height` lines, and otherwise a summary."""
        if not self.ranks:
            return ["Its ranks are starting."]
        verdict = self._verdict()
        names = [name for name in _COLUMNS if _values(self.ranks, name)]
        heading = ["rank", "host", *(_COLUMNS[name][0] for name in names)]
        if len(self.ranks) <= max(height - len(verdict) - 2, _WORST_RANKS + 5):
            return [*_aligned([heading, *(_row(each, names) for each in self.ranks)]), "", *verdict]
        summary = [
            [label, "", *(_COLUMNS[name][1](pick(_values(self.ranks, name))) for name in names)]
            for label, pick in (("least", min), ("median", _median), ("most", max))
        ]
        worst = sorted(self.ranks, key=lambda each: each.waiting)[:_WORST_RANKS]
        table = _aligned([heading, *summary, *(_row(each, names) for each in worst)])
        return [*table[:4], "", "The worst ranks, which wait least:", *table[4:], "", *verdict]

    def _verdict(self) -> list[str]:
        if not self.is_measured:
            return ["No rank has been measured yet. Only Python scripts are, not other programs."]
        if self.straggler:
            return self.straggler.describe(self.ranks[self.straggler.rank].host)
        if not any(each.steps_per_second for each in self.ranks):
            return ["No rank has finished a step lately. torchcrew stacks shows where they are."]
        if self.moving_delays >= _NOTABLE_DELAYS:
            return [
                f"No straggler. Delays that move from rank to rank cost {self.moving_delays:.0%} "
                "of the time.",
                "Likely causes are uneven batches, garbage collection and busy CPUs.",
            ]
        return ["No straggler so far."]


def _values(ranks: Sequence[RankFigures], name: str) -> list[float]:
    return [value for each in ranks if (value := getattr(each, name)) is not None]


def _median(values: Sequence[float]) -> float:
    return sorted(values)[len(values) // 2]


def _row(rank: RankFigures, names: Sequence[str]) -> list[str]:
    cells = ("-" if (v := getattr(rank, name)) is None else _COLUMNS[name][1](v) for name in names)
    return [str(rank.rank), rank.host, *cells]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if at == 1 else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
