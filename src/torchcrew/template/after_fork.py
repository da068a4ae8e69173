"""Turn a fresh fork of the template into a process that a script cannot tell from a new one."""

import gc
import importlib
import os
import signal
import sys
import tempfile
from typing import NoReturn

import msgspec

from torchcrew.errors import UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import unpack
from torchcrew.rank import entry, script
from torchcrew.rank.monitor import Monitor
from torchcrew.system import processes
from torchcrew.template.late_variables import LateVariables
from torchcrew.template.preload import Loaded
from torchcrew.torch_private import forking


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
    if not spawn.fork or _shadows_a_preload(spawn, loaded):
        _exec_python(spawn, channel, dumps)
    processes.name_process(f"torchcrew-r{spawn.rank}")
    os.environ.clear()
    os.environ.update({**loaded.exported, **unpack(spawn.env)})
    _refresh_interpreter()
    _refresh_libraries(spawn.threads, loaded)
    monitor = Monitor(spawn, channel, dumps)

    def start_over(notice: m.Notice) -> NoReturn:
        monitor.stop(notice)
        os.chdir(spawn.cwd)
        _exec_python(spawn, channel, dumps)

    LateVariables(loaded, start_over, monitor.send).install()
    entry.run(spawn, monitor, forked=True)


def _shadows_a_preload(spawn: m.Spawn, loaded: Loaded) -> bool:
    """Whether the script has a module of its own by a name that the template has taken."""
    folder = script.first_import_folder(spawn.command)
    try:
        names = os.listdir(folder or ".")
    except OSError:
        return False
    return any(
        name.endswith(".py") or os.path.exists(os.path.join(folder, name, "__init__.py"))
        for name in names
        if name.removesuffix(".py") in loaded.top_level
    )


def _refresh_interpreter() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    old = sys.__stdin__
    assert old is not None
    # The template's has learnt that /dev/null can seek.
    stdin = open(0, encoding=old.encoding, errors=old.errors, newline="\n", closefd=False)  # noqa: SIM115
    stdin.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
    sys.stdin = sys.__stdin__ = stdin  # type: ignore[misc]
    tempfile.tempdir = None
    importlib.invalidate_caches()
    gc.enable()


def _refresh_libraries(threads: int, loaded: Loaded) -> None:
    import torch

    torch.default_generator.seed()  # torch.seed() would also fix the accelerators' seeds.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if threads > 1:  # The template imported everything for one thread.
        torch.set_num_threads(threads)
        loaded.thread_pools.limit(limits=threads)
    forking.forget_template_folder()


def _exec_python(spawn: m.Spawn, channel: int, dumps: int) -> NoReturn:
    for descriptor in (channel, dumps):
        os.set_inheritable(descriptor, True)
    order = msgspec.json.encode(msgspec.structs.replace(spawn, env={}, fork=False)).decode()
    flags = ("-u", *spawn.command.python_flags)
    _exec(processes.our_python("rank.entry", str(channel), str(dumps), order, flags=flags), spawn)


def _exec(argv: list[str], spawn: m.Spawn) -> NoReturn:
    try:
        processes.become(argv, unpack(spawn.env))
    except UsageError as error:
        os.write(2, os.fsencode(f"torchcrew: {error}\n"))
        os._exit(127)
