"""Turn a fresh fork of the template into a process that a script cannot tell from a new one."""

import gc
import os
import signal
import sys
import tempfile
import time
from functools import partial
from typing import Any, NoReturn

import msgspec

from torchcrew.errors import UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import unpack
from torchcrew.rank import entry, script
from torchcrew.rank.monitor import Monitor
from torchcrew.rank.shutdown import Inherited
from torchcrew.system import processes
from torchcrew.template import exit_functions
from torchcrew.template.hidden import Hidden
from torchcrew.template.late_variables import LateChanges, foreseen_obstacle
from torchcrew.template.preload import Loaded
from torchcrew.torch_private import c10d_hooks, forking

_kept: list[Loaded] = []  # To free the template's notes at exit, a rank would copy their pages.


def start_rank(spawn: m.Spawn, descriptors: list[int], loaded: Loaded) -> NoReturn:
    *standard, channel, dumps = descriptors
    for target, source in enumerate(standard):
        os.dup2(source, target)
        os.close(source)
    os.chdir(spawn.cwd)
    os.umask(spawn.umask)
    if spawn.command.kind == "program":
        os.close(channel)
        os.close(dumps)
        _exec([spawn.command.target, *spawn.command.args], spawn)
    hidden = loaded.journal.hidden
    if not (spawn.fork and hidden):
        _exec_python(spawn, channel, dumps)
    monitor = Monitor(spawn, channel, dumps)
    folders = (script.first_import_folder(spawn.command), *spawn.import_folders)
    if cause := foreseen_obstacle(spawn, hidden, folders):
        monitor.send(m.Notice(NoticeCode.FORK_OBSTACLE, {"cause": cause}))
        _exec_python(spawn, channel, dumps)
    _kept.append(loaded)
    processes.name_process(f"torchcrew-r{spawn.rank}")
    os.environ.clear()
    os.environ.update(unpack(spawn.env))
    _refresh_interpreter()
    _refresh_libraries(spawn, hidden, loaded)
    late = LateChanges(
        hidden, {**os.environ, **spawn.early_variables}, monitor.send, partial(entry.stop, monitor)
    )
    hidden.enter_rank(late.admit, c10d_hooks.notice_imports)
    from_start = set(sys.modules)

    def inherited() -> Inherited:
        monitor.send(m.Changed(variables=late.changed()))
        return Inherited(
            from_start | hidden.shown, hidden.finalizable(), exit_functions.any_added()
        )

    entry.run(spawn, monitor, inherited)


def _refresh_interpreter() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    old = sys.__stdin__
    assert old is not None
    # The template's has learnt that /dev/null can seek.
    stdin = open(0, encoding=old.encoding, errors=old.errors, newline="\n", closefd=False)  # noqa: SIM115
    stdin.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
    sys.stdin = sys.__stdin__ = stdin  # type: ignore[misc]
    tempfile.tempdir = None
    exit_functions.skip_since_mark()
    # The template itself uses these two, so they are not renewed with the hidden modules.
    if process := sys.modules.get("multiprocessing.process"):
        vars(process)["ORIGINAL_DIR"] = os.getcwd()
        process.current_process().authkey = os.urandom(32)
    if logging := sys.modules.get("logging"):
        start = time.time_ns() if sys.version_info >= (3, 13) else time.time()
        vars(logging)["_startTime"] = start
    gc.enable()


def _refresh_libraries(spawn: m.Spawn, hidden: Hidden, loaded: Loaded) -> None:
    modules: dict[str, Any] = hidden.modules
    for reseed in hidden.notes.reseeders:
        reseed()
    torch = modules["torch"]
    torch.default_generator.seed()  # torch.seed() would also fix the accelerators' seeds.
    # The template imported everything for one thread, or for the script's own count.
    if spawn.threads > 1 and "OMP_NUM_THREADS" not in spawn.early_variables:
        torch.set_num_threads(spawn.threads)
        loaded.thread_pools.limit(limits=spawn.threads)
    forking.forget_template_folder(modules)


def _exec_python(spawn: m.Spawn, channel: int, dumps: int) -> NoReturn:
    for descriptor in (channel, dumps):
        os.set_inheritable(descriptor, True)
    # Other users can read a command line.
    bare = msgspec.structs.replace(spawn, env={}, early_variables={}, changing={}, set_below={})
    order = msgspec.json.encode(bare).decode()
    flags = ("-u", *spawn.command.python_flags)
    _exec(processes.our_python("rank.entry", str(channel), str(dumps), order, flags=flags), spawn)


def _exec(argv: list[str], spawn: m.Spawn) -> NoReturn:
    try:
        processes.become(argv, unpack(spawn.env))
    except UsageError as error:
        os.write(2, os.fsencode(f"torchcrew: {error}\n"))
        os._exit(127)
