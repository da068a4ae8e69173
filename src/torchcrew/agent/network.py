"""The store's socket, and the interfaces that ranks talk through."""

import os
import socket
from collections.abc import Mapping

from torchcrew.core.errors import UsageError
from torchcrew.core.network import interface_towards
from torchcrew.core.spec import RunSpec

LOOPBACK = "127.0.0.1"


def bind_store(spec: RunSpec, alone: bool) -> socket.socket:
    """Bound before any rank starts and never let go, so that nobody can take the port."""
    try:
        if alone and spec.master_addr in (None, LOOPBACK, "localhost"):
            return socket.create_server((LOOPBACK, spec.master_port), backlog=4096)
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(
            ("", spec.master_port), family=family, backlog=4096, dualstack_ipv6=both
        )
    except OSError as error:
        raise UsageError(
            f"cannot listen on port {spec.master_port}: {os.strerror(error.errno or 0)}. "
            "Leave --master-port out, and a free one is chosen"
        ) from None


def _interfaces() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def check_gloo_interfaces(env: Mapping[str, str]) -> None:
    value = env.get("GLOO_SOCKET_IFNAME", "")
    if value and any(name.partition(":")[0] not in _interfaces() for name in value.split(",")):
        raise UsageError(
            f'GLOO_SOCKET_IFNAME="{value}" is not an interface here. Gloo takes exact names, not '
            f"NCCL's patterns: unset it, or use one of {', '.join(_interfaces())}"
        )


def address_of(interface: str) -> str:
    import psutil

    entries = psutil.net_if_addrs().get(interface, [])
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in entries:
            if entry.family == family:
                return entry.address
    raise UsageError(
        f"--iface {interface}: no such interface has an address; there are "
        f"{', '.join(_interfaces())}"
    )


def interface_variables(spec: RunSpec, master_addr: str, env: Mapping[str, str]) -> dict[str, str]:
    if spec.interface:
        return {"GLOO_SOCKET_IFNAME": spec.interface, "NCCL_SOCKET_IFNAME": f"={spec.interface}"}
    if env.get("GLOO_SOCKET_IFNAME"):
        return {}
    # Left alone, Gloo advertises whatever the host's name resolves to, if it resolves at all.
    loopbacks = (name for name in _interfaces() if name in ("lo", "lo0"))
    interface = next(loopbacks, None) if master_addr == LOOPBACK else interface_towards(master_addr)
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}
