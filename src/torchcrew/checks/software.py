"""Checks of what is installed on a host: Python, torch, accelerators, backends and trackers."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import mode

from torchcrew.checks.check import Verdict, fail, ok, skip, warn
from torchcrew.checks.facts import HostFacts
from torchcrew.cluster.device_choice import NATIVE_BACKENDS, DeviceRequest, read_request
from torchcrew.errors import UsageError
from torchcrew.text import some
from torchcrew.torch_private.features import Feature

_OLDEST_TORCH = (2, 6)
_BUILDS = {"NVIDIA": "CUDA", "AMD": "ROCm", "Intel": "XPU"}
_DRIVER_TOOLS = {"CUDA": "nvidia-smi", "ROCm": "rocm-smi", "XPU": "xpu-smi"}
_TRACKER_SETTINGS = {"wandb": "WANDB_", "mlflow": "MLFLOW_"}
_DOWNLOADS = "https://pytorch.org/get-started/locally/"


def python(host: HostFacts, hosts: Sequence[HostFacts]) -> Iterator[Verdict]:
    usual = mode(each.python for each in hosts)
    if host.python == usual:
        yield ok(f"{host.python}, at {host.executable}")
    else:  # Pickled functions cross a patch release, and no other.
        yield Verdict(
            "warn" if _release(host.python) == _release(usual) else "fail",
            f"Python is {host.python}, but {usual} elsewhere",
            "Use one environment on a shared file system, or install the same Python on each host",
        )


def torch(host: HostFacts, hosts: Sequence[HostFacts]) -> Iterator[Verdict]:
    own, pip = host.torch, f"{host.executable} -m pip install"
    if not own.installed:
        yield fail("torch is not installed", f"Install it: {pip} torch")
    elif own.error:
        yield fail(
            f"torch cannot be imported: {own.error}",
            f"Check PYTHONPATH and LD_LIBRARY_PATH, or reinstall: {pip} --force-reinstall torch",
        )
    elif _release(own.version) < _OLDEST_TORCH:
        yield fail(f"torch {own.version} is too old", f'Upgrade: {pip} "torch>=2.6"')
    else:
        usual = mode(each.torch.version for each in hosts if each.torch.version)
        if own.version != usual:
            remedy = "Install the same build of torch on every host"
            yield fail(f"torch is {own.version}, but {usual} elsewhere", remedy)
        else:
            built_for = f"{own.build} {own.build_version}" if own.build else "CPU"
            yield ok(f"{own.version}, built for {built_for}")
        for name, lacking in own.missing_features.items():
            feature, reason = Feature[name], f"torch {own.version} lacks {some(lacking)}"
            yield warn(
                f"no {feature.title}, so {feature.loss} ({reason})",
                "If you need that, upgrade torch if it is old, or torchcrew if torch is new",
            )


def accelerators(
    host: HostFacts, hosts: Sequence[HostFacts], env: Mapping[str, str]
) -> Iterator[Verdict]:
    own, asked = host.torch, (_request(env).device or "").partition(":")[0]
    if own.error:
        return
    if asked == "cpu":
        yield ok("not used, as TORCHCREW_DEVICE=cpu")
    elif own.device_error:
        yield fail(
            f"torch sees a device but cannot compute on it: {own.device_error}",
            f"Install a torch that fits the driver and the card ({_DOWNLOADS}), or update the "
            "driver",
        )
    elif asked and asked != own.accelerator:
        remedy = f"Unset TORCHCREW_DEVICE, or use a host and a torch with {asked}"
        yield fail(f"TORCHCREW_DEVICE is {asked}, and torch sees no such device", remedy)
    elif not own.devices and host.gpu_vendors:
        yield _unused_gpu(host)
    elif len(own.devices) < (most := max(len(each.torch.devices) for each in hosts)):
        effect = "" if own.devices else ", so all ranks will use the CPU"
        yield warn(
            f"{len(own.devices)} accelerators, but {most} elsewhere{effect}",
            "Ask the scheduler for as many on each host, or leave this host out",
        )
    else:
        cards = [f"{count} x {name}" for name, count in Counter(own.devices).items()]
        yield ok(", ".join(cards) or "none, so ranks use the CPU")


def _unused_gpu(host: HostFacts) -> Verdict:
    build = host.torch.build
    vendor = next((v for v in host.gpu_vendors if _BUILDS[v] == build), host.gpu_vendors[0])
    if build != _BUILDS[vendor]:
        has = f"built for {build}" if build else "CPU-only"
        return Verdict(
            "warn" if vendor == "Intel" else "fail",  # Most of Intel's only drive a screen.
            f"there is an {vendor} GPU, but torch {host.torch.version} is {has}",
            f"Install torch for {_BUILDS[vendor]} ({_DOWNLOADS}), or set TORCHCREW_DEVICE=cpu",
        )
    masks = [f'{k}="{v}"' for k, v in host.masks.items() if k != "NVIDIA_VISIBLE_DEVICES"]
    if masks:
        message = f"there is an {vendor} GPU, but torch sees none with {some(masks)}"
        return warn(message, "Correct or unset the mask, or ask the scheduler for GPUs")
    return fail(
        f"there is an {vendor} GPU, but torch, built for {build} {host.torch.build_version}, "
        "sees none",
        f"Ask the scheduler for GPUs. If the job has them, see that {_DRIVER_TOOLS[build]} works, "
        "and that the driver is new enough for this torch",
    )


def backends(host: HostFacts, env: Mapping[str, str]) -> Iterator[Verdict]:
    own, request = host.torch, _request(env)
    if own.error:
        return
    asked = [pair.rpartition(":")[2] for pair in (request.backend or "").split(",") if pair]
    native = None if request.device == "cpu" else NATIVE_BACKENDS.get(own.accelerator)
    install = f"Install a torch that has it ({_DOWNLOADS})"
    if "gloo" not in own.backends:
        yield fail("torch was built without gloo, which every run needs", install)
    elif missing := [name for name in asked if name not in own.backends]:
        message = f"TORCHCREW_BACKEND asks for {missing[0]}, and torch was built without it"
        yield fail(message, f"Unset it, or choose from {', '.join(own.backends)}")
    elif request.backend in NATIVE_BACKENDS.values() and request.backend != native:
        message = f"TORCHCREW_BACKEND is {request.backend}, and there is no device for it"
        yield fail(message, "Unset TORCHCREW_BACKEND, or set it to gloo")
    elif native and native not in own.backends and not asked:
        message = f"torch was built without {native}, so several ranks will use the CPU"
        yield fail(message, install)
    else:
        yield ok(", ".join(own.backends))


def fork(host: HostFacts, error: str, obstacle: str, *, supported: bool) -> Iterator[Verdict]:
    """`error` is how a forked run failed, and `obstacle` why the launcher chose not to fork."""
    look = "Look for what runs as Python starts or torch loads: sitecustomize.py, or a .pth file"
    if host.forked:
        yield ok("ranks are forked from one import of torch")
    elif not supported:
        yield skip("only Linux forks, so each rank imports torch by itself")
    elif error:
        remedy = f"{look}. Until then, launch with --no-fork"
        yield fail(f"a run with forked ranks failed: {error}", remedy)
    elif obstacle:
        yield warn(f"{obstacle}, so ranks are not forked, and start slowly", look)


def trackers(host: HostFacts, env: Mapping[str, str]) -> Iterator[Verdict]:
    for package, prefix in _TRACKER_SETTINGS.items():
        settings = [name for name in env if name.startswith(prefix)]
        if settings and package not in host.trackers:
            message = f"{settings[0]} is set, but {package} is not installed"
            yield warn(message, f'pip install "torchcrew[{package}]"')
    if host.trackers:
        yield ok(", ".join(map(" ".join, host.trackers.items())))
    else:
        remedy = 'For one: pip install "torchcrew[tensorboard]", or [wandb], or [mlflow]'
        yield skip("none is installed, and History needs none", remedy)


def _request(env: Mapping[str, str]) -> DeviceRequest:
    try:
        return read_request(env)
    except UsageError:  # The check of the settings reports it.
        return DeviceRequest()


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
