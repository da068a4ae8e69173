"""This host's addresses and interfaces, and which of them reach another host."""

import ipaddress
import socket


def interface_towards(address: str) -> str | None:
    """The name of the local interface that owns `address`, or else routes to it.

    `address` is a host name or an IP address. None means that it does not resolve or has no route.
    """
    source = source_address(address)
    if source is None:
        return None
    if is_loopback(source):  # The commonest case, in which importing psutil would slow a launch.
        for _, name in socket.if_nameindex():
            if name in ("lo", "lo0"):
                return name
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == source for entry in entries):
            return name
    return None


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


def is_loopback(address: str) -> bool:
    """Whether an IP address means "this host" wherever it is used."""
    return ipaddress.ip_address(address).is_loopback


def listen(port: int, *, loopback: bool) -> socket.socket:
    """A TCP listener for this host alone, or else for every address of either family."""
    if not loopback and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, backlog=socket.SOMAXCONN, dualstack_ipv6=True
        )
    return socket.create_server(("127.0.0.1" if loopback else "", port), backlog=socket.SOMAXCONN)


def _resolutions(address: str) -> list[tuple[int, str]]:
    try:
        found = socket.getaddrinfo(address.strip("[]"), None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return []
    found.sort(key=lambda entry: entry[0] != socket.AF_INET)
    return [(entry[0], str(entry[4][0])) for entry in found]
