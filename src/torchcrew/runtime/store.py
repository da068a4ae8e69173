"""Host torch's key-value store. On one host it is for this user alone."""

import os
import socket
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from torchcrew.system.gate import guard
from torchcrew.system.network import LOOPBACK, listen
from torchcrew.system.other_users import refuse_open_store

_kept: list[object] = []  # A gate serves until this process ends, so its store must too.


def host_store(
    where: socket.socket | int, timeout: timedelta = timedelta(minutes=5), *, in_rank: bool = True
) -> dist.Store:
    """Serve on a listening socket, or on a port of every interface.

    A later store of this process on the same port shares this one, as torch's own do.
    """
    port, descriptor, gate = where, None, None
    if isinstance(where, socket.socket):
        address, port = where.getsockname()[:2]
        if address == LOOPBACK:
            if in_rank:  # Otherwise the agent has looked.
                refuse_open_store(os.environ)
            where, gate = guard(where)
        descriptor = where.detach()
    assert isinstance(port, int)
    if gate:
        gate.start_process() if in_rank else gate.start_thread()
    store = dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=descriptor,
        # Before torch 2.8, the libuv store refuses a socket that is already bound.
        use_libuv=descriptor is None or torch.__version__ >= "2.8",
    )
    if descriptor is not None:
        _kept.append((gate, store))
    return store


def host_privately(port: int) -> None:
    """Serve `port` on loopback. A store that this process then asks for there is this one."""
    with suppress(OSError):  # This process serves there already, or torch will say who does.
        host_store(listen(port, loopback=True))
