"""One rank's part in a save at a failure: what it still holds of a call, and writing that."""

import _thread
import queue
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from torchcrew.checkpoint.crash.call_record import CallRecord
from torchcrew.checkpoint.crash.fingerprints import Note
from torchcrew.checkpoint.crash.plan import Offer, Piece
from torchcrew.checkpoint.failures import CheckpointError, describe
from torchcrew.models.wrapped import is_dtensor

_DEVICE_SECONDS = 5.0


class HeldState:
    """Reads what one rank has noted, beside the script's own work on its devices."""

    def __init__(self, rank: int, with_inf: Collection[str]) -> None:
        self._rank, self._with_inf = rank, with_inf
        self._stuck: set[torch.device] = set()

    def open(self, records: Sequence[CallRecord]) -> None:
        """Give this thread new streams, since the script's may wait for a dead rank."""
        torch.set_grad_enabled(False)
        for device in {device for record in records for device in record.copies.devices}:
            answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
            _thread.start_new_thread(_find_stream, (device, answers))
            stream = None
            with suppress(queue.Empty):
                stream = answers.get(timeout=_DEVICE_SECONDS)
            if stream is None:
                self._stuck.add(device)
            else:
                torch.get_device_module(device).set_stream(stream)

    def offer(self, record: CallRecord, has_stepped: bool) -> Offer:
        if record.obstacle:
            return Offer(record.step, record.obstacle)
        meshes: dict[tuple[int, ...], int] = {}
        cause = "the device had failed or was stuck" if self._stuck else ""
        try:
            pieces = [self._piece(record, *each, meshes) for each in record.describe({})[1].items()]
        except Exception as error:  # noqa: BLE001 - The report tells it, below the failure.
            return Offer(record.step, cause or describe(error))
        layout = record.layout
        return Offer(
            record.step,
            pieces=pieces,
            meshes=list(meshes),
            has_parts=layout.has_parts,
            unshared=next(iter(layout.unshared), ""),
            cause=cause or ("the next optimizer step had begun" if has_stepped else ""),
            cut_short=record.awaits_body,
        )

    def content(self, record: CallRecord, note: Note, piece: Piece) -> Tensor:
        """What was offered as `piece`."""
        content = self._read(record, note)
        if content is None or note.digest_of(content) != piece.held:
            raise CheckpointError(f"{piece.key} changed while it was being saved")
        return content

    def _read(self, record: CallRecord, note: Note) -> Tensor | None:
        # zero_grad(set_to_none=False) leaves gradients that the next backward pass writes over.
        if note.notes is record.gradients and note.is_zero:
            return torch.zeros(note.shape, dtype=note.dtype, device="cpu")
        return note.read(self._stuck)

    def _piece(
        self, record: CallRecord, key: str, note: Note, meshes: dict[tuple[int, ...], int]
    ) -> Piece:
        content, sizes = self._read(record, note), tuple(note.shape)
        trains = id(note.tensor) in record.layout.trained
        if trains and content is not None and content.isnan().any():
            raise CheckpointError(f"{key} held NaN")
        if trains and content is not None and key not in self._with_inf and content.isinf().any():
            raise CheckpointError(f"{key} held Inf")
        whole, offsets, mesh = sizes, (0,) * len(sizes), (self._rank,)
        if is_dtensor(tensor := note.tensor):
            planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
            planner.set_up_planner({key: tensor})
            data: Any = planner.create_local_plan().items[0].tensor_data
            whole, offsets = tuple(data.size), tuple(data.chunk.offsets)
            mesh = tuple(tensor.device_mesh.mesh.flatten().tolist())
        # Samples do not show that another rank's tensor was the same, but a wrapper may.
        is_own = note.guard and record.layout.unshared
        return Piece(
            key=key,
            dtype=str(note.dtype).removeprefix("torch."),
            whole=whole,
            offsets=offsets,
            sizes=sizes,
            mesh=meshes.setdefault(mesh, len(meshes)),
            noted=note.digest + (f"/{self._rank}" if is_own else ""),
            held="" if content is None else note.digest_of(content),
            trains=trains,
        )


def _find_stream(device: torch.device, answers: "queue.SimpleQueue[Any]") -> None:
    """Answer with a stream on which a copy succeeds. On a stuck device this never returns."""
    try:
        module = torch.get_device_module(device)
        module.set_stream(stream := module.Stream(device))
        torch.empty(1, device=device).cpu()
    except RuntimeError:  # After a device's fault, every call to it fails.
        stream = None
    answers.put(stream)


def write_item(name: str, piece: Piece) -> dcp.WriteItem:
    chunk = dcp.ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.sizes))
    properties = TensorProperties(getattr(torch, piece.dtype))
    return dcp.WriteItem(
        MetadataIndex(name, piece.offsets),
        WriteItemType.TENSOR if piece.sizes == piece.whole else WriteItemType.SHARD,
        tensor_data=TensorWriteData(chunk, properties, torch.Size(piece.whole)),
    )
