"""A rank from start to end: watch it, run the user's command, and tell the agent how it ended."""

import functools
import os
import signal
import sys
import time
import traceback
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from torchcrew.diagnosis.observations import RankExit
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
    ending = _describe_exit(failure, spawn)
    if not monitor.is_ours():  # A child that the script forked has run to the script's end.
        if ending.printed:
            print(ending.printed, file=sys.stderr)
        return ending.status or 0
    if failure is not None and ending.raised:
        _call_own_excepthook(failure)
        own = not ending.raised.category.is_communication
        if spawn.post_mortem and own and isinstance(failure, Exception):
            from torchcrew.rank.debugger import post_mortem

            post_mortem(failure, monitor)
    monitor.send(m.Exiting(ending))
    return ending.status or 0


def _describe_exit(failure: BaseException | None, spawn: m.Spawn) -> RankExit:
    preempted = bool(activity.stop_signal)
    ending = RankExit(rank=spawn.rank, host="", time=time.time(), status=0, preempted=preempted)
    if failure is None:
        return ending
    ending = replace(ending, stack=stacks.of_traceback(failure, spawn.cwd))
    if not isinstance(failure, SystemExit):
        status = -signal.SIGINT if isinstance(failure, KeyboardInterrupt) else 1
        return replace(ending, status=status, raised=stacks.describe(failure, spawn.cwd))
    if isinstance(failure.code, int):
        ending = replace(ending, status=failure.code & 0xFF)
    elif failure.code is not None:
        ending = replace(ending, status=1, exit_message=printable(str(failure.code)))
    caught = stacks.caught_before(failure) if ending.status else None
    return replace(ending, caught=stacks.describe(caught, spawn.cwd)) if caught else ending


def _call_own_excepthook(error: BaseException) -> None:
    """The report shows the traceback once for all ranks, so Python's own hook is left out."""
    if c10d_hooks.beneath_rank_prefix(sys.excepthook) is not sys.__excepthook__:
        try:
            sys.excepthook(type(error), error, error.__traceback__)
        except BaseException:  # noqa: BLE001 - As the interpreter does.
            traceback.print_exc()
