"""The native libraries of this process, read from the loader's own list. It needs glibc."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_size_t, c_void_p

_NEEDED, _STRTAB, _FINI, _FINI_ARRAY, _FINI_ARRAYSZ = 1, 5, 13, 26, 28  # From elf.h.
_LINKMAP = 2  # From dlfcn.h.


class _Library(ctypes.Structure):
    """The public part of `struct link_map`, to which a handle from dlopen points."""

    _fields_ = (
        ("base", c_size_t),
        ("path", c_char_p),
        ("dynamic", POINTER(c_size_t)),
        ("next", c_void_p),
    )


def destructors(is_wanted: Callable[[bytes], bool]) -> list[int]:
    """The functions that the loader calls last at an exit, for the libraries of these paths.

    They are in its order: a library's before those of the libraries that it needs. The libraries
    stay loaded from now on, so that the addresses remain valid.
    """
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = c_void_p
    seen: set[bytes | int] = set()
    backwards: list[int] = []

    def visit(name: bytes) -> None:
        handle = name not in seen and libc.dlopen(name, os.RTLD_NOLOAD | os.RTLD_LAZY)
        seen.add(name)
        if not handle or handle in seen:
            return
        seen.add(handle)
        library = _Library.from_address(handle)
        base, entries = library.base, _dynamic_entries(library)
        for strings in entries[_STRTAB]:  # On most processors the loader has added the base.
            for offset in entries[_NEEDED]:
                visit(ctypes.string_at(strings + offset + (base if strings < base else 0)))
        if is_wanted(library.path):
            backwards.extend(base + offset for offset in entries[_FINI])
            for offset, size in zip(entries[_FINI_ARRAY], entries[_FINI_ARRAYSZ], strict=False):
                array = c_size_t * (size // ctypes.sizeof(c_size_t))
                backwards.extend(array.from_address(base + offset))

    program = c_void_p()
    libc.dlinfo(c_void_p(libc.dlopen(None, os.RTLD_LAZY)), _LINKMAP, ctypes.byref(program))
    address = program.value
    while address:
        library = _Library.from_address(address)
        if b"/" in library.path:  # The program and the kernel's own library have no path.
            visit(library.path)
        address = library.next
    return backwards[::-1]


def _dynamic_entries(library: _Library) -> dict[int, list[int]]:
    entries, words, at = defaultdict(list), library.dynamic, 0
    while tag := words[at]:
        entries[tag].append(words[at + 1])
        at += 2
    return entries
