"""`setup` and `cleanup`, which start and end this process's part in a run."""

import atexit
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from torchcrew.cluster.device_choice import NATIVE_BACKENDS, DeviceRequest, choose, read_request
from torchcrew.cluster.environment import oneccl_without_mpi, place_variables
from torchcrew.cluster.launchers import Identity, idle_tasks, size_is_guessed
from torchcrew.errors import UsageError
from torchcrew.runtime import activity, devices, groups, preemption, updates
from torchcrew.runtime.collectives import all_gather, barrier
from torchcrew.runtime.identity import current_identity, get_rank
from torchcrew.runtime.rendezvous import (
    RankAssignment,
    RankReport,
    StoreConnection,
    assign,
    connect_store,
    rendezvous,
)
from torchcrew.runtime.seeds import check_seed, seed_everything
from torchcrew.system.network import check_gloo_interfaces, interface_towards, is_loopback, resolve
from torchcrew.system.resources import affinity, usable_cpus
from torchcrew.text import say_once
from torchcrew.torch_private import old_fsdp

_ready: dist.ProcessGroup | None = None  # The group that setup() has started or adopted.


def setup(
    *,
    device: torch.device | str | None = None,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    seed: int | None = None,
) -> int:
    """Join the other ranks, if there are any, and return this process's rank.

    It finds the launcher, picks and binds a device, starts the process group and waits for all
    ranks. A lone process gets a device and no group. Calling it again, or after the script's own
    `init_process_group`, is fine.

    Args:
        device: "cpu", "cuda", "xpu" or "mps". By default each rank gets an accelerator of its
            own, and if there are too few, all get the CPU. TORCHCREW_DEVICE overrides it.
        backend: such as "gloo" or "nccl"; by default the device's. TORCHCREW_BACKEND overrides it.
        timeout: seconds to wait for the other ranks, here and in every collective (30 minutes).
        seed: passed to `seed_everything`.
    """
    request = read_request(os.environ, _text(device), _text(backend))
    limit = _duration(timeout)
    if seed is not None:
        check_seed(seed)
    identity = current_identity()
    if identity.world_size == 1:
        _run_alone(request)
    elif not groups.has_group():
        _start_group(identity, request, limit)
    elif groups.world() is not _ready:
        _adopt_group(identity, request)
    else:
        _check_same_device(request)
    preemption.protect_forks()
    updates.watch()
    if seed is not None:
        seed_everything(seed)
    return get_rank()


def cleanup() -> None:
    """End the process group, if there is one, without waiting for other ranks.

    It also runs at exit, so most scripts need not call it.
    """
    global _ready
    _ready = None
    if groups.has_group():
        groups.end_groups()


def _run_alone(request: DeviceRequest) -> None:
    if request.device or not devices.is_bound():
        devices.bind(torch.device(choose([devices.visible_devices(request)]).devices[0]))
    if tasks := idle_tasks(os.environ):
        say_once(
            f"running as one process in a Slurm job of {tasks} tasks; start the script with "
            "srun or torchcrew launch to use them all"
        )


def _start_group(identity: Identity, request: DeviceRequest, timeout: timedelta) -> None:
    global _ready
    check_gloo_interfaces(os.environ, f"of {socket.gethostname()}")
    if identity.rank == 0 and size_is_guessed(os.environ):
        say_once(
            f"PALS does not tell the number of ranks, so expecting {identity.world_size}: "
            f"{identity.local_world_size} on each host of the job. If that is wrong, set "
            "TORCHCREW_WORLD_SIZE"
        )
    with connect_store(identity, timeout) as connection:
        address = resolve(connection.host)
        report = _report(identity, request, address)
        join_timeout = activity.lift_timeout(timeout)
        store, assignment = rendezvous(connection.store, identity, report, join_timeout)
    _ready = None
    groups.release_ended_groups()
    _apply_assignment(identity, assignment)
    _export_addresses(connection, address, assignment)
    _share_cpus(assignment.cpu_sharers)
    groups.timeout = timeout
    dist.init_process_group(
        assignment.backend,
        store=store,
        rank=identity.rank,
        world_size=identity.world_size,
        timeout=timeout,
    )
    _mark_ready()
    atexit.unregister(_cleanup_at_exit)
    atexit.register(_cleanup_at_exit, os.getpid())
    barrier()


def _adopt_group(identity: Identity, request: DeviceRequest) -> None:
    """Fit in with a group that the script started: its backend stands, and so does its device."""
    config = groups.backends()
    native = [kind for kind, name in NATIVE_BACKENDS.items() if config.get(kind) == name]
    own = devices.set_by_script()
    kinds = [device.partition(":")[0] for device in all_gather(own) if device]
    if "cpu" not in config:
        kinds += native
    device = request.device or own or next(iter(kinds), None)
    request = DeviceRequest(device, None if native else "gloo")
    reports = all_gather(_report(identity, request, None))
    _apply_assignment(identity, assign(reports)[identity.rank])
    _mark_ready()


def _report(identity: Identity, request: DeviceRequest, store_address: str | None) -> RankReport:
    told = identity.launcher is not None  # If not, the ranks' host names tell the rest.
    return RankReport(
        visible=devices.visible_devices(request),
        world_size=identity.world_size,
        local_rank=identity.local_rank if told else None,
        local_world_size=identity.local_world_size if told else None,
        node_rank=identity.node_rank if told else None,
        store_address=store_address,
        cpus=hash(tuple(affinity())),
    )


def _apply_assignment(identity: Identity, assignment: RankAssignment) -> None:
    os.environ |= place_variables(
        rank=identity.rank,
        size=identity.world_size,
        local_rank=assignment.local_rank,
        local_size=assignment.local_world_size,
        node_rank=assignment.node_rank,
        nodes=assignment.nodes,
    )
    os.environ.setdefault("ROLE_RANK", str(identity.rank))
    os.environ.setdefault("ROLE_WORLD_SIZE", str(identity.world_size))
    if assignment.device.startswith("xpu") and "PMIX_RANK" not in os.environ:
        # oneCCL would ask an MPI launcher for these, and sites tell it to.
        place = assignment.local_rank, assignment.local_world_size
        os.environ.update(oneccl_without_mpi(os.environ, *place))
    devices.bind(torch.device(assignment.device))
    if assignment.notice and identity.rank == 0:
        say_once(assignment.notice)


def _export_addresses(
    connection: StoreConnection, address: str | None, assignment: RankAssignment
) -> None:
    if address is None or is_loopback(address):  # On rank 0's host, follow the other hosts.
        address = assignment.store_address or address
    if not os.environ.get("MASTER_ADDR"):
        os.environ["MASTER_ADDR"] = assignment.store_address or connection.host
    os.environ["MASTER_PORT"] = str(connection.port)
    # Left alone, Gloo advertises whatever this host's name resolves to, often a loopback address.
    if not os.environ.get("GLOO_SOCKET_IFNAME") and (
        interface := address and interface_towards(address)
    ):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _check_same_device(request: DeviceRequest) -> None:
    current = devices.get_device()
    if request.device not in (None, current.type, str(current)):
        raise UsageError(
            f"setup() has already put this rank on {current}, and cannot move it to "
            f"{request.device}: ask in the first call, or set TORCHCREW_DEVICE={request.device}"
        )


def _mark_ready() -> None:
    global _ready
    groups.keep_groups()  # Now, because the script may destroy the group itself.
    _ready = groups.world()
    old_fsdp.average_by_summing()  # Also for the script's own fully_shard.


def _cleanup_at_exit(owner: int) -> None:
    if os.getpid() == owner:  # A forked child has the group's sockets but not its threads.
        cleanup()


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _duration(timeout: float | timedelta | None) -> timedelta:
    if timeout is None:
        return groups.DEFAULT_TIMEOUT
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise UsageError(f"timeout={timeout!r} must be a positive number of seconds or a timedelta")
    return timedelta(seconds=min(seconds, groups.LONGEST_TIMEOUT.total_seconds()))


def _share_cpus(sharers: int) -> None:
    """Lower torch's thread count to this rank's share, unless someone has already chosen one."""
    chosen = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCHELASTIC_RUN_ID")
    if any(os.environ.get(name) for name in chosen):
        return
    import psutil

    # torch starts with one of these, depending on its build. Another count is the script's own.
    defaults = (len(affinity()), psutil.cpu_count(logical=False))
    if (current := torch.get_num_threads()) in defaults:
        torch.set_num_threads(min(current, max(1, usable_cpus() // sharers)))
