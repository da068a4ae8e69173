"""The process that hosts torch's store for one attempt, on a socket that is already bound."""

import gc
import socket
import time
from typing import NoReturn

from torchcrew.protocol.channel import readable
from torchcrew.system.processes import name_process


def host(listener: int) -> NoReturn:
    name_process("torchcrew-store")
    gc.disable()
    try:
        import torch
        from torch.distributed import TCPStore
    except Exception:
        readable([listener], None)  # A run that never dials the store needs no working torch.
        raise

    sock = socket.socket(fileno=listener)
    port = sock.getsockname()[1]
    address = "::1" if sock.getsockname()[0] == "::1" else "127.0.0.1"
    _store = TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=sock.detach(),
        use_libuv=torch.__version__ >= "2.8",  # Before that, it refuses a bound socket.
    )
    while True:  # Until the template kills it.
        time.sleep(3600)
