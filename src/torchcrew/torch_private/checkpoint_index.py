"""The records in torch.distributed.checkpoint's index, some of whose classes are private."""

from typing import Any

from torchcrew.errors import TorchcrewError
from torchcrew.torch_private.features import Feature, lacking

_DCP = "torch.distributed.checkpoint"
# The classes and functions that the index's pickle names, other than dtypes.
RECORD_CLASSES = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    (f"{_DCP}.filesystem", "_StorageInfo"),
    (f"{_DCP}.storage", "WriteResult"),
    (f"{_DCP}.metadata", "ChunkStorageMetadata"),
    (f"{_DCP}.metadata", "Metadata"),
    (f"{_DCP}.metadata", "MetadataIndex"),
    (f"{_DCP}.metadata", "StorageMeta"),
    (f"{_DCP}.metadata", "TensorProperties"),
    (f"{_DCP}.metadata", "TensorStorageMetadata"),
    (f"{_DCP}.metadata", "_MEM_FORMAT_ENCODING"),
}


def require_index() -> None:
    """Raise unless this torch has the records that checkpoints are stored with."""
    if names := lacking(Feature.CHECKPOINT_INDEX):
        raise TorchcrewError(
            f"this torch lacks {', '.join(names)}, which checkpoints need: upgrade torchcrew, or "
            "install an earlier torch"
        )


def file_name(location: Any) -> str:
    """The file that holds a tensor, from the `storage_data` of an index or a write result."""
    name: str = location.relative_path
    return name
