"""Tensors in torch.distributed.checkpoint's layout, through its planners and its file storage.

Its `save` and `async_save` use collectives until the last byte is written. Taking the steps here
leaves none for the background, where they would race the script's and outlive its groups.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.storage import WriteResult

from torchcrew.checkpoint.failures import DamagedCheckpoint, run_on_all_ranks
from torchcrew.models.wrapped import shard_like
from torchcrew.runtime.groups import cpu_group
from torchcrew.runtime.identity import get_world_size, is_distributed, is_main
from torchcrew.torch_private.checkpoint_index import RECORD_CLASSES, file_name

INDEX = ".metadata"


class _RecordUnpickler(pickle.Unpickler):
    """An unpickler that builds torch's records about tensors, and refuses any other class."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and (module, name) not in RECORD_CLASSES:
            raise DamagedCheckpoint(
                f"its {INDEX} asks to run {module}.{name}, which torchcrew never writes"
            )
        return super().find_class(module, name)


def unpickle(path: Path) -> Any:
    """Read a pickle that may hold torch's records about tensors, and nothing else."""
    return _RecordUnpickler(io.BytesIO(path.read_bytes())).load()


class _Planner(dcp.DefaultSavePlanner):
    """torch's save planner, which writes a tensor's snapshot if one was taken."""

    def __init__(self) -> None:
        # Ranks hold copies under one key, and of HSDP's shards. One rank's, so that none are mixed.
        super().__init__(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        self.copies: dict[object, torch.Tensor] = {}

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        copy = self.copies.get(write_item.index)
        return super().resolve_data(write_item) if copy is None else copy


class _FileWriter(dcp.FileSystemWriter):
    """torch's file writer, with an index that every version of Python can open."""

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # torch's holds a Path, which other Pythons unpickle differently.


@dataclass
class TensorWriter:
    """The tensors that this rank is to write, and on rank 0 the index of all."""

    planner: _Planner
    writer: _FileWriter
    plan: dcp.SavePlan
    index: dcp.Metadata | None  # On rank 0.

    def snapshot(self) -> None:
        """Copy what this rank is to write, so that training can go on changing it."""
        for item in self.plan.items:
            tensor = self.planner.resolve_data(item)
            self.planner.copies[item.index] = tensor.detach().to("cpu", copy=True)

    def write(self) -> list[WriteResult]:
        try:
            results: list[WriteResult] = self.writer.write_data(self.plan, self.planner).wait()
        finally:
            self.planner.copies, self.planner.state_dict = {}, {}
        return results


def write_index(folder: Path, index: dcp.Metadata, results: list[list[WriteResult]]) -> None:
    _FileWriter(folder).finish(index, results)


def write_items(
    folder: Path, rank: int, items: list[dcp.WriteItem], content: Callable[[str], torch.Tensor]
) -> list[WriteResult]:
    """Write a rank's tensors with no word to the others. `content` gives each by its key."""
    planner: Any = _Planner()
    planner.resolve_data = lambda item: content(item.index.fqn)
    writer = _FileWriter(folder, per_thread_copy_ahead=0)
    plans = writer.prepare_global_plan([*[dcp.SavePlan([])] * rank, dcp.SavePlan(items)])
    return TensorWriter(planner, writer, plans[rank], None).write()


def index_of(items: list[list[dcp.WriteItem]]) -> dcp.Metadata:
    """From what each rank writes."""
    return _Planner().create_global_plan([dcp.SavePlan(each) for each in items])[1]


def plan_writer(tensors: dict[str, torch.Tensor], folder: Path, context: str) -> TensorWriter:
    """Agree with the other ranks on who writes what."""
    planner, writer = _Planner(), _FileWriter(folder, per_thread_copy_ahead=0)

    def local_plan() -> dcp.SavePlan:
        planner.set_up_planner(tensors, is_coordinator=is_main())
        return planner.create_local_plan()

    def global_plan() -> tuple[Any, dcp.Metadata | None]:
        if not is_main():
            return None, None
        shared_out, index = planner.create_global_plan(wishes)
        return writer.prepare_global_plan(shared_out), index

    wishes = [run_on_all_ranks(context, local_plan)]
    if is_distributed():
        own, wishes = wishes[0], wishes * get_world_size()
        dist.gather_object(own, wishes if is_main() else None, dst=0, group=cpu_group())
    plans, index = run_on_all_ranks(context, global_plan)
    mine: list[Any] = [plans and plans[0]]
    if is_distributed():
        dist.scatter_object_list(mine, plans, src=0, group=cpu_group())
    return TensorWriter(planner, writer, mine[0], index)


class TensorReader:
    """The stored tensors, and those that they are to be read into."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = unpickle(folder / INDEX)
        self._targets: dict[str, torch.Tensor] = {}
        self._held: dict[str, torch.Tensor] = {}
        if any(
            Path(name).name != name for name in map(file_name, self._index.storage_data.values())
        ):
            raise DamagedCheckpoint(f"its {INDEX} points outside the checkpoint")

    def hold(self, tensor: torch.Tensor) -> str:
        """A key under which `tensor` is read like a stored one."""
        key = f"/held/{len(self._held)}"
        self._held[key] = tensor
        return key

    def shape(self, key: str) -> torch.Size:
        if key in self._held:
            return self._held[key].shape
        size: torch.Size = self._index.state_dict_metadata[key].size
        return size

    def dtype(self, key: str) -> torch.dtype:
        if key in self._held:
            return self._held[key].dtype
        dtype: torch.dtype = self._index.state_dict_metadata[key].properties.dtype
        return dtype

    def into(self, key: str, target: torch.Tensor | None = None) -> torch.Tensor:
        """Have `read` fill `target`, by default a new tensor. A DTensor gets only its shard."""
        if target is None:
            target = torch.empty(self.shape(key), dtype=self.dtype(key), device="cpu")
        self._targets[key] = target
        return target

    def read(self) -> None:
        targets, self._targets = self._targets, {}
        for key in [key for key in targets if key in self._held]:
            target = targets.pop(key).detach()
            target.copy_(shard_like(self._held[key].detach(), target))
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        reader = dcp.FileSystemReader(self._folder)
        planner.set_up_planner(targets, self._index)
        reader.set_up_storage_reader(self._index, is_main())
        reader.read_data(planner.create_local_plan(), planner).wait()
