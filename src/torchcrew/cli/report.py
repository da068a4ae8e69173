"""torchcrew report: print and redraw the metrics that a History recorded."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from torchcrew.client.options.parser import Parser
from torchcrew.errors import TorchcrewError, UsageError

if TYPE_CHECKING:
    from torchcrew.metrics.run import LoggedRun

OVERLAY = "torchcrew-comparison.html"


def _parser() -> Parser:
    parser = Parser(
        "report",
        "Print a finished, live or crashed run, and redraw its CSV, plots and page. "
        "Several runs are overlaid.",
    )
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIRECTORY")
    parser.add_argument(
        "-m",
        "--metric",
        action="append",
        default=[],
        metavar="PATTERN",
        help="print and plot these metrics, as in 'val/*'; may be repeated",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE.html",
        help=f"write the page here, and nothing else (for several runs the default is {OVERLAY})",
    )
    return parser


def report(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    if options.output and options.output.suffix not in (".html", ".htm"):
        raise UsageError(f"--output takes a file such as report.html, not {options.output}")

    from torchcrew.metrics import formats
    from torchcrew.metrics.report import export, summary, terminal

    directories = [p.parent if p.name == formats.ROWS else p for p in options.directories]
    runs = _load(directories)
    chosen = _choose(summary.names(runs), options.metric)
    page = options.output or (Path(OVERLAY) if len(runs) > 1 else directories[0] / formats.PAGE)
    try:
        if options.output or len(runs) > 1:
            page.parent.mkdir(parents=True, exist_ok=True)
            export.write_page(runs, page)
        else:
            export.write_all(runs[0], directories[0])
    except OSError as error:
        terminal.show(runs, chosen)
        raise TorchcrewError(
            f"cannot write {page}: {error.strerror}; choose another place with --output"
        ) from None
    terminal.show(runs, chosen, page)
    return 0


def _load(directories: Sequence[Path]) -> "list[LoggedRun]":
    """The runs, each named by as much of its path as tells it from the others."""
    from torchcrew.metrics.run import load

    distinct = {directory.resolve(): directory for directory in directories}
    runs = [load(directory) for directory in distinct.values()]
    shared = os.path.commonpath([path.parent for path in distinct])
    for run, path in zip(runs, distinct, strict=True):
        run.name = os.path.relpath(path, shared)
    return runs


def _choose(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    chosen = []
    for pattern in patterns:
        matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            known = ", ".join(map(repr, names[:20])) or "none"
            raise UsageError(f"no metric matches {pattern!r}; there are {known}")
        chosen += matches
    return list(dict.fromkeys(chosen))
