"""Checks of names, interfaces, and the settings that tell Gloo and NCCL which to use."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from torchcrew.checks.check import Verdict, fail, ok, warn
from torchcrew.checks.facts import HostFacts
from torchcrew.cluster.device_choice import read_request
from torchcrew.errors import UsageError
from torchcrew.system.network import is_loopback
from torchcrew.text import printable, some

_CHOICES = {
    "NCCL_DEBUG": ("VERSION", "WARN", "INFO", "ABORT", "TRACE", "NONE"),
    "GLOO_DEVICE_TRANSPORT": ("TCP", "TCP_TLS", "UV", "IBVERBS"),
}
_SLOWING = {
    "NCCL_P2P_DISABLE": "direct transfers between GPUs",
    "NCCL_SHM_DISABLE": "shared memory between GPUs",
    "NCCL_IB_DISABLE": "InfiniBand",
}
_RENAMED = ("NCCL_BLOCKING_WAIT", "NCCL_ASYNC_ERROR_HANDLING", "NCCL_DESYNC_DEBUG")
# NCCL has hundreds more, so a name is questioned only if it is very nearly one of these.
_OFTEN_MISSPELT = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_DEBUG", "NCCL_IB_HCA")


def names(host: HostFacts, first_host: str, host_count: int) -> Iterator[Verdict]:
    """torchcrew launch needs no name but those it starts on, so these only warn."""
    others = "torchrun, --direct and scripts under srun or mpiexec"
    if host.own_address is None:
        yield warn(
            f"its own name, {host.hostname}, does not resolve, which can hang torchrun",
            f"Add {host.hostname} to /etc/hosts. torchcrew launch works without it",
        )
    elif host_count == 1:
        yield ok(f"{host.hostname} resolves to {host.own_address}")
    elif is_loopback(host.own_address):
        yield warn(
            f"its own name resolves to {host.own_address}, which Gloo would give to other hosts",
            "Correct /etc/hosts, or set GLOO_SOCKET_IFNAME. torchcrew launch and tc.setup() set it",
        )
    elif host.first_host_address is None:
        yield warn(
            f"the first host's name, {first_host}, does not resolve",
            f"Add it to /etc/hosts, or give {others} its address in MASTER_ADDR",
        )
    else:
        yield ok("the hosts resolve their own names, and the first one's")


def interfaces(host: HostFacts, chosen: str | None, host_count: int) -> Iterator[Verdict]:
    """`chosen` is the value of --iface."""
    if chosen and (flaw := _flaw(host, chosen, host_count)):
        yield fail(f"--iface {chosen} {flaw}", f"Leave it out, or use {_usable(host)}")
    elif chosen or (host.route and (host_count == 1 or not _flaw(host, host.route, host_count))):
        name = chosen or host.route or ""
        yield ok(f"{name} ({some(host.interfaces[name].addresses[:1])})")
    elif host_count == 1:
        yield ok("one host needs only loopback")
    else:
        message = "no interface is known to lead to the other hosts"
        yield warn(message, f"Give --iface {_usable(host)}")


def _flaw(host: HostFacts, name: str, host_count: int) -> str:
    interface = host.interfaces.get(name)
    if interface is None:
        return "is not an interface"
    if not (interface.up and interface.addresses):
        return "has no address" if interface.up else "is down"
    if host_count > 1 and all(map(is_loopback, interface.addresses[:1])):
        return "is loopback, which other hosts cannot reach"
    return ""


def _usable(host: HostFacts) -> str:
    """The interfaces to suggest. The one that is known to work comes first."""
    found = [name for name in host.interfaces if not _flaw(host, name, 2)]
    found.sort(key=lambda name: name != host.route)
    return f"one of {some(found or host.interfaces, 8)}"


def settings(env: Mapping[str, str]) -> Iterator[Verdict]:
    """What is wrong on any host. A launch carries these variables to all of them."""
    try:
        read_request(env)
    except UsageError as error:
        yield fail(printable(str(error)), "Correct the variable, or unset it")
    ours = {k: printable(v) for k, v in sorted(env.items()) if k.startswith(("NCCL_", "GLOO_"))}
    for name, value in ours.items():
        if name in _CHOICES and value and value.upper() not in _CHOICES[name]:
            remedy = f"Unset it, or use one of {', '.join(_CHOICES[name])}"
            yield warn(f'{name}="{value}" is not understood', remedy)
        elif name in _RENAMED:
            yield warn(f"{name} is deprecated by torch", f"Rename it TORCH_{name}")
        elif name not in _OFTEN_MISSPELT and (
            close := get_close_matches(name, _OFTEN_MISSPELT, 1, 0.9)
        ):
            yield warn(f"nothing reads {name}", f"Did you mean {close[0]}?")
    listed = [f"{name}={value}" for name, value in ours.items()]
    yield ok(some(listed, 12) or "no NCCL_ or GLOO_ variable is set")


def settings_on_host(host: HostFacts, env: Mapping[str, str], host_count: int) -> Iterator[Verdict]:
    gloo = printable(env.get("GLOO_SOCKET_IFNAME", ""))
    flaws = [_flaw(host, name, host_count) for name in gloo.split(",") if gloo]
    if flaw := next(filter(None, flaws), ""):
        syntax = "Gloo takes exact names, not NCCL's patterns. " * (gloo[0] in "^=")
        remedy = f"{syntax}Unset it, so that torchcrew chooses, or use {_usable(host)}"
        yield fail(f'GLOO_SOCKET_IFNAME="{gloo}" {flaw}', remedy)
    uses_nccl = host.torch.accelerator == "cuda"
    if pattern := printable(env.get("NCCL_SOCKET_IFNAME", "")):
        matches = [name for name in host.interfaces if _matches(pattern, name)]
        if all(_flaw(host, name, host_count) for name in matches):
            message = f'NCCL_SOCKET_IFNAME="{pattern}" matches no interface that NCCL can use'
            yield (fail if uses_nccl else warn)(message, f"Unset it, or use {_usable(host)}")
    cards = printable(env.get("NCCL_IB_HCA", ""))
    if cards and host.infiniband and not any(_matches(cards, name) for name in host.infiniband):
        message = f'NCCL_IB_HCA="{cards}" matches no InfiniBand card, so NCCL will use sockets'
        yield warn(message, f"Unset it, or use one of {some(host.infiniband, 8)}")
    for name, what in _SLOWING.items():
        applies = name != "NCCL_IB_DISABLE" or (host.infiniband and host_count > 1)
        if uses_nccl and applies and env.get(name) == "1":
            remedy = f"Unset {name}, unless it works around a fault of this site"
            yield warn(f"{name}=1 turns off {what}", remedy)


def _matches(pattern: str, name: str) -> bool:
    """NCCL's syntax: a list of prefixes, after ^ to exclude them and = for whole names."""
    excludes, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    entries = tuple(entry.partition(":")[0] for entry in pattern.removeprefix("=").split(","))
    return (name in entries if pattern.startswith("=") else name.startswith(entries)) != excludes
