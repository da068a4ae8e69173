"""A run's exported files: the CSV, the plots, and one HTML page that needs no other file."""

import base64
import csv
import hashlib
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields
from datetime import datetime
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

from torchcrew.metrics import formats
from torchcrew.metrics.provenance import clean_config, flatten
from torchcrew.metrics.report import plots, summary
from torchcrew.metrics.report.summary import Table
from torchcrew.metrics.run import LoggedRun, Series
from torchcrew.redaction import redact_command
from torchcrew.system.files import replacing, write_whole
from torchcrew.text import visible

_BLOCK = 10_000  # Rows that are turned into Python numbers at a time.


def write_all(run: LoggedRun, directory: Path) -> None:
    write_csv(run, directory / formats.CSV)
    images = write_page([run], directory / formats.PAGE)
    (directory / formats.PLOTS).mkdir(exist_ok=True)
    for name, file_name in file_names(images).items():
        write_whole(directory / formats.PLOTS / file_name, images[name])


def write_page(runs: Sequence[LoggedRun], path: Path) -> dict[str, bytes]:
    """Returns the plots that it drew, by metric."""
    images = {name: plots.plot_metric(runs, name) for name in summary.names(runs)}
    write_whole(path, _page(runs, images).encode())
    return images


def write_csv(run: LoggedRun, path: Path) -> None:
    columns = [field.name for field in fields(Series)]
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["metric", *columns])
        for name, series in run.metrics.items():
            # A spreadsheet would run these as formulas, and takes the apostrophe to mean text.
            cell = f"'{name}" if re.match(r"[\s=+\-@']", name) else name
            cell = cell.replace("\0", "\\x00")  # Python 3.10 can neither write nor read one.
            for start in range(0, len(series.step), _BLOCK):
                block = [getattr(series, key)[start : start + _BLOCK].tolist() for key in columns]
                writer.writerows((cell, *row) for row in zip(*block, strict=True))


def file_names(names: Collection[str]) -> dict[str, str]:
    """A harmless file name for each metric, distinct even where case does not count."""
    chosen: dict[str, str] = {}
    taken: set[str] = set()
    for name in names:
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", name.replace("/", "-"))[:80].lstrip("-") or "_"
        if stem.lower() in taken:
            stem += "." + hashlib.sha256(name.encode()).hexdigest()[:12]
        taken.add(stem.lower())
        chosen[name] = f"{stem}.png"
    return chosen


def _page(runs: Sequence[LoggedRun], images: Mapping[str, bytes]) -> str:
    """The page for one run, or for several overlaid. `images` holds each metric's plot."""
    title = _text(runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared")
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    parts = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title} · torchcrew</title>\n<style>\n{style}</style>\n</head>\n<body>\n<main>",
        *(_overview(runs[0], title) if len(runs) == 1 else _comparison(runs, title)),
        *(f'<p class="warning">{_text(text)}</p>' for text in summary.warnings(runs)),
        *_results(runs, images),
        *_settings(runs),
        "</main>\n</body>\n</html>\n",
    ]
    return "\n".join(parts)


def _text(text: str) -> str:
    return escape(visible(text))


def _overview(run: LoggedRun, title: str) -> Iterator[str]:
    status = run.status()
    yield f'<h1>{title} <span class="status {status.name.lower()}">{status.value}</span></h1>'
    if run.info.attempts:
        started = datetime.fromtimestamp(run.info.attempts[0].started).astimezone()
        yield f'<p class="faint">Started on {started:%Y-%m-%d at %H:%M %Z}</p>'
    facts = summary.facts(run).items()
    cards = "".join(f"<div><dt>{key}</dt><dd>{_text(value)}</dd></div>" for key, value in facts)
    yield f'<dl class="facts">{cards}</dl>'


def _comparison(runs: Sequence[LoggedRun], title: str) -> Iterator[str]:
    keys = "".join(
        f'<span><i style="background:{plots.colour(index)}"></i>{_text(run.name)}</span>'
        for index, run in enumerate(runs)
    )
    yield f'<h1>{title}</h1>\n<p class="keys">{keys}</p>'
    facts = [{"run": run.name, "status": run.status().value, **summary.facts(run)} for run in runs]
    headings = list(dict.fromkeys(key for found in facts for key in found))
    yield _table(Table(headings, [[found.get(key, "") for key in headings] for found in facts], 2))


def _results(runs: Sequence[LoggedRun], images: Mapping[str, bytes]) -> Iterator[str]:
    groups = summary.groups(runs)
    if not groups:
        yield "<p>No metrics have been flushed.</p>"
    yield '<div class="beside">'
    for group, names in groups.items():
        pictures = [picture for name in names for picture in _pictures(runs, name, images[name])]
        # Groups of one plot share a row, unless their tables need room for the runs' names.
        yield "<section>" if len(pictures) == len(runs) == 1 else '<section class="wide">'
        yield f"<h2>{_text(group or 'metrics')}</h2>"
        yield _table(summary.metric_table(runs, names))
        yield _table(summary.timer_table(runs, names))
        yield from ('<div class="plots">', *pictures, "</div></section>")
    yield "</div>"


def _pictures(runs: Sequence[LoggedRun], name: str, by_step: bytes) -> Iterator[str]:
    yield _image(by_step, f"{name} by step")
    for run in runs:
        if name in run.timers and len(summary.per_call(run.timers[name])) > 1:
            title = name if len(runs) == 1 else f"{run.name}: {name}"
            yield _image(plots.plot_ranks(title, run.timers[name]), f"{title} by rank")


def _image(png: bytes, description: str) -> str:
    data = base64.b64encode(png).decode()
    return f'<img alt="{_text(description)}" src="data:image/png;base64,{data}">'


def _settings(runs: Sequence[LoggedRun]) -> Iterator[str]:
    known = [run for run in runs if run.info.attempts]
    attempts = [run.info.attempts[-1] for run in known]
    sections = {
        "configuration": [_configuration(run) for run in known],
        "environment": [_environment(attempt.environment, attempt.hosts) for attempt in attempts],
    }
    yield f'<div class="{"beside" if len(runs) == 1 else "stacked"}">'
    for heading, settings in sections.items():
        keys = dict.fromkeys(key for found in settings for key in found)
        rows = [[key, *(str(found.get(key, "")) for found in settings)] for key in keys]
        rows.sort(key=lambda row: len(set(row[1:])) == 1)  # What differs between runs comes first.
        if rows:
            headings = ["", *(run.name for run in known)] if len(runs) > 1 else []
            table = _table(Table(headings, rows, labels=1 + len(known)), "settings")
            yield f"<section><h2>{heading}</h2>{table}</section>"
    yield "</div>"


def _configuration(run: LoggedRun) -> dict[str, Any]:
    """A value that a resume changed is shown beside the first, which a restore may have kept."""
    # Again, as the release that stored them may have known fewer secrets.
    first, last = (dict(flatten(clean_config(run.info.attempts[i].config))) for i in (0, -1))
    return {
        key: value
        if str(first.get(key, value)) == str(value)
        else f"{first[key]} (a resume was given {value})"
        for key, value in last.items()
    }


def _environment(environment: Mapping[str, Any], hosts: Sequence[str]) -> dict[str, Any]:
    found = {**environment, "hosts": ", ".join(dict.fromkeys(hosts))}
    found["command"] = shlex.join(redact_command(found.get("command", [])))
    found.update(found.pop("variables", {}))
    return {key: value for key, value in found.items() if value}


def _table(table: Table, kind: str = "") -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        marks = ("" if index < table.labels else ' class="number"' for index in range(len(cells)))
        pairs = zip(marks, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{mark}>{_text(cell)}</{tag}>' for mark, cell in pairs)}</tr>"

    if not table.rows:
        return ""
    lines = [line("th", table.headings)] if table.headings else []
    lines += [line("td", row) for row in table.rows]
    return "\n".join([f'<div class="table {kind}"><table>', *lines, "</table></div>"])
