"""A rank from start to end: run the user's command, tell the agent how it ended, and exit."""

import atexit
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from torchcrew.diagnosis.observations import RankExit
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.rank import imported, script, shutdown, stacks
from torchcrew.rank.direct import host_privately
from torchcrew.rank.monitor import Monitor
from torchcrew.runtime import activity
from torchcrew.schedulers.allocation import in_batch_job
from torchcrew.system.processes import FORWARDED, await_gloo_threads
from torchcrew.system.signals import ignore_quietly
from torchcrew.text import printable, say
from torchcrew.torch_private import c10d_hooks, recorder
from torchcrew.torch_private.used_devices import used_devices

_GetInherited = Callable[[], shutdown.Inherited]
# NCCL's own threads may still be sending what a finished kernel has handed them.
_SENDING_SECONDS = 0.25


def main() -> NoReturn:
    """Where a rank that was not forked begins."""
    channel, dumps, order = sys.argv[1:]
    spawn = msgspec.json.decode(order, type=m.Spawn)
    run(spawn, Monitor(spawn, int(channel), int(dumps)))


def run(spawn: m.Spawn, monitor: Monitor, inherited: _GetInherited | None = None) -> NoReturn:
    """A fork gives `inherited`, which is called at its exit."""
    if spawn.repeated:
        script.distrust_recent_caches()
    activity.launch = activity.LaunchInfo(
        dict(os.environ),
        imported.preloaded_names or frozenset(sys.modules),
        spawn.post_mortem,
        monitor.send,
        spawn.exit_timeout,
    )
    if in_batch_job(os.environ):  # The scheduler may send its warning to every process.
        ignore_quietly(FORWARDED)
    if "TORCHCREW_SNAPSHOT_COPY" in os.environ:
        from torchcrew.system.working_copy import act_on_originals

        act_on_originals()
    c10d_hooks.install(activity.lift_timeout, monitor.on_group, host_privately)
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
    status = activity.exit_status = _report(failure, spawn, monitor)
    del failure  # With it go the script's frames, unless sys.last_value holds them.
    _end_process(status, monitor, inherited)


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
    # Not for a mere status: after a stopping signal, rank 0 may save while the others exit with 1.
    activity.cut_short |= ending.error is not None
    if failure is not None and ending.raised:
        sys.last_value = failure  # As the interpreter does, for atexit's functions.
        _call_own_excepthook(failure)
        own = not ending.raised.category.is_communication
        if spawn.post_mortem and own and isinstance(failure, Exception):
            from torchcrew.rank.debugger import post_mortem

            post_mortem(failure, monitor)
    monitor.send(m.Exiting(ending))
    if ending.error or (ending.status and not activity.stop_signal):
        monitor.send(m.Autosaving(spawn.rank, activity.saver_seconds()))
        activity.save_at_failure()
    return ending.status or 0


def _describe_exit(failure: BaseException | None, spawn: m.Spawn) -> RankExit:
    number = activity.stop_signal
    ending = RankExit(rank=spawn.rank, host="", time=time.time(), status=0)
    ending = replace(ending, preempted=bool(number), stop_signal=number)
    as_agreed = number and isinstance(failure, SystemExit) and failure.code == 128 + number
    if failure is None or as_agreed:  # That is no failure, and the hub gives the run its status.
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


def stop(monitor: Monitor, reason: str) -> NoReturn:
    """End the rank here, where no `except` of the script can prevent it."""
    if not monitor.is_ours():
        say(reason)
    monitor.send(m.Exiting(_describe_exit(SystemExit(reason), monitor.spawn)))
    os._exit(1)


def _end_process(status: int, monitor: Monitor, inherited: _GetInherited | None) -> NoReturn:
    """Exit with `status`, or die of the signal that a negative one names."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except BaseException:  # noqa: BLE001 - As the interpreter does, it reports and goes on.
        traceback.print_exc()
    atexit._run_exitfuncs()
    stuck = monitor.is_ours() and not _finish_device_work(monitor)
    forked = inherited() if inherited else None
    monitor.stop()
    await_gloo_threads()
    # The interpreter's exit could wait for the device, and only a failed rank is killed in the end.
    if stuck and (forked or status <= 0):
        shutdown.exit_without_freeing(status, forked)
    wait = monitor.spawn.exit_timeout if monitor.is_ours() else 0
    shutdown.exit_interpreter(status, forked, wait=wait)


def _finish_device_work(monitor: Monitor) -> bool:
    """Wait for the work queued on the devices in use. Returns False if it may not have finished.

    The CPU runs ahead of them, and the other ranks need this one's part in the last collectives.
    """
    if not (devices := used_devices()):
        return True
    if activity.cut_short:  # Its queued work may wait for ranks that will never come.
        return False

    def synchronize() -> None:
        torch = sys.modules["torch"]
        for device in devices:
            torch.accelerator.synchronize(None if device == "mps" else device)
        if recorder.group_ranks():
            time.sleep(_SENDING_SECONDS)

    # A thread, since the wait has no timeout of its own. It prints a device's error, if any.
    waiter = threading.Thread(target=synchronize, name="torchcrew-exit", daemon=True)
    seconds = max(monitor.spawn.exit_timeout, 2 * _SENDING_SECONDS)
    with suppress(KeyboardInterrupt):
        waiter.start()
        activity.join(waiter, seconds)
        if waiter.is_alive() and not activity.cut_short:
            rank = monitor.spawn.rank
            monitor.send(m.Notice(NoticeCode.DEVICE_WORK_DROPPED, {"rank": rank, "limit": seconds}))
    return not waiter.is_alive()
