"""Which device and backend each rank gets: pure functions of what the ranks can see."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchcrew.errors import UsageError

DEVICES = ("cpu", "cuda", "xpu", "mps")
BACKENDS = ("gloo", "nccl", "xccl", "mpi", "ucc")
NATIVE_BACKENDS = {"cuda": "nccl", "xpu": "xccl"}  # torch's ROCm builds call RCCL nccl.


@dataclass(frozen=True)
class Request:
    """What the user asked for. None leaves the choice to us."""

    device: str | None = None
    backend: str | None = None


@dataclass(frozen=True)
class Seat:
    """What one rank sees."""

    host: str
    local_rank: int
    accelerator: str | None = None  # torch's device type; AMD GPUs are "cuda" too.
    devices: Sequence[str] = ()  # An id for each visible one, equal between ranks that share it.
    backends: Sequence[str] = ("gloo",)  # Those that its torch was built with.
    request: Request = Request()


@dataclass(frozen=True)
class Choice:
    """The outcome for all ranks."""

    devices: Sequence[str]
    backend: str
    notice: str | None = None  # Why accelerators go unused, if they do.


def check_overrides(env: Mapping[str, str]) -> None:
    """Raise UsageError if TORCHCREW_DEVICE or TORCHCREW_BACKEND names something unknown."""
    read_request(env)


def read_request(
    env: Mapping[str, str], device: str | None = None, backend: str | None = None
) -> Request:
    """Check the arguments of `setup`, and let the environment override them."""
    device, backend = _device(device, "device"), _backend(backend, "backend")
    device = _device(env.get("TORCHCREW_DEVICE"), "TORCHCREW_DEVICE") or device
    backend = _backend(env.get("TORCHCREW_BACKEND"), "TORCHCREW_BACKEND") or backend
    return Request(device, backend)


def choose(seats: Sequence[Seat]) -> Choice:
    """Give every rank an accelerator of its own, or else give them all the CPU."""
    request = _common_request(seats)
    demanded = _kind(request.device) or _kind_for(request.backend, len(seats))
    kind = demanded or next((seat.accelerator for seat in seats if seat.devices), None)
    if kind is None or kind == "cpu":
        return _on_cpu(seats, request)
    # Gloo, unlike NCCL, lets ranks share a GPU.
    share = demanded is not None and request.backend == "gloo"
    try:
        _check_all_see(kind, seats)
        backend = _backend_for(kind, request.backend, seats)
        return Choice(_assign(kind, seats, share), backend)
    except _Shortage as shortage:
        if demanded:
            raise UsageError(
                f"cannot run on {kind} as asked: {shortage}. Start one rank for each "
                "accelerator, or set TORCHCREW_DEVICE=cpu and TORCHCREW_BACKEND=gloo"
            ) from None
        return _on_cpu(seats, request, f"{shortage}, so all ranks use the CPU and Gloo")


class _Shortage(Exception):
    """Why the ranks cannot all have an accelerator."""


def _device(value: str | None, source: str) -> str | None:
    name = (value or "auto").strip().lower()
    if name == "auto":
        return None
    if not re.fullmatch(rf"({'|'.join(DEVICES)})(:(0|[1-9][0-9]*))?", name):
        raise UsageError(
            f'{source}="{value}" is not a device: use cpu, cuda (NVIDIA and AMD), xpu or mps'
        )
    return name


def _backend(value: str | None, source: str) -> str | None:
    name = (value or "auto").strip().lower()
    if name == "auto":
        return None
    pair = rf"({'|'.join(DEVICES)}):({'|'.join(BACKENDS)})"
    if name not in BACKENDS and not re.fullmatch(rf"{pair}(,{pair})*", name):
        raise UsageError(
            f'{source}="{value}" is not a backend: use {", ".join(BACKENDS)}, '
            'or one for each device, as in "cpu:gloo,cuda:nccl"'
        )
    return name


def _kind(device: str | None) -> str | None:
    return device and device.partition(":")[0]


def _kind_for(backend: str | None, ranks: int) -> str | None:
    """The device type that a backend implies. A lone process needs no backend, so ignores it."""
    kinds = (kind for kind, name in NATIVE_BACKENDS.items() if name == backend and ranks > 1)
    return next(kinds, None)


def _common_request(seats: Sequence[Seat]) -> Request:
    first = seats[0].request
    for rank, seat in enumerate(seats):
        own = seat.request
        if (_kind(own.device), own.backend) != (_kind(first.device), first.backend):
            raise UsageError(
                f"rank 0 asks for device={first.device}, backend={first.backend} but rank {rank} "
                f"for device={own.device}, backend={own.backend}: give every rank the same "
                "arguments, TORCHCREW_DEVICE and TORCHCREW_BACKEND"
            )
    return first


def _on_cpu(seats: Sequence[Seat], request: Request, notice: str | None = None) -> Choice:
    return Choice(["cpu"] * len(seats), _backend_for("cpu", request.backend, seats), notice)


def _backend_for(kind: str, asked: str | None, seats: Sequence[Seat]) -> str:
    """The backend string for torch. It covers CPU tensors, which carry our own messages."""
    if len(seats) == 1:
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
    if lacking := next((seat for seat in seats if name not in seat.backends), None):
        problem = f"torch on {lacking.host} was built without {name}"
        if kind != "cpu" and not asked:
            raise _Shortage(problem)
        raise UsageError(f"{problem}: leave the backend out, or install a torch that has it")
    return name if kind == "cpu" or name in ("gloo", "mpi") else f"cpu:gloo,{kind}:{name}"


def _check_all_see(kind: str, seats: Sequence[Seat]) -> None:
    for rank, seat in enumerate(seats):
        if seat.accelerator != kind or not seat.devices:
            raise _Shortage(f"rank {rank} on {seat.host} sees no {kind} device")


def _assign(kind: str, seats: Sequence[Seat], share: bool) -> list[str]:
    by_host: dict[str, list[int]] = {}
    for rank, seat in enumerate(seats):
        by_host.setdefault(seat.host, []).append(rank)
    indices: dict[int, int] = {}
    for ranks in by_host.values():
        ranks.sort(key=lambda rank: ":" not in (seats[rank].request.device or ""))  # Named first.
        indices.update(zip(ranks, _indices([seats[r] for r in ranks], share), strict=True))
    return [kind if kind == "mps" else f"{kind}:{indices[rank]}" for rank in range(len(seats))]


def _indices(seats: Sequence[Seat], share: bool) -> list[int]:
    """A device index for each rank of one host. Ranks may see different devices, or the same."""
    taken: set[str] = set()
    indices = []
    for seat in seats:
        options = _preferences(seat)
        free = [index for index in options if share or seat.devices[index] not in taken]
        if not free and len(options) < len(seat.devices):
            raise _Shortage(f"two ranks on {seat.host} ask for {seat.request.device}")
        if not free:
            count = len({device for other in seats for device in other.devices})
            raise _Shortage(
                f"{seat.host} has {len(seats)} ranks but {count} accelerator{'s' * (count > 1)}"
            )
        indices.append(free[0])
        taken.add(seat.devices[free[0]])
    return indices


def _preferences(seat: Seat) -> list[int]:
    count = len(seat.devices)
    if asked := (seat.request.device or "").partition(":")[2]:
        if int(asked) >= count:
            raise _Shortage(f"{seat.host} has no {seat.request.device}, only {count} visible")
        return [int(asked)]
    return [(seat.local_rank + step) % count for step in range(count)]
