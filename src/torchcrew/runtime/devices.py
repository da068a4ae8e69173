"""The device of this rank. The choice itself is made in `cluster.device_choice`."""

import os
import socket

import torch
import torch.distributed as dist

from torchcrew.cluster.device_choice import (
    BACKENDS,
    MASKS,
    DeviceRequest,
    VisibleDevices,
    choose,
    read_request,
)
from torchcrew.errors import UsageError
from torchcrew.runtime import activity
from torchcrew.runtime.identity import get_local_rank, get_local_world_size, is_distributed

_bound: torch.device | None = None


def get_device() -> torch.device:
    """This rank's device: cuda (NVIDIA and AMD), xpu, mps or cpu.

    Call `setup()` first. Until then this goes by what this rank alone can see, and `setup()` may
    yet move all ranks to the CPU because another host is short of accelerators.
    """
    return _bound or _provisional(read_request(os.environ))


def synchronize(device: torch.device | str | int | None = None) -> None:
    """Wait for the work queued on `device`, by default this rank's. Call it before timing."""
    try:
        if isinstance(device, int):
            device = torch.device(get_device().type, device)
        target = get_device() if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(f"{device!r} is not a device: use cpu, cuda, xpu or mps") from None
    if target.type == "mps":
        torch.mps.synchronize()
    elif target.type not in ("cpu", "meta"):
        torch.get_device_module(target).synchronize(target)


def bind(device: torch.device) -> None:
    """Make `device` this rank's, and the one that "cuda" or "xpu" alone means."""
    global _bound
    if device.type in MASKS:
        torch.get_device_module(device).set_device(device)
    _bound = device


def is_bound() -> bool:
    return _bound is not None


def set_by_script() -> str | None:
    """The accelerator that the script has made current. Number 0 is current unasked, so is none."""
    for kind in MASKS:
        module = torch.get_device_module(kind)
        if module.is_initialized() and module.current_device():
            return f"{kind}:{module.current_device()}"
    return None


def _provisional(request: DeviceRequest) -> torch.device:
    """The choice for this rank, if its neighbours see what it sees."""
    visible = visible_devices(request)
    if not is_distributed():
        return torch.device(choose([visible]).devices[0])
    kind = (request.device or visible.accelerator or "cpu").partition(":")[0]
    count = len(visible.devices) if kind == visible.accelerator else 0
    if request.device and (":" in request.device or not count):
        return torch.device(request.device)
    masked = any(os.environ.get(name) for name in MASKS.get(kind, ()))
    enough = count >= get_local_world_size() or (count == 1 and masked) or request.device
    if kind in MASKS and enough:
        return torch.device(kind, visible.local_rank % count)
    return torch.device("cpu")


def visible_devices(request: DeviceRequest) -> VisibleDevices:
    """What this rank sees. A rank that asks for the CPU leaves the accelerators untouched."""
    kind, count = (None, 0) if request.device == "cpu" else _accelerators()
    backends = [name for name in BACKENDS if getattr(dist, f"is_{name}_available", bool)()]
    devices = _device_ids(kind, count) if kind else []
    if nccl_host := os.environ.get("NCCL_HOSTID"):  # NCCL lets different "hosts" share a GPU.
        devices = [f"{nccl_host}/{device}" for device in devices]
    host, mask = socket.gethostname(), _own_mask(kind)
    return VisibleDevices(host, get_local_rank(), kind, devices, backends, request, mask)


def _own_mask(kind: str | None) -> str:
    """A mask that the script has set since the launcher counted the devices."""
    launched = activity.launch.environment if activity.launch else os.environ
    names = (name for name in MASKS.get(kind or "", ()) if name in os.environ)
    return next((f"{n}={os.environ[n]}" for n in names if os.environ[n] != launched.get(n)), "")


def _accelerators() -> tuple[str | None, int]:
    for kind in MASKS:
        if count := torch.get_device_module(kind).device_count():
            return kind, count
    return ("mps", 1) if torch.backends.mps.is_available() else (None, 0)


def _device_ids(kind: str, count: int) -> list[str]:
    """Ids that tell ranks bound to one GPU each from ranks that all see the same one."""
    mask = "/".join(os.environ.get(name, "") for name in MASKS.get(kind, ()))
    by_mask = [f"{mask}#{index}" for index in range(count)]
    # The slices of a MIG card and the tiles of an Intel card may report their card's UUID.
    if kind != "cuda" or "MIG-" in mask or not is_distributed():
        return by_mask
    # Masks do not suffice: under cgroups, each task may be shown its own GPU as number 0.
    uuids = [str(getattr(torch.cuda.get_device_properties(i), "uuid", "")) for i in range(count)]
    usable = len(set(uuids)) == count and all(uuid.strip("0-") for uuid in uuids)
    return uuids if usable else by_mask
