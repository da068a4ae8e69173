"""Tell without torch whether a host can have accelerators."""

import ctypes
import glob

_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/dxg", "/dev/kfd", "/dev/dri/renderD*", "/dev/nvhost-*")


def may_have_accelerators() -> bool:
    """False only if torch would find none."""
    if any(glob.glob(pattern) for pattern in _DEVICE_FILES):
        return True
    # On a host without a screen, NVIDIA's files may not exist until the driver's first use.
    try:
        ctypes.CDLL("libcuda.so.1")  # Loading it does not start it.
    except OSError:
        return False
    return True
