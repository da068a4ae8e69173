"""Run the user's command as `python` would, and tell the agent how it ended."""

import builtins
import os
import runpy
import sys
import time
import traceback
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import NoReturn

import msgspec

from torchcrew.diagnosis.blame import Kind, kind_of
from torchcrew.diagnosis.observations import Ending
from torchcrew.diagnosis.sources import printable
from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import Command
from torchcrew.rank import bytecode, shutdown, stacks, torch_internals
from torchcrew.rank.monitor import Probe
from torchcrew.runtime import activity

_template_main = sys.modules["__main__"]  # Its frames are still running, beneath the script's.


def main() -> NoReturn:
    """Where a rank that was not forked begins."""
    channel, dumps, order = sys.argv[1:]
    spawn = msgspec.json.decode(order, type=m.Spawn)
    run(spawn, Probe(spawn, int(channel), int(dumps)), forked=False)


def run(spawn: m.Spawn, probe: Probe, *, forked: bool) -> NoReturn:
    bytecode.distrust_recent_caches()
    torch_internals.adjust_when_imported(probe)
    probe.start()
    failure: BaseException | None = None
    try:
        _execute(spawn, probe)
    except BaseException as error:  # noqa: BLE001 - This is the edge of the process.
        failure = error
    status = _report(failure, spawn, probe)
    shutdown.leave(status, probe, quickly=forked)


def first_import_folder(command: Command) -> str:
    if command.kind == "script":
        return os.path.dirname(os.path.realpath(command.target))
    return os.getcwd() if command.kind == "module" else ""


def new_main(name: str = "__main__") -> ModuleType:
    """A real, permanent __main__, which pickle and multiprocessing can find later."""
    module = ModuleType(name)
    vars(module).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = module
    if "__mp_main__" in sys.modules or name != "__main__":
        sys.modules["__mp_main__"] = module
    return module


def run_file(path: str, module: ModuleType) -> None:
    loader = SourceFileLoader(module.__name__, path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))


def _execute(spawn: m.Spawn, probe: Probe) -> None:
    command = spawn.command
    if command.kind == "call":
        from torchcrew.rank import call

        call.run(spawn, probe)
        return
    module = new_main()
    sys.argv = [*(command.switch() or [command.target]), *command.args]
    sys.orig_argv = command.words()
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path.insert(0, first_import_folder(command))
    if command.kind == "script":
        run_file(os.path.join(os.getcwd(), command.target), module)
    elif command.kind == "module":
        runpy._run_module_as_main(command.target)  # type: ignore[attr-defined]  # As python -m does.
    else:
        exec(compile(command.target, "<string>", "exec", dont_inherit=True), vars(module))


def _report(failure: BaseException | None, spawn: m.Spawn, probe: Probe) -> int:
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
    if not probe.is_ours():  # A child that the script forked has run to the script's end.
        if news.raised or news.exit_message:
            print(news.raised.text if news.raised else news.exit_message, file=sys.stderr)
        return news.status
    if failure is not None and news.raised:
        _call_own_excepthook(failure)
        guilty = kind_of(Ending(rank=0, host="", raised=news.raised)) is Kind.FAILED
        if spawn.post_mortem and guilty and isinstance(failure, Exception):
            from torchcrew.rank.debugger import post_mortem

            post_mortem(failure, probe)
    probe.send(news)
    return news.status


def _call_own_excepthook(error: BaseException) -> None:
    """The report shows the traceback once for all ranks, so Python's own hook is left out."""
    if torch_internals.beneath_rank_prefix(sys.excepthook) is not sys.__excepthook__:
        try:
            sys.excepthook(type(error), error, error.__traceback__)
        except BaseException:  # noqa: BLE001 - As the interpreter does.
            traceback.print_exc()
