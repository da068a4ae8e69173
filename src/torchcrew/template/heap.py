"""Fill the gaps in the template's heap, so that its forks put their new blocks on new pages.

A fork copies each page that it writes to, and the free blocks that imports leave are all over.
"""

import ctypes

_SIZES = (1 << 16, 4096, 1024, 256, 128, 64, 32)  # With glibc's header of 8 bytes.
_NEAR = 1 << 17
_MOST_BYTES = 1 << 25


def fill_gaps() -> None:
    """Give the whole free pages back to the system, and allocate the rest for good."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    malloc, end = libc.malloc, libc.sbrk
    malloc.restype = end.restype = ctypes.c_size_t
    libc.malloc_trim(0)
    for size in _SIZES:
        for _ in range(min(_MOST_BYTES // size, 20_000)):
            if abs(end(0) - malloc(size - 8)) < _NEAR + size:
                break
