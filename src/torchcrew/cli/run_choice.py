"""Which live run a command means: the one that is named, the only one, or the user's choice."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from msgspec.structs import replace

from torchcrew.cli.job import add_job_option
from torchcrew.client.hub import dial_socket, request
from torchcrew.client.jobs import runs as known_runs
from torchcrew.client.jobs.job import connection, load
from torchcrew.client.options.parser import Parser
from torchcrew.cluster.hosts import is_this_host
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import HubChannel
from torchcrew.protocol.errors import HubLost, VersionMismatch
from torchcrew.system.folders import checked_root, socket_path
from torchcrew.text import counted, some

_Live = tuple[m.HubStatus, HubChannel]


def add_run_choice(parser: Parser) -> None:
    parser.add_argument("run", nargs="?", metavar="ID", help="a run's id, if several are live")
    add_job_option(parser)


@contextmanager
def chosen_run(
    name: str | None, job_path: str | None, *, paused_first: bool = False
) -> Iterator[_Live]:
    if name and not job_path and (run := known_runs.recorded(name)):
        with known_runs.connection(run) as live:
            yield live
        return
    with ExitStack() as stack:
        found: dict[str, _Live] = {}
        for channel in _channels(stack, job_path):
            with suppress(HubLost, VersionMismatch):
                status = request(channel, m.GetStatus(), m.HubStatus, timeout=5)
                if status.state == "running":
                    found.setdefault(status.name, (status, channel))
        runs = list(found.values())
        if not (runs or name or job_path):
            runs = _on_other_hosts(stack)
        if paused_first and not name:
            runs = [run for run in runs if run[0].paused] or runs
        yield _choose(runs, name)


def _on_other_hosts(stack: ExitStack) -> list[_Live]:
    """Such as those of batch jobs, whose records a shared home folder shows."""
    found = []
    for run in known_runs.all_runs():
        if run.state == "running" and run.record.hub and not is_this_host(run.record.hub.host):
            with suppress(TorchcrewError):
                status, channel = stack.enter_context(known_runs.connection(run))
                found.append((replace(status, name=run.record.id), channel))
    return found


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
            "or in the folder of a served job, or give an id from torchcrew runs"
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
