"""The template's imports, and what it must know about them to fork safely."""

import gc
import importlib
import importlib.util
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torchcrew.diagnosis.sources import is_installed
from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import unpack
from torchcrew.torch_private import forking

_UNSHADOWED = {"__main__", "os", "site", "torchcrew", *sys.builtin_module_names}
# What nearly every run imports sooner or later. A rank that needs one that fails sees its error.
_EXTRAS = (
    *forking.LAZY_MODULES,
    "torchcrew.rank.call",
    "torchcrew.runtime.rank_zero",
    "torchcrew.runtime.lifecycle",
    "torchcrew.models.wrap",
)
_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dri/")


class Loaded:
    """What the template has imported, and what its imports did."""

    def __init__(self) -> None:
        self.summary = m.TemplateReady()
        self.readers: dict[str, str] = {}  # The package that read each variable at its import.
        self.exported: dict[str, str] = {}  # What the imports put in the environment.
        self.packages: list[str] = []
        self.top_level: frozenset[str] = frozenset()  # Names that a script's folder could shadow.
        self.thread_pools: Any = None


def load(packages: list[str]) -> Loaded:
    loaded = Loaded()
    loaded.packages = packages
    if not packages:
        return loaded
    # With this, a package that asks whether CUDA is available does not spoil it for the forks.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    before = dict(os.environ)
    for package in packages:
        with _recording(loaded.readers, package):
            if (error := _import(package)) and package != forking.COMPILER:
                loaded.summary = m.TemplateReady(error=error)
                return loaded
    loaded.exported = {name: value for name, value in os.environ.items() if name not in before}
    loaded.exported.pop("TORCHINDUCTOR_CACHE_DIR", None)  # torch sets it again when it needs it.
    for extra in _EXTRAS:
        with suppress(Exception, SystemExit):
            importlib.import_module(extra)
    forking.keep_operators_at_exit()
    from threadpoolctl import ThreadpoolController

    loaded.thread_pools = ThreadpoolController()
    loaded.top_level = frozenset(name.partition(".")[0] for name in sys.modules) - _UNSHADOWED
    loaded.summary = m.TemplateReady(
        variables=list(loaded.readers), site_folders=_site_folders(), unforkable=_unforkable()
    )
    gc.freeze()  # The collector would otherwise touch, and so copy, every shared page.
    return loaded


def _import(package: str) -> str:
    root = package.partition(".")[0]
    try:
        spec = importlib.util.find_spec(root)
        if spec is None:
            return f"cannot preload {package}: it is not installed for {sys.executable}"
        where = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        if root != "torch" and os.path.isabs(where) and not is_installed(where):
            return (
                f"cannot preload {package}: {where} is not in site-packages, and edits to it "
                "would go unnoticed. Preload only the heavy packages that it imports"
            )
        importlib.import_module(package)
    except Exception as error:  # noqa: BLE001 - Whatever it raises is reported to the user.
        return f"cannot preload {package}: {traceback.format_exception_only(error)[-1].strip()}"
    return ""


@contextmanager
def _recording(readers: dict[str, str], package: str) -> Iterator[None]:
    """Note the variables that are looked up by name. Copies of the whole do not count."""
    environ: Any = type(os.environ)

    def spy(method: Any) -> Any:
        def lookup(self: object, key: object, *args: object, **options: object) -> object:
            if isinstance(key, str):
                readers.setdefault(key, package)
            return method(self, key, *args, **options)

        return lookup

    environ.get, environ.__contains__ = spy(environ.get), spy(environ.__contains__)
    try:
        yield
    finally:
        del environ.get, environ.__contains__


def _site_folders() -> dict[str, int]:
    folders = [path for path in sys.path if path.endswith("-packages") and os.path.isdir(path)]
    return {folder: os.stat(folder).st_mtime_ns for folder in folders}


def _unforkable() -> str:
    import torch

    if threading.active_count() > 1:
        return "a preloaded package started a thread"
    opened = []
    with suppress(OSError):
        opened = [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
    started = torch.cuda.is_initialized() or torch.xpu.is_initialized()
    if started or any(path.startswith(_DRIVER_FILES) for path in opened):
        return "a preloaded package initialised the accelerator"
    return ""


def count_devices(env: dict[str, bytes]) -> m.Devices:
    """Asked in a throwaway child, because asking can spoil the accelerator for later forks."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.environ.clear()
            os.environ.update(unpack(env))
            import torch

            for kind in ("cuda", "xpu"):
                if count := getattr(torch, kind).device_count():
                    os.write(writer, f"{kind} {count}".encode())
                    break
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        kind, _, count = answer.read().partition(" ")
    os.waitpid(pid, 0)
    return m.Devices(kind, int(count or 0))
