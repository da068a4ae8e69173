"""Run the user's code as `python` would."""

import builtins
import os
import runpy
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from types import CodeType, ModuleType

from torchcrew.protocol.spec import Command
from torchcrew.system.installed import is_installed

_CLOCK_TICK_NS = 20_000_000
_template_main = sys.modules["__main__"]  # Its frames are still running, beneath the script's.


def run(command: Command) -> None:
    """Run a script, a module or a line of code."""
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


def distrust_recent_caches() -> None:
    """From now on, discard a .pyc file of the user's that may be older than its source.

    Python trusts one whose source has the same size and the same time in whole seconds. Re-runs
    are fast enough to fall inside one second.
    """
    get_code = SourceFileLoader.get_code

    def get_fresh_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        if not is_installed(self.path):
            with suppress(OSError, NotImplementedError):
                cache = cache_from_source(self.path)
                if os.stat(cache).st_mtime_ns <= os.stat(self.path).st_ctime_ns + _CLOCK_TICK_NS:
                    os.unlink(cache)
        return get_code(self, fullname)

    SourceFileLoader.get_code = get_fresh_code  # type: ignore[method-assign,assignment]
