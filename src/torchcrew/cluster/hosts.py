"""Hosts as people name them: in a host file, in --hosts, or in one of Slurm's host lists."""

import ipaddress
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from torchcrew.errors import UsageError

_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w-]*(\.[\w-]+)*", re.ASCII)
_LIST_ENTRY = re.compile(r"(?:[\w.:%-]|\[[^\[\]]*\])+", re.ASCII)
_MOST = 1_000_000  # Far above any machine, and low enough that a typo cannot fill the memory.
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_FORMS = 'write one host as "node1", "node1 slots=4" or "node1:4"'


class Host(msgspec.Struct, frozen=True):
    """A host, and how many ranks were asked of it. None leaves that to the launch."""

    name: str
    slots: int | None = None


# A host as it was written, and where: the start of an error message about it.
_Mention = tuple[Host, str]


def same_host(a: str, b: str) -> bool:
    """Whether two names mean one host: letter case, a user and a missing domain do not count."""
    a, b = _bare(a), _bare(b)
    if _is_address(a) or _is_address(b):
        return a == b
    return a == b or a.startswith(b + ".") or b.startswith(a + ".")


def is_this_host(name: str, env: Mapping[str, str] = os.environ) -> bool:
    """With a user before it, a name leads to another account, and so counts as elsewhere."""
    own = ("localhost", "127.0.0.1", os.uname().nodename, env.get("SLURMD_NODENAME"))
    return "@" not in name and any(same_host(name, each) for each in own if each)


def read_hostfile(path: str | os.PathLike[str], *, keep_case: bool = False) -> list[Host]:
    """The hosts of an Open MPI, MPICH or PBS host file, in the order of their first lines."""
    import webencodings  # Few launches read a host file.

    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the host file {path}: {error.strerror}") from None
    # A comment may be in any encoding. A name that is damaged here is refused with its line.
    text, _ = webencodings.decode(data, "utf-8", errors="replace")
    mentions: list[_Mention] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if entry := line.partition("#")[0].strip(" \t\xa0\ufeff\x1a"):
            mentions += _mentions(entry, f'{path}, line {number}: "{entry}"', keep_case)
    if not mentions:
        raise UsageError(f"the host file {path} names no host; {_FORMS}")
    return _merge(mentions)


def parse_hosts(text: str) -> list[Host]:
    """The hosts of a value such as "a,b:2,node[01-04]"."""
    entries = [entry.strip() for entry in _COMMA_OUTSIDE_BRACKETS.split(text.replace("\n", ","))]
    mentions = [
        mention
        for entry in filter(None, entries)
        for mention in _mentions(entry, f'--hosts: "{entry}"', keep_case=False)
    ]
    if not mentions:
        raise UsageError(f'--hosts "{text}" names no host; write it as "node1,node2:4"')
    return _merge(mentions)


def expand_hostlist(text: str) -> list[str]:
    """The names in a list such as `a,b[001,003],r[1-2]n[08-11]`, in order, with repeats."""
    try:
        if re.sub(r"[,\s]", "", _LIST_ENTRY.sub("", text)):
            raise ValueError("it has an unmatched bracket or a character that no host name has")
        return [host for name in _LIST_ENTRY.findall(text) for host in _expand_name(name)]
    except ValueError as error:
        raise UsageError(
            f'cannot read the host list "{text}": {error}; write it as in "a,node[01-04,07]"'
        ) from None


def expand_counts(text: str) -> list[int]:
    """One count for each host, from a list such as `2(x2),1`."""
    counts: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d+)(?:\(x(\d{1,6})\))?\s*", item)
        if not match:
            raise UsageError(f'cannot read the counts "{text}"', 'write them as in "2(x3),1"')
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _expand_name(name: str) -> list[str]:
    pieces = re.split(r"\[(.*?)\]", name, flags=re.DOTALL)  # The odd ones were in brackets.
    choices = [_numbers(piece) if i % 2 else [piece] for i, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > _MOST:
        raise ValueError(f"it names more than {_MOST:,} hosts")
    return ["".join(parts) for parts in itertools.product(*choices)]


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        match = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", item)
        if not match:
            raise ValueError(f'"{item}" is neither a number nor a range')
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise ValueError(f'the range "{item}" runs backwards')
        if last - first > _MOST:
            raise ValueError(f"it names more than {_MOST:,} hosts")
        numbers += [str(number).zfill(len(match[1])) for number in range(first, last + 1)]
    return numbers


def _mentions(entry: str, where: str, keep_case: bool) -> Iterator[_Mention]:
    try:
        pattern, slots = _split_count(entry)
        for part in [part for part in _COMMA_OUTSIDE_BRACKETS.split(pattern) if part] or [pattern]:
            for name in expand_hostlist(part) if "[" in part else [part]:
                yield Host(_checked_name(name, keep_case), slots), where
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def _split_count(entry: str) -> tuple[str, int | None]:
    pattern, *settings = re.sub(r"\s*([=:])\s*", r"\1", entry).split() or [""]
    counts: dict[str, int] = {}
    if bracketed := re.fullmatch(r"\[(.*:.*)\](?::(.*))?", pattern):  # IPv6, as in [fd00::1]:4
        pattern = bracketed[1]
        if bracketed[2] is not None:
            counts["slots"] = _count(bracketed[2])
    elif ":" in pattern and not _is_address(pattern):
        pattern, _, count = pattern.partition(":")
        counts["slots"] = _count(count)
    for setting in settings:
        key, equals, value = setting.lower().replace("-", "_").partition("=")
        if not equals or key not in ("slots", "max_slots"):
            raise UsageError(f'"{setting}" is not understood after a host\'s name; {_FORMS}')
        if counts.setdefault(key, _count(value)) != _count(value):
            raise UsageError("it gives two slot counts; keep one")
    if counts and _COMMA_OUTSIDE_BRACKETS.search(pattern):
        raise UsageError("the count may be for one host or for each; give each host its own line")
    return pattern, counts.get("slots", counts.get("max_slots"))


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) == 0:
        raise UsageError('the slot count must be a whole number above 0, as in "node2 slots=4"')
    return int(text)


def _checked_name(name: str, keep_case: bool) -> str:
    name = name.removesuffix(".")
    if name.startswith("-"):  # ssh and mpiexec would take it for an option.
        raise UsageError("a host's name cannot start with a dash")
    numeric = re.fullmatch(r"[\d.]+", name)
    if not _is_address(name) and (numeric or not _NAME.fullmatch(name)):
        raise UsageError(f'"{name}" is not a host name or an address; {_FORMS}')
    user, at, host = name.rpartition("@")
    return name if keep_case else user + at + host.lower()


def _merge(mentions: Iterable[_Mention]) -> list[Host]:
    """One Host for each machine, under its first spelling, with its mentions added up."""
    machines: list[list[Host]] = []
    by_short_name: dict[str, list[list[Host]]] = {}  # Keeps a file of thousands linear.
    for host, where in mentions:
        bare = _bare(host.name)
        candidates = by_short_name.setdefault(bare if _is_address(bare) else bare.split(".")[0], [])
        related = [m for m in candidates if any(same_host(host.name, h.name) for h in m)]
        if not related:
            machines.append([host])
            candidates.append(machines[-1])
        elif len(related) == 1 and all(same_host(host.name, h.name) for h in related[0]):
            related[0].append(host)
        else:
            names = ", ".join(sorted({h.name for m in related for h in m} | {host.name}))
            raise UsageError(f"{where}: which of {names} are one host? Write each name in full")
    return [
        Host(first.name, sum(h.slots or 1 for h in (first, *rest))) if rest else first
        for first, *rest in machines
    ]


def _bare(name: str) -> str:
    return name.rpartition("@")[2].lower().removesuffix(".")


def _is_address(name: str) -> bool:
    if ":" not in name and not name[:1].isdigit():
        return False
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
