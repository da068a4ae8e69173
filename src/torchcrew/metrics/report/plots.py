"""Plots of a run, thinned to the points that fit.

They are drawn as PNG images, with no window and no trace left in matplotlib's settings.
"""

import io
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from torchcrew.metrics.formats import Timer
from torchcrew.metrics.merge import Array, KeyGroups
from torchcrew.metrics.report import summary
from torchcrew.metrics.run import LoggedRun, Series
from torchcrew.metrics.text import duration, number
from torchcrew.text import visible

_LARGEST = 1e300  # Plotting libraries overflow when they lay out an axis that goes further.

_COLOURS = ("#2563eb", "#ea7317", "#0d9467", "#9333ea", "#0e9bb5", "#a16207", "#db2777", "#475569")
_ALARM, _INK, _FAINT = "#dc2626", "#111827", "#6b7280"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # A name with dollar signs is still a name.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#cbd0d8",
    "axes.labelcolor": _FAINT,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.xmargin": 0.015,
    "grid.color": "#e9ebef",
    "xtick.color": "#cbd0d8",
    "xtick.labelcolor": _FAINT,
    "ytick.labelcolor": _FAINT,
    "ytick.left": False,
    "legend.fontsize": 8,
    "legend.edgecolor": "none",
}


@dataclass
class Curve:
    """The finite part of a series."""

    step: Array
    mean: Array
    low: Array
    high: Array
    span: int  # How many logged steps each point stands for.
    nonfinite: Array  # Steps.


def thin(series: Series, points: int) -> Curve:
    """Average neighbouring steps. The band keeps their extremes, so that a spike still shows."""
    finite = np.isfinite(series.mean)
    count = int(finite.sum())
    span = max(1, -(-count // points))
    buckets = KeyGroups(np.arange(count) // span)
    mean, low, high = (
        np.clip(values[finite], -_LARGEST, _LARGEST)
        for values in (series.mean, series.min, series.max)
    )
    nonfinite = series.step[~finite]
    return Curve(
        step=buckets.mean(series.step[finite].astype(float), np.ones(count)),
        mean=buckets.mean(mean, series.weight[finite]),
        low=buckets.min(low),
        high=buckets.max(high),
        span=span,
        nonfinite=nonfinite[:: max(1, len(nonfinite) // points)],
    )


def wants_log_scale(curves: Collection[Curve]) -> bool:
    """Whether most of the values would be too near zero to tell apart on a linear axis."""
    means = np.concatenate([curve.mean for curve in curves])
    if not len(means) or means.min() < 1e-100 or means.max() > 1e100:
        return False
    return bool(means.max() > 20 * np.median(means))


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


@contextmanager
def _plot(title: str, caption: str, image: io.BytesIO) -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(5.8, 3.3), dpi=180)
        canvas = FigureCanvasAgg(figure)
        # Fixed margins line the plots up on the page, and save laying each one out twice.
        axes = figure.add_axes((0.125, 0.135, 0.845, 0.685))
        figure.text(0.025, 0.925, _shorten(title, 52), size=11, weight="bold", color=_INK)
        figure.text(0.025, 0.868, caption, size=8, color=_FAINT)
        yield axes
        canvas.print_png(image)


def _shorten(text: str, length: int) -> str:
    text = visible(text)
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def plot_metric(runs: Sequence[LoggedRun], name: str) -> bytes:
    """Each run's mean by step, in a band from the lowest rank to the highest."""
    curves = {i: thin(run.metrics[name], 400) for i, run in enumerate(runs) if name in run.metrics}
    logarithmic = wants_log_scale(curves.values())
    image = io.BytesIO()
    with _plot(name, _explain(curves.values(), logarithmic), image) as axes:
        if logarithmic:
            axes.set_yscale("log", nonpositive="mask")
        lines = [_draw(axes, curve, colour(index)) for index, curve in curves.items()]
        if len(runs) > 1:
            axes.legend(lines, [_shorten(runs[index].name, 36) for index in curves])
        if logarithmic and np.ptp(np.log10(axes.get_ylim())) < 4:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        _label(axes, "step", seconds=summary.is_timer(runs, name))
        steps = np.unique(np.concatenate([curve.step for curve in curves.values()]))
        if len(steps) == 1:
            axes.set_xticks(steps, [f"{steps[0]:,.0f}"])
    return image.getvalue()


def _draw(axes: Axes, curve: Curve, shade: str) -> Any:
    # The outline keeps a spike visible when it is narrower than a pixel.
    axes.fill_between(curve.step, curve.low, curve.high, color=shade, alpha=0.18, linewidth=0.6)
    if len(curve.step) == 1:
        axes.vlines(curve.step, curve.low, curve.high, color=shade, alpha=0.25, linewidth=6)
    sparse = len(curve.step) <= 40
    style: dict[str, Any] = {"marker": "o", "markersize": 3.5} if sparse else {}
    (line,) = axes.plot(curve.step, curve.mean, color=shade, lw=1.6 if sparse else 1.1, **style)
    if len(curve.nonfinite):
        top = np.ones(len(curve.nonfinite))
        along_top = axes.get_xaxis_transform()
        axes.plot(curve.nonfinite, top, "x", color=_ALARM, ms=5, transform=along_top, clip_on=False)
    return line


def _explain(curves: Collection[Curve], logarithmic: bool) -> str:
    span = max(curve.span for curve in curves)
    parts = [f"mean of each {span:,} logged steps" if span > 1 else "mean"]
    if any(np.any(curve.low != curve.high) for curve in curves):
        parts.append("band: lowest to highest" + (" value" if span > 1 else " rank"))
    if logarithmic:
        parts.append("log scale")
    if any(len(curve.nonfinite) for curve in curves):
        parts.append("crosses: not finite")
    return "  ·  ".join(parts)


def _label(axes: Axes, across: str, seconds: bool) -> None:
    axes.set_xlabel(across)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_minor_formatter(NullFormatter())
    write = duration if seconds else number
    ticks = axes.get_yticks()
    # Where four digits cannot tell the ticks apart, matplotlib's own offset notation can.
    if len(set(map(write, ticks))) == len(ticks):
        axes.yaxis.set_major_formatter(
            FuncFormatter(lambda value, _: write(value) if value else "0")
        )


def plot_ranks(title: str, timer: Timer) -> bytes:
    """A timer's mean on each rank, so that a straggler stands out."""
    means = summary.per_call(timer)
    late = summary.straggler(timer)
    image = io.BytesIO()
    with _plot(f"{title} by rank", "mean time of one call", image) as axes:
        shades = [_ALARM if late and rank == late[0] else colour(0) for rank in means]
        axes.bar(list(means), list(means.values()), width=0.7, color=shades, alpha=0.85)
        axes.set_xlim(-0.7, max(means) + 0.7)
        _label(axes, "rank", seconds=True)
    return image.getvalue()
