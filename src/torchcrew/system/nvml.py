"""The memory and load of this host's NVIDIA GPUs. NVML tells them without a CUDA context."""

import ctypes
import functools
from contextlib import suppress

from torchcrew.system.resources import Gpu

_SUCCESS = 0
_UUID_BYTES = 96


def gpus() -> dict[str, Gpu]:
    """By UUID, as torch writes it. There are none without NVIDIA's driver."""
    with suppress(OSError, AttributeError):
        return {uuid: _read(handle) for uuid, handle in _handles().items()}
    return {}


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libnvidia-ml.so.1")
    if status := library.nvmlInit_v2():
        raise OSError(f"NVML does not start: error {status}")
    return library


def _handles() -> dict[str, ctypes.c_void_p]:
    library, count, found = _library(), ctypes.c_uint(), {}
    library.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        handle, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(_UUID_BYTES)
        if library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == _SUCCESS:
            library.nvmlDeviceGetUUID(handle, uuid, _UUID_BYTES)
            found[uuid.value.decode().removeprefix("GPU-")] = handle
    return found


def _read(handle: ctypes.c_void_p) -> Gpu:
    memory, percent = (ctypes.c_ulonglong * 3)(), (ctypes.c_uint * 2)()
    has_memory = _library().nvmlDeviceGetMemoryInfo(handle, memory) == _SUCCESS
    has_load = _library().nvmlDeviceGetUtilizationRates(handle, percent) == _SUCCESS
    total, _, used = memory if has_memory else (None, None, None)
    return Gpu(used, total, percent[0] / 100 if has_load else None)
