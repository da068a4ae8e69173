"""A rank from start to end: watch it, run the user's command, and tell the agent how it ended."""

import functools
import os
import sys
import time
import traceback
from typing import NoReturn

import msgspec

from torchcrew.diagnosis.sources import printable
from torchcrew.protocol import messages as m
from torchcrew.rank import script, shutdown, stacks
from torchcrew.rank.monitor import Monitor
from torchcrew.runtime import activity
from torchcrew.text import say
from torchcrew.torch_private import c10d_hooks


def main() -> NoReturn:
    """Where a rank that was not forked begins."""
    channel, dumps, order = sys.argv[1:]
    spawn = msgspec.json.decode(order, type=m.Spawn)
    run(spawn, Monitor(spawn, int(channel), int(dumps)), forked=False)


def run(spawn: m.Spawn, monitor: Monitor, *, forked: bool) -> NoReturn:
    if spawn.repeated:
        script.distrust_recent_caches()
    activity.launch = activity.LaunchInfo(
        dict(os.environ), frozenset(sys.modules), spawn.post_mortem
    )
    c10d_hooks.install(activity.lift_timeout, monitor.on_group)
    sys.breakpointhook = functools.partial(_on_breakpoint, monitor)
    monitor.start()
    failure: BaseException | None = None
    try:
        if spawn.command.kind == "call":
            from torchcrew.rank import call

            call.run(spawn, monitor)
        else:
            script.run(spawn.command)
    except BaseException as error:  # noqa: BLE001 - This is the edge of the process.
        failure = error
    status = _report(failure, spawn, monitor)
    shutdown.end_process(status, monitor, quickly=forked)


def _on_breakpoint(monitor: Monitor, /, *args: object, **options: object) -> None:
    if os.environ.get("PYTHONBREAKPOINT"):
        sys.__breakpointhook__(*args, **options)
    elif monitor.is_ours():
        from torchcrew.rank.debugger import pause

        pause(sys._getframe(1), monitor)
    else:
        say(
            "breakpoint() is skipped in a rank's child process; "
            "to debug a dataset, set num_workers=0"
        )


def _report(failure: BaseException | None, spawn: m.Spawn, monitor: Monitor) -> int:
    """Returns the exit status, or minus the signal to die of."""
    news = m.Exiting(time.time(), 0, preempted=bool(activity.stop_signal))
    if failure is not None:
        news.stack = stacks.of_traceback(failure, spawn.cwd)
    if isinstance(failure, SystemExit):
        if isinstance(failure.code, int):
            news.status = failure.code & 0xFF
        elif failure.code is not None:
            news.status, news.exit_message = 1, printable(str(failure.code))
        if news.status and (caught := stacks.caught_before(failure)):
            news.caught = stacks.describe(caught, spawn.cwd)
    elif failure is not None:
        news.status = -2 if isinstance(failure, KeyboardInterrupt) else 1
        news.raised = stacks.describe(failure, spawn.cwd)
    if not monitor.is_ours():  # A child that the script forked has run to the script's end.
        if news.raised or news.exit_message:
            print(news.raised.text if news.raised else news.exit_message, file=sys.stderr)
        return news.status
    if failure is not None and news.raised:
        _call_own_excepthook(failure)
        own = not news.raised.category.is_communication
        if spawn.post_mortem and own and isinstance(failure, Exception):
            from torchcrew.rank.debugger import post_mortem

            post_mortem(failure, monitor)
    monitor.send(news)
    return news.status


def _call_own_excepthook(error: BaseException) -> None:
    """The report shows the traceback once for all ranks, so Python's own hook is left out."""
    if c10d_hooks.beneath_rank_prefix(sys.excepthook) is not sys.__excepthook__:
        try:
            sys.excepthook(type(error), error, error.__traceback__)
        except BaseException:  # noqa: BLE001 - As the interpreter does.
            traceback.print_exc()
