"""The program that gathers one host's facts. It runs as a rank, and works where torch does not."""

import glob
import importlib.metadata
import os
import platform
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from torchcrew.checks import facts
from torchcrew.checks.facts import HostFacts, HostQuery, Interface, TorchFacts
from torchcrew.cluster.device_choice import BACKENDS
from torchcrew.cluster.environment import DEVICE_MASKS
from torchcrew.system.network import interface_towards, resolve
from torchcrew.system.processes import our_python
from torchcrew.system.resources import affinity, usable_cpus
from torchcrew.text import how_it_ended, printable
from torchcrew.torch_private import features

TRACKERS = ("wandb", "tensorboard", "mlflow")
_TORCH_SECONDS = 180
_BUILDS = {"hip": "ROCm", "cuda": "CUDA", "xpu": "XPU"}
_GPU_FILES = {"NVIDIA": "dev/nvidia[0-9]*", "AMD": "dev/kfd"}


def main() -> None:
    """Print the facts that the argument, a HostQuery, asks for. Without one, print only torch's."""
    signal.alarm(_TORCH_SECONDS + 60)  # A driver or a file system may never answer.
    if sys.argv[1:]:
        found = probe(msgspec.json.decode(sys.argv[1], type=HostQuery))
        found.name = os.environ["GROUP_RANK"]  # The client knows the names.
        facts.send(found)
    else:
        facts.send(_torch())


def probe(query: HostQuery) -> HostFacts:
    forked = "torchcrew.template.main" in sys.modules
    hostname, master = socket.gethostname(), os.environ.get("MASTER_ADDR")
    granted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    temporary = os.environ.get("TMPDIR") or "/tmp"
    marker = os.path.join(query.folder, query.marker)
    return HostFacts(
        python=platform.python_version(),
        executable=sys.executable,
        torch=_torch() if forked else _torch_in_child(),
        forked=forked,
        trackers=_versions(TRACKERS),
        gpu_vendors=gpu_vendors(),
        masks={name: printable(os.environ[name]) for name in DEVICE_MASKS if name in os.environ},
        hostname=hostname,
        own_address=resolve(hostname),
        first_host_address=resolve(query.first_host or hostname),
        interfaces=_interfaces(),
        route=interface_towards(master) if master else None,
        infiniband=sorted(map(os.path.basename, glob.glob("/sys/class/infiniband/*"))),
        shared_memory=_shared_memory(),
        descriptors=_descriptor_limits(),
        cpus=affinity(),
        usable_cpus=usable_cpus(),
        granted_cpus=min(int(granted), os.cpu_count() or 1) if granted.isdecimal() else None,
        temporary_folder=printable(temporary),
        temporary_error=_socket_error(temporary),
        folder_exists=os.path.isdir(query.folder),
        folder_writable=os.access(query.folder, os.W_OK),
        folder_shared=os.path.exists(marker) if query.marker else None,
    )


def gpu_vendors(root: Path = Path("/")) -> list[str]:
    vendors = [vendor for vendor, pattern in _GPU_FILES.items() if any(root.glob(pattern))]
    for node in root.glob("dev/dri/renderD*"):
        with suppress(OSError):
            if "0x8086" in (root / "sys/class/drm" / node.name / "device/vendor").read_text():
                return [*vendors, "Intel"]
    return vendors


def _torch_in_child() -> TorchFacts:
    """A torch that crashes as it loads must not take the other facts with it."""
    try:
        child = subprocess.run(
            our_python("checks.host_probe"),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TORCH_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return TorchFacts(error=f"it has not loaded in {_TORCH_SECONDS} s")
    if found := facts.received(child.stdout, TorchFacts):
        return found[0]
    how, said = how_it_ended(child.returncode), child.stderr.strip().rpartition("\n")[2]
    return TorchFacts(error=f"Python {how}" + (f" ({said})" if said else ""))


def _torch() -> TorchFacts:
    try:
        import torch
        import torch.distributed as dist

        builds = {name: getattr(torch.version, field, None) for field, name in _BUILDS.items()}
    except Exception as error:  # noqa: BLE001 - Whatever it raises is the fact to report.
        absent = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        return TorchFacts(installed=not absent or "torch" in sys.modules, error=_summary(error))
    build = next((name for name, version in builds.items() if version), "")
    found = TorchFacts(
        version=str(torch.__version__),
        build=build,
        build_version=str(builds.get(build, "")),
        backends=[name for name in BACKENDS if getattr(dist, f"is_{name}_available", bool)()],
        missing_features={each.name: features.lacking(each) for each in features.missing()},
    )
    try:
        for kind in ("cuda", "xpu", "mps"):
            module = getattr(torch, kind)
            if count := module.device_count():
                found.accelerator = kind
                describe = getattr(module, "get_device_name", lambda _: "Apple GPU")
                found.devices = [describe(index) for index in range(count)]
                # Counting succeeds where the driver is too old, or torch has no code for the card.
                torch.ones(2, device=kind).add(1).sum().item()
                break
    except Exception as error:  # noqa: BLE001
        found.device_error = _summary(error)
    return found


def _summary(error: Exception) -> str:
    text = "".join(traceback.format_exception_only(error))
    return printable(" ".join(text.split())[:400])


def _versions(packages: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for package in packages:
        for distribution in (f"{package}-skinny", package):
            with suppress(importlib.metadata.PackageNotFoundError):
                found[package] = importlib.metadata.version(distribution)
    return found


def _interfaces() -> dict[str, Interface]:
    families, states = (socket.AF_INET, socket.AF_INET6), psutil.net_if_stats()
    return {
        name: Interface(
            tuple(entry.address.partition("%")[0] for entry in entries if entry.family in families),
            name not in states or states[name].isup,
        )
        for name, entries in psutil.net_if_addrs().items()
    }


def _shared_memory() -> int | None:
    if sys.platform != "linux":
        return None
    return shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0


def _descriptor_limits() -> tuple[int, int]:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (1 << 30 if each == resource.RLIM_INFINITY else each for each in limits)
    return soft, hard


def _socket_error(folder: str) -> str:
    """Do as multiprocessing does when a DataLoader worker hands over a batch."""
    try:
        with (
            tempfile.TemporaryDirectory(prefix="pymp-", dir=folder) as own,
            socket.socket(socket.AF_UNIX) as sock,
        ):
            sock.bind(os.path.join(own, "listener-12345678"))
    except OSError as error:
        return error.strerror or str(error)
    return ""
