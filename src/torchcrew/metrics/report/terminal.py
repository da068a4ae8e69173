"""A run's tables and plots on the terminal."""

import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import plotext
import rich.box
import rich.table
from matplotlib.ticker import MaxNLocator
from rich.console import Console
from rich.text import Text

from torchcrew.metrics.report import summary
from torchcrew.metrics.report.plots import Curve, thin, wants_log_scale
from torchcrew.metrics.run import LoggedRun
from torchcrew.metrics.text import duration, number
from torchcrew.text import visible

MOST_PLOTS = 4
_COLOURS = ("blue", "red", "green", "magenta", "cyan")
_MARKERS = "*o+x#"  # These tell runs apart where there is no colour.
_ASCII_FRAME = str.maketrans("─│┌┐└┘┤├┬┴┼", "-|+++++++++")


def show(runs: Sequence[LoggedRun], chosen: Sequence[str] = (), report: Path | None = None) -> None:
    """Print the `chosen` metrics. By default: all in the tables, and the first few as plots."""
    console = Console(markup=False, emoji=False, highlight=False, force_jupyter=False)
    names = chosen or summary.names(runs)
    with console.capture() as captured:
        console.print()
        for run in runs:
            _print_heading(console, run)
        for table in (summary.metric_table(runs, names), summary.timer_table(runs, names)):
            _print_table(console, table)
        if warnings := summary.warnings(runs):
            console.print("", *warnings, sep="\n! ", style="yellow", soft_wrap=True)
        for name in chosen or _worth_plotting(runs, names):
            _print_plot(console, runs, name)
        if report:
            console.print(f"\nReport: {visible(_nearby(report))}", soft_wrap=True)
    encoding = console.encoding
    sys.stdout.write(captured.get().encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def _nearby(path: Path) -> str:
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


def _worth_plotting(runs: Sequence[LoggedRun], names: Sequence[str]) -> list[str]:
    lines = {name for run in runs for name, series in run.metrics.items() if len(series.step) > 1}
    names = [name for name in names if name in lines]
    return ([name for name in names if not summary.is_timer(runs, name)] or names)[:MOST_PLOTS]


def _print_heading(console: Console, run: LoggedRun) -> None:
    if run.name:
        console.print(Text.assemble((visible(run.name), "bold"), f" ({run.status().value})"))
    facts = ", ".join(f"{key} {value}" for key, value in summary.facts(run).items())
    console.print(facts if run.metrics else "No metrics have been flushed.", soft_wrap=True)


def _print_table(console: Console, table: summary.Table) -> None:
    if not table.rows:
        return
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(table.headings):
        drawn.add_column(
            heading, justify="left" if index < table.labels else "right", overflow="fold"
        )
    for row in table.rows:
        drawn.add_row(*map(Text, row))
    console.print()
    console.print(drawn)


def _print_plot(console: Console, runs: Sequence[LoggedRun], name: str) -> None:
    width = max(40, min(console.width, 100))
    curves = {
        i: thin(run.metrics[name], width) for i, run in enumerate(runs) if name in run.metrics
    }
    curves = {index: curve for index, curve in curves.items() if len(curve.step)}
    if not curves:
        return
    plain = console.options.ascii_only or (len(runs) > 1 and not console.color_system)
    logarithmic = wants_log_scale(curves.values())
    span = max(curve.span for curve in curves.values())
    remarks = f" (means of {span:,})" * (span > 1) + " (log scale)" * logarithmic
    title = Text.assemble((visible(name), "bold"), (remarks, "dim"))
    plotext.clear_figure()
    plotext.theme("clear")
    plotext.limit_size(False, False)
    plotext.plot_size(width, 13)
    heights = _lay_out_axes(curves.values(), logarithmic, summary.is_timer(runs, name))
    for (index, curve), own in zip(curves.items(), heights, strict=True):
        shade, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
        plotext.plot(curve.step.tolist(), own, color=shade, marker=marker if plain else "braille")
        if len(runs) > 1:
            title.append(f"   {marker if plain else '─'} {visible(runs[index].name)}", style=shade)
    picture = plotext.build().rstrip("\n")
    plotext.clear_figure()
    if console.options.ascii_only:
        picture = picture.translate(_ASCII_FRAME)
    console.print()
    console.print(title)
    console.print(Text.from_ansi(picture), soft_wrap=True)


def _lay_out_axes(curves: Collection[Curve], logarithmic: bool, seconds: bool) -> list[list[float]]:
    """Returns each curve's heights from 0 to 1, since plotext cannot label extreme values."""
    values = [np.log10(curve.mean) if logarithmic else curve.mean for curve in curves]
    low, extent = np.concatenate(values).min(), np.ptp(np.concatenate(values))
    heights = [0, 1 / 3, 2 / 3, 1] if extent else [0.5]
    levels = [low + height * extent for height in heights]
    write = duration if seconds else number
    plotext.ylim(0, 1)
    plotext.yticks(heights, [write(10**v if logarithmic else v).rjust(8) for v in levels])
    steps = np.concatenate([curve.step for curve in curves])
    first, last = int(steps.min()), int(np.ceil(steps.max()))
    ticks = MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]).tick_values(first, last + 1)
    shown = [int(step) for step in ticks if first <= step <= last] or [first]
    plotext.xlim(first, max(last, first + 1))
    plotext.xticks(shown, [f"{step:,}" for step in shown])
    return [((own - low) / extent).tolist() if extent else [0.5] * len(own) for own in values]
