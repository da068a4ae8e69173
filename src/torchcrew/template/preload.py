"""The template's imports, and what it must know about them to fork safely."""

import importlib
import importlib.util
import os
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

from torchcrew.diagnosis.sources import is_installed
from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import unpack
from torchcrew.rank.shutdown import skip_earlier_exit_handlers
from torchcrew.template.journal import Journal
from torchcrew.torch_private import forking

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
        self.journal = Journal({}, lambda module, reason: None)
        self.thread_pools: Any = None


def load(packages: list[str]) -> Loaded:
    loaded = Loaded()
    if not packages:
        return loaded
    # With this, a package that asks whether CUDA is available does not spoil it for the forks.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    for package in packages:
        with loaded.journal.recording(package):
            error = _import(package)
        if error and package != forking.COMPILER:
            loaded.summary = m.TemplateReady(error=error)
            return loaded
        if package == "torch":
            skip_earlier_exit_handlers()
    for extra in _EXTRAS:
        with loaded.journal.recording(extra), suppress(Exception, SystemExit):
            importlib.import_module(extra)
    forking.keep_operators_at_exit()
    from threadpoolctl import ThreadpoolController

    loaded.thread_pools = ThreadpoolController()
    loaded.summary = m.TemplateReady(
        variables=loaded.journal.variables(), site_folders=_site_folders(), unforkable=_unforkable()
    )
    loaded.journal.hide()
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
