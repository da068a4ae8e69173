"""This host's addresses and interfaces, and which of them reach another host."""

import ipaddress
import socket
from collections.abc import Mapping

from torchcrew.errors import UsageError

LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 29000)  # Below the ephemeral ports, and torchrun's.
_TRIES = 8
_BACKLOG = 4096  # Some builds of Python put SOMAXCONN at 128, and every rank dials at once.


def bare_address(address: str) -> str:
    """An address as sockets and torch take it: without the brackets of `[::1]`, or spaces."""
    return address.strip().removeprefix("[").removesuffix("]")


def is_own_address(address: str) -> bool:
    """Whether a name or an IP address leads to this host."""
    target = resolve(address)
    return target is not None and (is_loopback(target) or source_address(target) == target)


def interface_towards(address: str) -> str | None:
    """The name of the local interface that owns `address`, or else routes to it.

    `address` is a host name or an IP address. None means that it does not resolve or has no route.
    """
    source = source_address(address)
    if source is None:
        return None
    if is_loopback(source):  # The commonest case, in which importing psutil would slow a launch.
        for name in interface_names():
            if name in ("lo", "lo0"):
                return name
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == source for entry in entries):
            return name
    return None


def interface_names() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def using_interface(name: str) -> dict[str, str]:
    """The variables that hold Gloo and NCCL to one interface."""
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}


def check_gloo_interfaces(env: Mapping[str, str], where: str = "here") -> None:
    if value := env.get("GLOO_SOCKET_IFNAME"):
        known = interface_names()
        if any(name.partition(":")[0] not in known for name in value.split(",")):
            raise UsageError(
                f'GLOO_SOCKET_IFNAME="{value}" is not an interface {where}. '
                "Gloo takes exact names, not NCCL's patterns: unset it, or use one of "
                f"{', '.join(known)}"
            )


def source_address(address: str) -> str | None:
    """The local IP address from which packets to `address` would leave."""
    for family, target in _resolutions(address):
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((target, 9))  # Asks the routing table, and sends nothing.
                return str(probe.getsockname()[0]).partition("%")[0]
        except OSError:
            continue
    return None


def resolve(address: str) -> str | None:
    """An IP address of a host, IPv4 if it has one."""
    return next((target for _, target in _resolutions(address)), None)


def own_addresses() -> tuple[str, ...]:
    """Where other hosts may find this one, the likeliest first: what its name resolves to."""
    import psutil

    found = [
        entry.address
        for family in (socket.AF_INET, socket.AF_INET6)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family == family and not entry.address.startswith(("127.", "::1", "fe80"))
    ]
    named = resolve(socket.gethostname())
    return tuple(sorted(found, key=lambda address: address != named)) or (LOOPBACK,)


def is_loopback(address: str) -> bool:
    """Whether an IP address means "this host" wherever it is used."""
    return ipaddress.ip_address(address).is_loopback


def listen(port: int, *, loopback: bool) -> socket.socket:
    """A TCP listener for this host alone, or else for every address of either family."""
    if not loopback and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
        )
    return socket.create_server((LOOPBACK if loopback else "", port), backlog=_BACKLOG)


def ports_for(key: str) -> list[int]:
    """A few ports, in the order of trying, that every process derives alike from `key`."""
    import hashlib  # It loads OpenSSL, which a launch on one host does without.

    digest = hashlib.sha256(key.encode()).digest()
    pairs = (digest[2 * index : 2 * index + 2] for index in range(_TRIES))
    return [_PORTS[int.from_bytes(pair, "big") % len(_PORTS)] for pair in pairs]


def _resolutions(address: str) -> list[tuple[int, str]]:
    try:
        found = socket.getaddrinfo(bare_address(address), None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return []
    found.sort(key=lambda entry: entry[0] != socket.AF_INET)
    return [(entry[0], str(entry[4][0])) for entry in found]
