"""torchcrew top: a live table of a run's ranks, and its straggler."""

import json
import os
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torchcrew.cli.run_choice import add_run_choice, chosen_run
from torchcrew.client.hub import request
from torchcrew.client.options.parser import Parser
from torchcrew.diagnosis.overview import Overview
from torchcrew.errors import TorchcrewError
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import HubChannel, readable
from torchcrew.protocol.errors import HubLost, HubSilent
from torchcrew.text import counted, some

_REFRESH_SECONDS = 1.0
_HEIGHT_OF_ONCE = 40


def top(argv: list[str]) -> int:
    parser = Parser("top", "Show each rank's speed, waiting and memory, and name a straggler.")
    add_run_choice(parser)
    parser.add_argument("--once", action="store_true", help="print the table once, and exit")
    parser.add_argument("--json", action="store_true", help="print one JSON object, and exit")
    args = parser.parse_args(argv)
    with chosen_run(args.run, args.job) as (status, channel):
        if sys.stdout.isatty() and not (args.once or args.json):
            _follow(status.command, channel)
        elif (overview := _ask(channel)) is None:
            raise TorchcrewError("the run has just ended")
        elif args.json:
            print(json.dumps(overview.as_json()))
        else:
            print("\n".join(_page(status.command, overview, _HEIGHT_OF_ONCE)))
    return 0


def _ask(channel: HubChannel) -> Overview | None:
    """None once the run has ended."""
    try:
        return request(channel, m.GetOverview(), m.RunOverview).overview
    except HubSilent:
        raise
    except HubLost:  # A launch's hub ends with its run.
        return None


def _page(command: str, overview: Overview, height: int) -> list[str]:
    hosts = dict.fromkeys(each.host for each in overview.ranks)
    where = f": {counted(len(overview.ranks), 'rank')} on {some(hosts)}" if hosts else ""
    return [f"{command}{where}", "", *overview.lines(height - 2)]


def _follow(command: str, channel: HubChannel) -> None:
    """Fill the terminal until the user leaves or the run ends. The last page stays on it."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console()
    page: list[str] = []
    overview: Overview | None = Overview()
    live = Live(console=console, screen=True, auto_refresh=False)
    with suppress(KeyboardInterrupt), _single_keys() as keyboard, live:
        while overview := _ask(channel):
            page = _page(command, overview, console.height - 2)
            text = Text("\n".join([*page, "", "q quits"]), no_wrap=True, overflow="ellipsis")
            text.highlight_regex(r"(?m)^ *rank  host.*", "reverse")
            text.highlight_regex(r"(?m)^q quits", "dim")
            if overview.straggler:
                rank = overview.straggler.rank
                text.highlight_regex(rf"(?m)^(Straggler:| *{rank}  ).*", "bold red")
            live.update(text, refresh=True)
            if not keyboard:
                time.sleep(_REFRESH_SECONDS)
            elif readable([0], _REFRESH_SECONDS) and os.read(0, 64) in (b"q", b"Q", b"\x04", b""):
                break
    print("\n".join(page if overview else [*page, "", "The run has ended."]))


@contextmanager
def _single_keys() -> Iterator[bool]:
    """Whether there is a keyboard. If so, its keys arrive at once and are not shown."""
    if not sys.stdin.isatty():
        yield False
        return
    before = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield True
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, before)
