"""Asking an MPI launcher about its launch, without MPI."""

import ctypes
import ctypes.util
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

_PMIX_STRING = 3


def hydra_launch_id() -> str | None:
    """The address at which this launch's mpiexec listens. Hydra sets no variable that tells."""
    import psutil

    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            words = parent.cmdline()
            if "--control-port" in words[:-1]:
                return words[words.index("--control-port") + 1]
    return None


def broadcast_by_pmi(env: Mapping[str, str], value: str | None) -> str | None:
    """The value of the one rank that passes one, by the PMI-1 wire protocol. None if that fails.

    Hydra takes a task that speaks PMI and exits without "finalize" for a crash, and closes the
    channel at "finalize". So this works once, and MPI cannot start afterwards.
    """
    try:
        with socket.socket(fileno=os.dup(int(env["PMI_FD"]))) as channel:
            replies = channel.makefile("r")

            def ask(command: str) -> dict[str, str]:
                channel.sendall(f"cmd={command}\n".encode())
                return dict(word.partition("=")[::2] for word in replies.readline().split())

            with replies:
                ask("init pmi_version=1 pmi_subversion=1")
                space = ask("get_my_kvsname")["kvsname"]
                if value is not None:
                    ask(f"put kvsname={space} key=torchcrew value={value}")
                ask("barrier_in")
                reply = ask(f"get kvsname={space} key=torchcrew")
                ask("finalize")
    except (KeyError, ValueError, OSError):
        return None
    return reply.get("value") if reply.get("rc") == "0" else None


def first_host_from_pmix(env: Mapping[str, str]) -> str | None:
    """Rank 0's host, according to the PMIx server of Open MPI 5. None if it cannot be asked.

    A child asks, so that a library that does not match the server cannot harm this process, and
    MPI can still start here.
    """
    library = _pmix_library()
    if library is None:
        return None
    try:
        command = [sys.executable, "-I", "-S", __file__, library]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def _pmix_library() -> str | None:
    """The launcher's own copy if it can be seen, since that one matches its server."""
    import psutil

    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            for region in getattr(parent, "memory_maps", list)():  # macOS has no such call.
                if os.path.basename(region.path).startswith("libpmix.so"):
                    return str(region.path)
    return ctypes.util.find_library("pmix")


class _Process(ctypes.Structure):
    """PMIx's pmix_proc_t."""

    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    """The start of PMIx's pmix_value_t."""

    _fields_ = (("type", ctypes.c_uint16), ("string", ctypes.c_char_p))


def _print_first_host(library: str) -> None:
    pmix = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    process, value, none = _Process(), ctypes.POINTER(_Value)(), ctypes.c_size_t(0)
    if pmix.PMIx_Init(ctypes.byref(process), None, none) != 0:
        return
    process.rank = 0
    status = pmix.PMIx_Get(ctypes.byref(process), b"pmix.hname", None, none, ctypes.byref(value))
    if status == 0 and value.contents.type == _PMIX_STRING:
        print(value.contents.string.decode())
    pmix.PMIx_Finalize(None, none)


if __name__ == "__main__":
    _print_first_host(sys.argv[1])
