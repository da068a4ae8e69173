"""What the probes find out, as plain data, and the line of output that carries it to the client."""

from typing import TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")
_MARK = "torchcrew-facts:"


class HostQuery(Struct, frozen=True):
    """What the host probe is asked to look for."""

    folder: str  # The user's working directory.
    marker: str = ""  # A new file in it: a host that sees it shares the folder.
    first_host: str = ""


class TorchFacts(Struct, kw_only=True):
    """A host's torch: its build, and the devices that it sees."""

    installed: bool = True
    error: str = ""  # Why it cannot be imported. The rest is then empty.
    version: str = ""
    build: str = ""  # "CUDA", "ROCm" or "XPU", and none for a CPU-only torch.
    build_version: str = ""
    backends: list[str] = []
    accelerator: str = ""  # torch's device type.
    devices: list[str] = []
    device_error: str = ""
    missing_features: dict[str, tuple[str, ...]] = {}  # The private names that each one lacks.


class Interface(Struct, frozen=True):
    """A network interface."""

    addresses: tuple[str, ...] = ()
    up: bool = True


class HostFacts(Struct, kw_only=True):
    """What the host probe finds on one host."""

    name: str = ""  # As the user or the scheduler calls it.
    python: str
    executable: str
    torch: TorchFacts
    forked: bool = False
    trackers: dict[str, str] = {}  # The versions of those that are installed.
    gpu_vendors: list[str] = []  # From the drivers' files, not from torch.
    masks: dict[str, str] = {}
    hostname: str
    own_address: str | None = None  # What its own name resolves to.
    first_host_address: str | None = None
    interfaces: dict[str, Interface] = {}
    route: str | None = None  # The interface towards the first host.
    infiniband: list[str] = []
    shared_memory: int | None = None  # Free bytes. None where the system has no /dev/shm.
    descriptors: tuple[int, int]  # The soft and the hard limit.
    cpus: list[int]  # The affinity mask.
    usable_cpus: int
    granted_cpus: int | None = None  # What Slurm has given the job here.
    temporary_folder: str
    temporary_error: str = ""
    folder_exists: bool = True
    folder_writable: bool = True
    folder_shared: bool | None = None  # None if there was no marker to look for.


class RankFacts(Struct, kw_only=True):
    """What the rank probe finds in one rank."""

    rank: int
    node_rank: int = 0
    host: str = ""
    cpus: list[int] = []
    device: str = ""
    device_name: str = ""
    backend: str = ""
    wrong_sum: str = ""
    # The rest is from torchcrew test alone.
    cpu_fallback: str = ""  # Why the accelerators went unused, if they did.
    first_loss: float = 0.0
    last_loss: float = 0.0
    weight_gap: float = 0.0  # The largest difference from rank 0's.
    compute_seconds: float = 0.0
    latency_seconds: float = 0.0
    bytes_per_second: float = 0.0
    link_bytes_per_second: dict[int, float] = {}  # To other hosts, by their node rank.


def send(facts: Struct) -> None:
    """Print facts as one line of stdout."""
    # Not JSON, which has no NaN for a loss that has diverged.
    print(f"\n{_MARK}{msgspec.msgpack.encode(facts).hex()}", flush=True)


def received(output: str, kind: type[T]) -> list[T]:
    """The facts in the ranks' output. Whatever else their libraries printed is ignored."""
    lines = (line.removeprefix(_MARK) for line in output.splitlines() if line.startswith(_MARK))
    return [msgspec.msgpack.decode(bytes.fromhex(line), type=kind) for line in lines]
