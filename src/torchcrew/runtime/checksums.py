"""A checksum of a tensor, for which little of it leaves its device."""

import zlib

import torch
from torch import Tensor

_ROW = 1024  # In words of four bytes.


def checksum(tensor: Tensor) -> int:
    """Equal for dense tensors of the same shape, type and bits. It waits for the device."""
    crc = zlib.crc32(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
    if tensor.is_meta or not tensor.numel():
        return crc
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % 4:
        flat = flat.clone(memory_format=torch.contiguous_format)
    content = flat.view(torch.uint8)
    if (length := len(content) // (4 * _ROW) * 4 * _ROW) > 16 * _ROW:
        # The sums of both rows and columns, so that the same values in another order differ.
        words = content[:length].view(torch.int32).view(-1, _ROW)
        sums = [words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
        content = torch.cat([*sums, content[length:]])
    # A copy: memory that NumPy has had is read whole at each call of autosave.
    return zlib.crc32(content.to("cpu", copy=True).numpy().data, crc)
