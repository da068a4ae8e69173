"""The store's socket, and the interfaces that ranks talk through."""

import os
import socket
from collections.abc import Mapping

from torchcrew.errors import UsageError
from torchcrew.protocol.spec import RunSpec
from torchcrew.system.network import (
    LOOPBACK,
    interface_names,
    interface_towards,
    listen,
    using_interface,
)


def bind_store(spec: RunSpec, alone: bool) -> socket.socket:
    """Bound before any rank starts and never let go, so that nobody can take the port."""
    private = alone and spec.master_addr in (None, LOOPBACK, "localhost")
    try:
        return listen(spec.master_port, loopback=private)
    except OSError as error:
        raise UsageError(
            f"cannot listen on port {spec.master_port}: {os.strerror(error.errno or 0)}. "
            "Leave --master-port out, and a free one is chosen"
        ) from None


def address_of(interface: str) -> str:
    import psutil

    entries = psutil.net_if_addrs().get(interface, [])
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in entries:
            if entry.family == family:
                return entry.address
    raise UsageError(
        f"--iface {interface}: no such interface has an address; there are "
        f"{', '.join(interface_names())}"
    )


def interface_variables(spec: RunSpec, master_addr: str, env: Mapping[str, str]) -> dict[str, str]:
    if spec.interface:
        return using_interface(spec.interface)
    if env.get("GLOO_SOCKET_IFNAME"):
        return {}
    # Left alone, Gloo advertises whatever the host's name resolves to, if it resolves at all.
    interface = interface_towards(master_addr)
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}
