"""A run's exported files: the CSV, the plots and the page."""

import csv
import hashlib
import re
from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path

from torchcrew.metrics import formats
from torchcrew.metrics.report import page, plots, summary
from torchcrew.metrics.run import LoggedRun, Series

_BLOCK = 10_000  # Rows that are turned into Python numbers at a time.


def write_all(run: LoggedRun, directory: Path) -> None:
    write_csv(run, directory / formats.CSV)
    images = write_page([run], directory / formats.PAGE)
    (directory / formats.PLOTS).mkdir(exist_ok=True)
    for name, file_name in file_names(images).items():
        with formats.replacing(directory / formats.PLOTS / file_name) as draft:
            draft.write_bytes(images[name])


def write_page(runs: Sequence[LoggedRun], path: Path) -> dict[str, bytes]:
    """Returns the plots that it drew, by metric."""
    images = {name: plots.plot_metric(runs, name) for name in summary.names(runs)}
    with formats.replacing(path) as draft:
        draft.write_text(page.render(runs, images), encoding="utf-8")
    return images


def write_csv(run: LoggedRun, path: Path) -> None:
    columns = [field.name for field in fields(Series)]
    with formats.replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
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
