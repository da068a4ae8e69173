"""Which device and backend each rank gets: pure functions of what the ranks can see."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchcrew.errors import UsageError
from torchcrew.text import counted, grouped

DEVICES = ("cpu", "cuda", "xpu", "mps")
BACKENDS = ("gloo", "nccl", "xccl", "mpi", "ucc")
MASKS = {  # The variables that hide devices from a process.
    "cuda": ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "xpu": ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
}
NATIVE_BACKENDS = {"cuda": "nccl", "xpu": "xccl"}  # torch's ROCm builds call RCCL nccl.

_DEVICE, _BACKEND = "|".join(DEVICES), "|".join(BACKENDS)
_FORMS = {  # What each setting may be: as a pattern, and in words.
    "device": (rf"({_DEVICE})(:(0|[1-9][0-9]*))?", "cpu, cuda (NVIDIA and AMD), xpu or mps"),
    "backend": (
        rf"{_BACKEND}|({_DEVICE}):({_BACKEND})(,({_DEVICE}):({_BACKEND}))*",
        f'{", ".join(BACKENDS)}, or one for each device, as in "cpu:gloo,cuda:nccl"',
    ),
}


@dataclass(frozen=True)
class DeviceRequest:
    """The device and backend that the user asked for. None leaves the choice to us."""

    device: str | None = None
    backend: str | None = None


@dataclass(frozen=True)
class VisibleDevices:
    """The accelerators and backends that one rank can use, and what it asks for."""

    host: str
    local_rank: int
    accelerator: str | None = None  # torch's device type; AMD GPUs are "cuda" too.
    devices: Sequence[str] = ()  # An id for each visible one, equal between ranks that share it.
    backends: Sequence[str] = ("gloo",)  # Those that its torch was built with.
    request: DeviceRequest = DeviceRequest()
    own_mask: str = ""  # Such as "CUDA_VISIBLE_DEVICES=0,1", if the script has set it.


@dataclass(frozen=True)
class DeviceChoice:
    """Each rank's device, and the backend that joins them."""

    devices: Sequence[str]
    backend: str
    notice: str | None = None  # Why accelerators go unused, if they do.


def read_request(
    env: Mapping[str, str], device: str | None = None, backend: str | None = None
) -> DeviceRequest:
    """The arguments of `setup`, overridden by the environment. Unknown names raise UsageError."""
    return DeviceRequest(_setting("device", device, env), _setting("backend", backend, env))


def choose(views: Sequence[VisibleDevices]) -> DeviceChoice:
    """Give every rank an accelerator of its own, or else give them all the CPU."""
    request = _common_request(views)
    demanded = _kind(request.device) or _kind_for(request.backend, len(views))
    kind = demanded or next((view.accelerator for view in views if view.devices), None)
    if kind is None or kind == "cpu":
        return _on_cpu(views, request)
    # Gloo, unlike NCCL, lets ranks share a GPU.
    share = demanded is not None and request.backend == "gloo"
    try:
        _check_all_see(kind, views)
        backend = _backend_for(kind, request.backend, views)
        return DeviceChoice(_assign(kind, views, share), backend)
    except _Shortage as shortage:
        if mask := next((view.own_mask for view in views if view.own_mask), None):
            raise UsageError(
                f"the script sets {mask}, so {shortage}",
                "export the variable instead, or give -n one rank for each accelerator",
            ) from None
        if demanded:
            raise UsageError(
                f"cannot run on {kind} as asked: {shortage}. Start one rank for each "
                "accelerator, or set TORCHCREW_DEVICE=cpu and TORCHCREW_BACKEND=gloo"
            ) from None
        return _on_cpu(views, request, f"{shortage}, so all ranks use the CPU and Gloo")


class _Shortage(Exception):
    """Why the ranks cannot all have an accelerator."""


def _setting(setting: str, argument: str | None, env: Mapping[str, str]) -> str | None:
    """The device or the backend. A wrong argument is refused even if the variable overrides it."""
    pattern, choices = _FORMS[setting]
    variable, chosen = f"TORCHCREW_{setting.upper()}", None
    for source, value in ((setting, argument), (variable, env.get(variable))):
        if (name := (value or "auto").strip().lower()) != "auto":
            if not re.fullmatch(pattern, name):
                raise UsageError(f'{source}="{value}" is not a {setting}: use {choices}')
            chosen = name
    return chosen


def _kind(device: str | None) -> str | None:
    return device and device.partition(":")[0]


def _kind_for(backend: str | None, ranks: int) -> str | None:
    """The device type that a backend implies. A lone process needs no backend, so ignores it."""
    kinds = (kind for kind, name in NATIVE_BACKENDS.items() if name == backend and ranks > 1)
    return next(kinds, None)


def _common_request(views: Sequence[VisibleDevices]) -> DeviceRequest:
    first = views[0].request
    for rank, view in enumerate(views):
        own = view.request
        if (_kind(own.device), own.backend) != (_kind(first.device), first.backend):
            raise UsageError(
                f"rank 0 asks for device={first.device}, backend={first.backend} but rank {rank} "
                f"for device={own.device}, backend={own.backend}: give every rank the same "
                "arguments, TORCHCREW_DEVICE and TORCHCREW_BACKEND"
            )
    return first


def _on_cpu(
    views: Sequence[VisibleDevices], request: DeviceRequest, notice: str | None = None
) -> DeviceChoice:
    return DeviceChoice(["cpu"] * len(views), _backend_for("cpu", request.backend, views), notice)


def _backend_for(kind: str, asked: str | None, views: Sequence[VisibleDevices]) -> str:
    """The backend string for torch. It covers CPU tensors, which carry our own messages."""
    if len(views) == 1:
        return "gloo"
    if kind == "mps":
        raise _Shortage("no backend joins ranks on mps")
    if asked and ":" in asked:
        by_kind = dict(pair.split(":") for pair in asked.split(","))
        name = by_kind.get(kind, "gloo")
    else:
        name = asked or NATIVE_BACKENDS.get(kind, "gloo")
    if name in NATIVE_BACKENDS.values() and name != NATIVE_BACKENDS.get(kind):
        raise UsageError(
            f"the backend {name} does not work on {kind}: leave the backend out, or set "
            f"TORCHCREW_BACKEND={NATIVE_BACKENDS.get(kind, 'gloo')}"
        )
    if kind == "xpu" and name == "gloo":
        raise _Shortage("Gloo does not work on xpu")
    if lacking := next((view for view in views if name not in view.backends), None):
        problem = f"torch on {lacking.host} was built without {name}"
        if kind != "cpu" and not asked:
            raise _Shortage(problem)
        raise UsageError(f"{problem}: leave the backend out, or install a torch that has it")
    return name if kind == "cpu" or name in ("gloo", "mpi") else f"cpu:gloo,{kind}:{name}"


def _check_all_see(kind: str, views: Sequence[VisibleDevices]) -> None:
    for rank, view in enumerate(views):
        if view.accelerator != kind or not view.devices:
            raise _Shortage(f"rank {rank} on {view.host} sees no {kind} device")


def _assign(kind: str, views: Sequence[VisibleDevices], share: bool) -> list[str]:
    indices: dict[int, int] = {}
    for ranks in grouped(range(len(views)), lambda rank: views[rank].host):
        ranks.sort(key=lambda rank: ":" not in (views[rank].request.device or ""))  # Named first.
        indices.update(zip(ranks, _indices([views[r] for r in ranks], share), strict=True))
    return [kind if kind == "mps" else f"{kind}:{indices[rank]}" for rank in range(len(views))]


def _indices(views: Sequence[VisibleDevices], share: bool) -> list[int]:
    """A device index for each rank of one host. Ranks may see different devices, or the same."""
    taken: set[str] = set()
    indices = []
    for view in views:
        options = _preferences(view)
        free = [index for index in options if share or view.devices[index] not in taken]
        if not free and len(options) < len(view.devices):
            raise _Shortage(f"two ranks on {view.host} ask for {view.request.device}")
        if not free:
            has = counted(len({each for other in views for each in other.devices}), "accelerator")
            raise _Shortage(f"{view.host} has {len(views)} ranks but {has}")
        indices.append(free[0])
        taken.add(view.devices[free[0]])
    return indices


def _preferences(view: VisibleDevices) -> list[int]:
    count = len(view.devices)
    if asked := (view.request.device or "").partition(":")[2]:
        if int(asked) >= count:
            raise _Shortage(f"{view.host} has no {view.request.device}, only {count} visible")
        return [int(asked)]
    return [(view.local_rank + step) % count for step in range(count)]
