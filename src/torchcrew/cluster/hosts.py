"""Hosts as people name them: in a host file, in --hosts, or in one of Slurm's host lists."""

import ipaddress
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import msgspec

from torchcrew.errors import UsageError
from torchcrew.system.network import is_own_address
from torchcrew.text import say_once

# Each is above the largest machine, and low enough that a typing mistake cannot fill the memory.
MOST_HOSTS = 200_000
MOST_RANKS = 2_000_000
MOST_PER_HOST = 10_000
_FILE_MB = 64
_LONGEST_NAME = 255

_NAME = re.compile(r"\w[\w-]*(\.[\w-]+)*", re.ASCII)
_USER = re.compile(r"\w[\w.-]*", re.ASCII)
_LIST_ENTRY = re.compile(r"(?:[\w.:%-]+|\[[^\[\]]*\])+", re.ASCII)
_UP_TO_COMMA = re.compile(r"(?:[^,\[]+|\[[^\[\]]*\]|\[)+")
_FORMS = 'write one host as "node1", "node1 slots=4" or "node1:4"'
_TOO_MANY = f"it is over the limit of {MOST_HOSTS:,} hosts"

# What Open MPI and Hydra allow after a host's name, by its meaning.
_FIELDS = {
    **dict.fromkeys(("slots", "count", "cpu"), "slots"),
    **{name.format(n): "max" for n in ("slots", "count", "cpu") for name in ("max_{}", "{}_max")},
    **dict.fromkeys(("user", "username", "user_name"), "user"),
}
# Without these, a run would reach another machine, or use another network.
_REFUSED_FIELDS = {
    "port": "give ssh the port with Port in ~/.ssh/config, or TORCHCREW_SSH='ssh -p PORT'",
    "ifhn": "choose the network with --iface",
}


class Host(msgspec.Struct, frozen=True):
    """A host, and how many ranks were asked of it. None leaves that to the launch."""

    name: str
    slots: int | None = None


def same_host(a: str, b: str) -> bool:
    """Whether two names mean one host: letter case, a user and a missing domain do not count."""
    a, b = _bare(a), _bare(b)
    return a == b or a in _shorter_names(b) or b in _shorter_names(a)


def is_this_host(name: str, env: Mapping[str, str] = os.environ) -> bool:
    """With a user before it, a name leads to another account, and so counts as elsewhere."""
    if "@" in name:
        return False
    name = _bare(name)
    loopback = ("localhost.localdomain", "127.0.0.1", "::1")
    own = [_bare(n) for n in (*loopback, os.uname().nodename, env.get("SLURMD_NODENAME")) if n]
    if any(name == each or name in _shorter_names(each) for each in own):
        return True
    # Our name with a domain that we do not know as ours may be another site's host.
    return any(each in _shorter_names(name) for each in own) and is_own_address(name)


def read_hostfile(path: str | os.PathLike[str]) -> list[Host]:
    """The hosts of an Open MPI, MPICH or PBS host file, in the order of their first lines."""
    from torchcrew.system.text_files import check_encoding, read_text  # Few launches need it.

    try:
        with open(os.path.expanduser(path), "rb") as file:
            text = read_text(file, _FILE_MB)
    except OSError as error:
        raise UsageError(f"cannot read the host file {path}: {error.strerror}") from None
    if text.count("\n") > MOST_RANKS:
        raise UsageError(f"the host file {path} is over the limit of {MOST_RANKS:,} lines")
    entries = [line.partition("#")[0].strip(" \t\xa0\ufeff\x1a") for line in text.split("\n")]
    check_encoding("".join(entries), path)  # A comment may be in any.
    if not any(entries):
        raise UsageError(f"the host file {path} names no host; {_FORMS}")
    return _hosts(entries, lambda entry: f"{path}, line {entries.index(entry) + 1}")


def parse_hosts(text: str, source: str = "--hosts") -> list[Host]:
    """The hosts of a value such as "a,b:2,node[01-04]"."""
    entries = [entry.strip() for entry in _UP_TO_COMMA.findall(text.replace("\n", ","))]
    if not any(entries):
        raise UsageError(f'{source} {_quoted(text)} names no host; write it as "node1,node2:4"')
    return _hosts(entries, lambda _: source)


def expand_hostlist(text: str) -> list[str]:
    """The names in a list such as `a,b[001,003],r[1-2]n[08-11]`, in order, with repeats."""
    try:
        if re.sub(r"[,\s]", "", _LIST_ENTRY.sub("", text)):
            raise ValueError("it has an unmatched bracket or a character that no host name has")
        names: list[str] = []
        for pattern in _LIST_ENTRY.findall(text):
            names += _expand_name(pattern, MOST_HOSTS - len(names))
        return names
    except ValueError as error:
        raise UsageError(
            f'cannot read the host list {_quoted(text)}: {error}; write it as in "a,node[01-04,07]"'
        ) from None


def expand_counts(text: str) -> list[int]:
    """One count for each host, from a list such as `2(x2),1`."""
    counts: list[int] = []
    cause = f"cannot read the counts {_quoted(text)}"
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,18})(?:\(x(\d{1,18})\))?\s*", item)
        if not match:
            raise UsageError(cause, 'write them as in "2(x3),1"')
        if len(counts) + int(match[2] or 1) > MOST_HOSTS:
            raise UsageError(f"{cause}: {_TOO_MANY}")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _expand_name(pattern: str, most: int) -> Iterator[str]:
    pieces = re.split(r"\[(.*?)\]", pattern, flags=re.DOTALL)  # The odd ones were in brackets.
    ranges = [list(map(_range, piece.split(","))) for piece in pieces[1::2]]
    if sum(map(len, pieces[::2])) + sum(max(w for _, w in each) for each in ranges) > _LONGEST_NAME:
        raise ValueError(f"a name is over the limit of {_LONGEST_NAME} characters")
    if math.prod(sum(len(numbers) for numbers, _ in each) for each in ranges) > most:
        raise ValueError(_TOO_MANY)
    choices = ([str(n).zfill(width) for numbers, width in each for n in numbers] for each in ranges)
    return itertools.starmap("{}".join(pieces[::2]).format, itertools.product(*choices))


def _range(item: str) -> tuple[range, int]:
    """The numbers, and the width to which they are padded."""
    match = re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", item)
    if not match:
        raise ValueError(f"{_quoted(item)} is neither a number nor a range")
    if not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise ValueError(f"the range {_quoted(item)} runs backwards")
    return numbers, len(match[1])


def _hosts(entries: list[str], place: Callable[[str], str]) -> list[Host]:
    """One Host for each machine, under its first spelling, with its mentions added up."""

    def refusal(entry: str, problem: object) -> UsageError:
        return UsageError(f"{place(entry)}: {_quoted(entry)}: {problem}")

    mentions: list[tuple[Host, str, str]] = []  # With the bare name, and the entry.
    for entry, repeats in Counter(filter(None, entries)).items():
        try:
            names, slots = _read_entry(entry, MOST_HOSTS - len(mentions))
        except UsageError as error:
            raise refusal(entry, error) from None
        slots = slots if repeats == 1 else (slots or 1) * repeats
        mentions += [(Host(name, slots), _bare(name), entry) for name in names]
    longest = _longest_names({bare: entry for _, bare, entry in mentions}, refusal)
    machines: dict[str, Host] = {}
    for host, bare, entry in mentions:
        if first := machines.get(longest[bare]):
            # Of two spellings, the one in small letters is likelier to be the real one.
            name = host.name if host.name == first.name.lower() else first.name
            host = Host(name, (first.slots or 1) + (host.slots or 1))
        if (host.slots or 1) > MOST_PER_HOST:
            raise refusal(entry, f"{host.name} is over the limit of {MOST_PER_HOST:,} slots")
        machines[longest[bare]] = host
    return list(machines.values())


def _longest_names(
    entries: Mapping[str, str], refusal: Callable[[str, str], UsageError]
) -> dict[str, str]:
    """For each name, the one with the most of its domain. `entries` says where each is written."""
    longest = {name: name for name in entries}
    for name in entries:
        for short in filter(entries.__contains__, _shorter_names(name)):
            if not same_host(name, longest[short]):
                three = short, longest[short], name
                question = f"which of {', '.join(sorted(three))} are one host?"
                last = max(three, key=list(entries).index)
                raise refusal(entries[last], f"{question} Write each name in full")
            longest[short] = max(longest[short], name, key=len)
    return longest


def _read_entry(entry: str, most: int) -> tuple[list[str], int | None]:
    pattern, *settings = re.sub(r" ?([=:]) ?", r"\1", " ".join(entry.split())).split() or [""]
    user, pattern, count = _split_host(pattern)
    fields = _fields(settings, {} if count is None else {"slots": count})
    counts = [_count(fields[key]) for key in ("slots", "max") if key in fields]
    parts = _UP_TO_COMMA.findall(pattern) or [pattern]
    if counts and len(parts) > 1:
        raise UsageError("the count may be for one host or for each; give each host its own line")
    names: list[str] = []
    for part in parts:
        names += expand_hostlist(part) if "[" in part else [part]
        if len(names) > most:
            raise UsageError(_TOO_MANY)
    checked = partial(_checked_name, fields.get("user", user))
    return list(map(checked, names)), counts[0] if counts else None


def _split_host(text: str) -> tuple[str | None, str, str | None]:
    """The parts of `user@host:count`, where the host may be an IPv6 address."""
    user, at, host = text.rpartition("@")
    count = None
    if (bracketed := re.fullmatch(r"\[([^\]]*)\](?::(.*))?", host)) and _address(bracketed[1]):
        host, count = bracketed.groups()
    elif ":" in host and not _address(host):
        host, _, count = host.partition(":")
    return user if at else None, host, count


def _fields(settings: list[str], fields: dict[str, str]) -> dict[str, str]:
    for setting in settings:
        key, equals, value = setting.partition("=")
        key = key.lower().replace("-", "_")
        if equals and key in _REFUSED_FIELDS:
            raise UsageError(f"{key}= cannot be used; remove it, and {_REFUSED_FIELDS[key]}")
        if equals and key == "binding":
            say_once(
                "binding= after a host's name is not used: ranks are bound to CPUs only under "
                "--direct, by mpiexec's own settings"
            )
        elif not equals or key not in _FIELDS:
            raise UsageError(f"{_quoted(setting)} is not understood after a host's name; {_FORMS}")
        elif fields.setdefault(_FIELDS[key], value) != value:
            what = "users" if _FIELDS[key] == "user" else "slot counts"
            raise UsageError(f"it gives two {what}; keep one")
    return fields


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) == 0:
        raise UsageError('the slot count must be a whole number above 0, as in "node2 slots=4"')
    return int(text)


def _checked_name(user: str | None, name: str) -> str:
    """It keeps its letter case, by which ssh matches aliases and schedulers their nodes."""
    name = name.removesuffix(".")
    if name.startswith("-"):  # ssh and mpiexec would take it for an option.
        raise UsageError("a host's name cannot start with a dash")
    if len(name) + len(user or "") > _LONGEST_NAME:
        raise UsageError(f"a name is over the limit of {_LONGEST_NAME} characters")
    if (re.fullmatch(r"[\d.]+", name) or not _NAME.fullmatch(name)) and not _address(name):
        raise UsageError(f'"{name}" is not a host name or an address; {_FORMS}')
    if user is not None and not _USER.fullmatch(user):
        raise UsageError(f'"{user}" is not a user\'s name; {_FORMS}')
    return f"{user}@{name}" if user else name


def _bare(name: str) -> str:
    name = name.rpartition("@")[2].lower().removesuffix(".")
    return _address(name.strip("[]")) or name


def _shorter_names(name: str) -> list[str]:
    """`a` and `a.b`, for `a.b.c`."""
    if "." not in name or _address(name):
        return []
    return [name[:at] for at, char in enumerate(name) if char == "."]


def _address(name: str) -> str | None:
    """The usual spelling of an IP address, if it is one."""
    if ":" not in name and not name[:1].isdigit():
        return None
    try:
        return str(ipaddress.ip_address(name))
    except ValueError:
        return None


def _quoted(text: str) -> str:
    return f'"{text}"' if len(text) <= 200 else f'"{text[:200]}..."'
