"""Slurm's compressed lists of hosts and counts."""

import itertools
import math
import re

from torchcrew.errors import UsageError

_NAME = re.compile(r"(?:[\w.:%-]|\[[^\[\]]*\])+", re.ASCII)
_MOST = 1_000_000  # Far above any machine, and low enough that a typo cannot fill the memory.


def expand_hostlist(text: str) -> list[str]:
    """The names in a list such as `a,b[001,003],r[1-2]n[08-11]`, in order, with repeats."""
    try:
        if re.sub(r"[,\s]", "", _NAME.sub("", text)):
            raise ValueError("it has an unmatched bracket or a character that no host name has")
        return [host for name in _NAME.findall(text) for host in _expand_name(name)]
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
            raise UsageError(f'cannot read the counts "{text}": write them as in "2(x3),1"')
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
