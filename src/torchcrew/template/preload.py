"""The template's imports, and what it must know about them to fork safely."""

import importlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import unpack
from torchcrew.rank.imported import note_preloaded
from torchcrew.rank.shutdown import skip_earlier_exit_handlers
from torchcrew.system.import_progress import ImportProgress
from torchcrew.template import exit_functions, side_effects
from torchcrew.template.heap import fill_gaps
from torchcrew.template.hooks import BOOTSTRAP, as_importlib, replaced
from torchcrew.template.journal import Journal
from torchcrew.template.notes import namespace
from torchcrew.template.shortcuts import Results, taking_shortcuts
from torchcrew.text import how_it_ended, printable
from torchcrew.torch_private import forking

# What nearly every run imports sooner or later. A rank that needs one that fails sees its error.
EXTRAS = (
    *forking.LAZY_MODULES,
    "torchcrew.rank.call",
    "torchcrew.runtime.rank_zero",
    "torchcrew.runtime.lifecycle",
    "torchcrew.models.wrap",
)
# With this, a package that asks whether CUDA is available does not spoil it for the forks.
CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_Around = Callable[[ModuleSpec], AbstractContextManager[None]]


class Loaded:
    """What the template has imported, and what its imports did."""

    def __init__(self, progress: ImportProgress) -> None:
        self.progress = progress
        self.on_obstacle: Callable[[str, str], None] = lambda module, reason: None
        self.journal = Journal({}, lambda module, reason: self.on_obstacle(module, reason))
        self.thread_pools: Any = None
        self.unforkable = ""
        self.files: dict[str, int] = {}  # Modification times, of what was imported for scripts.
        self.has_served = self.has_guessed = False
        self.obstacle = ""  # To forking, as the last run met it.
        self.functions: side_effects.Functions | None = None  # As they were before a batch.
        self.mapped: set[bytes] = set()  # Likewise, the shared memory.
        self._results: Results | None = None
        self._blank_modules: list[ModuleType] = []
        self._targets: set[str] = set()
        self._site_folders: dict[str, int] = {}

    def has(self, target: str) -> bool:
        """Whether an import of this module, or attribute of one, would do nothing."""
        hidden = self.journal.hidden.modules if self.journal.hidden else {}
        if target in hidden or target in sys.modules or target in self._targets:
            return True
        parent, _, attribute = target.rpartition(".")
        return attribute in namespace(hidden.get(parent, sys.modules.get(parent)))

    @contextmanager
    def importing(self, target: str, around: _Around = lambda _: nullcontext()) -> Iterator[None]:
        """The block imports `target`. Each module that it needs is executed inside `around`."""
        stack = [target]

        @as_importlib
        def load(spec: ModuleSpec) -> object:
            stack.append(spec.name)
            self.progress.write(target, spec.name)
            try:
                with around(spec):
                    module = journals_load(spec)
                on_module(spec.name)
                return module
            finally:
                stack.pop()
                self.progress.write(target, stack[-1])

        self._targets.add(target)
        self.progress.write(target, target)
        self._results = self._results or Results()
        with taking_shortcuts(self._results) as on_module, self.journal.recording(target):
            journals_load = BOOTSTRAP._load_unlocked
            with (
                replaced(BOOTSTRAP, "_load_unlocked", load),
                replaced(BOOTSTRAP, "_new_module", self._make_module),
            ):
                yield

    def _make_module(self, name: str) -> ModuleType:
        """Modules are made side by side, since a rank copies the page of each that it imports."""
        if not self._blank_modules:
            self._blank_modules = [ModuleType.__new__(ModuleType) for _ in range(1000)]
        module = self._blank_modules.pop()
        module.__init__(name)  # type: ignore[misc]
        return module

    def note_file(self, spec: ModuleSpec) -> None:
        if spec.has_location and spec.origin:
            self.files[spec.origin] = _modified(spec.origin)

    def is_edited(self) -> bool:
        return any(_modified(path) != stamp for path, stamp in self.files.items())

    def settle(self) -> None:
        """Get ready to fork, after some imports."""
        from threadpoolctl import ThreadpoolController

        if self._results:
            self._results.save()
        self._results = None
        self.functions, is_first = None, self.thread_pools is None
        forking.keep_operators_at_exit()
        if folder := forking.remove_generated_folder():
            self.journal.take_off_path(folder)
        self.thread_pools = ThreadpoolController()
        folders = (path for path in sys.path if path.endswith("-packages") and os.path.isdir(path))
        self._site_folders = {folder: _modified(folder) for folder in folders}
        note_preloaded(by_default=is_first)
        self.journal.hide()
        fill_gaps()

    def summary(self) -> m.TemplateReady:
        return m.TemplateReady(
            variables=self.journal.variables(),
            site_folders=self._site_folders,
            unforkable=self.unforkable,
        )


def _modified(path: str) -> int:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0


def load(loaded: Loaded, packages: list[str]) -> m.TemplateReady:
    """Import torch, and the compiler if that is among the `packages`."""
    if not packages:
        return m.TemplateReady()
    os.environ.setdefault(CUDA_CHECK, "1")
    exit_functions.mark()
    try:
        with loaded.importing("torch"):
            importlib.import_module("torch")
    except Exception as error:  # noqa: BLE001 - Whatever it raises is reported to the user.
        return m.TemplateReady(error=f"cannot preload torch: {last_line(error)}")
    skip_earlier_exit_handlers()
    for name in (forking.COMPILER, *EXTRAS) if forking.COMPILER in packages else ():
        with loaded.importing(name), suppress(Exception, SystemExit):
            importlib.import_module(name)
    if threading.active_count() > 1:
        loaded.unforkable = "a thread was started with torch or with Python"
    elif side_effects.has_started_accelerator() or side_effects.holds_driver():
        loaded.unforkable = "the accelerator was started with torch or with Python"
    loaded.settle()
    return loaded.summary()


def last_line(error: BaseException) -> str:
    return printable(traceback.format_exception_only(error)[-1].strip())


def count_devices(env: dict[str, bytes], loaded: Loaded) -> m.Devices:
    """Asked in a throwaway child, because asking can spoil the accelerator for later forks."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.environ.clear()
            os.environ.update(unpack(env))
            os.write(writer, _count(loaded).encode())
            os._exit(0)
        except BaseException as error:  # noqa: BLE001 - This is the edge of the process.
            os.write(writer, last_line(error).encode())
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader) as answer:
        text = answer.read()
    if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        return m.Devices(error=f"raised {text}" if text else how_it_ended(status))
    kind, _, count = text.partition(" ")
    return m.Devices(kind, int(count or 0))


def _count(loaded: Loaded) -> str:
    try:
        with nullcontext() if loaded.has("torch") else loaded.importing("torch"):
            import torch
    except ModuleNotFoundError:  # A program may need none.
        return ""
    counts = (f"{kind} {getattr(torch, kind).device_count()}" for kind in ("cuda", "xpu"))
    return next((each for each in counts if not each.endswith(" 0")), "")
