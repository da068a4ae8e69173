"""The ranks that hold copies or shards of one model, and see different data."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from torchcrew.errors import UsageError
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.identity import get_node_rank, get_rank, get_world_size

_BROADCAST_BYTES = 32 << 20


def check_mesh(mesh: object, strategy: str) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise UsageError(f"mesh must be a DeviceMesh, as from init_device_mesh, not {mesh!r}")
    if strategy == "hsdp" and mesh.ndim != 2:
        raise UsageError(
            f'strategy "hsdp" needs a mesh of 2 dimensions, (replicate, shard), not {mesh.ndim}'
        )
    if strategy != "hsdp" and mesh.ndim != 1:
        raise UsageError(
            f'strategy "{strategy}" needs a mesh of 1 dimension, not {mesh.ndim}. Pass the '
            'data-parallel dimension alone, as in mesh=mesh["dp"], or use strategy="hsdp"'
        )


def default_mesh(strategy: str, device_type: str) -> DeviceMesh:
    """All ranks. For "hsdp" on several hosts, one row for each host."""
    if strategy == "hsdp":
        hosts: dict[int, list[int]] = {}
        for rank, host in enumerate(all_gather(get_node_rank())):
            hosts.setdefault(host, []).append(rank)
        rows = list(hosts.values())
        if len({len(row) for row in rows}) > 1:
            raise UsageError(
                f'strategy "hsdp" needs as many ranks on each host, but the hosts have '
                f'{[len(row) for row in rows]}. Even them out, or use strategy="fsdp"'
            )
        if len(rows) > 1:
            return DeviceMesh(device_type, rows, mesh_dim_names=("replicate", "shard"))
    return DeviceMesh(device_type, list(range(get_world_size())), mesh_dim_names=("shard",))


def place_in(mesh: DeviceMesh | None) -> tuple[int, int]:
    """This rank's position in the mesh, and the size of the mesh."""
    if mesh is None or mesh.size() == get_world_size():
        return get_rank(), get_world_size()
    return mesh.mesh.flatten().tolist().index(get_rank()), mesh.size()


def groups_of(mesh: DeviceMesh | None) -> list[dist.ProcessGroup | None]:
    """Groups that span the mesh when used one after another. None is the default group."""
    if mesh is None or mesh.size() == get_world_size():
        return [None]
    return list(mesh.get_all_groups())


def copy_from_first(tensors: Iterable[torch.Tensor], mesh: DeviceMesh | None) -> None:
    """Overwrite the tensors with those of the mesh's first rank, many in each collective."""
    batches: dict[object, list[torch.Tensor]] = {}
    sizes: dict[object, int] = {}
    for tensor in tensors:
        kind = tensor.device, tensor.dtype
        # Through .data, because a forward pass may have saved the tensor for its backward.
        batches.setdefault(kind, []).append(tensor.data)
        sizes[kind] = sizes.get(kind, 0) + tensor.nbytes
        if sizes[kind] >= _BROADCAST_BYTES:
            _broadcast(batches.pop(kind), mesh)
            del sizes[kind]
    for batch in batches.values():
        _broadcast(batch, mesh)


def _broadcast(tensors: list[torch.Tensor], mesh: DeviceMesh | None) -> None:
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    if mesh is not None:  # A script's own NCCL group cannot carry a model that is still on the CPU.
        flat = flat.to(mesh.device_type)
    for group in groups_of(mesh):
        first = 0 if group is None else dist.get_global_rank(group, 0)
        dist.broadcast(flat.view(torch.uint8), first, group)  # Bytes suit every backend.
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
