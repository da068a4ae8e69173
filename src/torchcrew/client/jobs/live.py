"""Find this user's live runs, for the commands that look at one from another terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from torchcrew.client.hub import HubLost, dial_socket, request
from torchcrew.client.jobs import job_file
from torchcrew.client.jobs.job import connection, load
from torchcrew.client.options.parser import Parser
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import HubChannel
from torchcrew.protocol.errors import VersionMismatch
from torchcrew.system.folders import checked_root, socket_path
from torchcrew.text import counted, some

_Live = tuple[m.Status, HubChannel]


def add_job_option(parser: Parser) -> None:
    parser.add_argument("--job", metavar="FILE", help=f"the job file ({job_file.DEFAULT_PATH})")


def add_run_choice(parser: Parser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run's name, if several are live")
    add_job_option(parser)


@contextmanager
def chosen_run(
    name: str | None, job_path: str | None, *, paused_first: bool = False
) -> Iterator[_Live]:
    with ExitStack() as stack:
        found: dict[str, _Live] = {}
        for channel in _channels(stack, job_path):
            with suppress(HubLost, VersionMismatch):
                status = request(channel, m.GetStatus(), m.Status, timeout=5)
                if status.state == "running":
                    found.setdefault(status.name, (status, channel))
        runs = list(found.values())
        if paused_first and not name:
            runs = [run for run in runs if run[0].paused] or runs
        yield _choose(runs, name)


def _channels(stack: ExitStack, job_path: str | None) -> Iterator[HubChannel]:
    if job_path:
        yield stack.enter_context(connection(load(job_path)))
        return
    for name in sorted(os.listdir(checked_root())):
        if channel := dial_socket(socket_path(name)):
            yield stack.enter_context(closing(channel))
    with suppress(TorchcrewError):  # This folder's job, whose hub may be on another host.
        yield stack.enter_context(connection(load(None)))


def _choose(runs: list[_Live], name: str | None) -> _Live:
    if not runs:
        raise TorchcrewError(
            f"no run of yours is live on {os.uname().nodename}. Run this where the launch runs, "
            "or in the folder of a served job"
        )
    matching = [run for run in runs if run[0].name.startswith(name or "")]
    if len(matching) == 1:
        return matching[0]
    rows = [
        f"{each.name}  {counted(each.world_size, 'rank')} on {some(each.hosts, 2)}  {each.command}"
        for each, _ in runs
    ]
    if name or not (sys.stdin.isatty() and sys.stderr.isatty()):
        problem = f"{name} does not name one live run" if name else "several runs are live"
        raise UsageError("\n  ".join([f"{problem}; add one of these names to the command:", *rows]))
    menu = "".join(f"{number}) {row}\n" for number, row in enumerate(rows, 1))
    print(f"{menu}Which run? ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline().strip()
    if answer.isdecimal() and 1 <= int(answer) <= len(runs):
        return runs[int(answer) - 1]
    return _choose(runs, answer or "nothing")
