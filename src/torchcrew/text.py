"""Our messages: how they write lists, ranks and signals, and how they are printed."""

import functools
import signal
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
_MOST_RANGES = 12


def some(names: Iterable[object], most: int = 4) -> str:
    """Such as "a, b, c, d and 12 more"."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if listed[most:] else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Such as "CPU 3", or "CPUs 0, 2-7"."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(low) if low == high else f"{low}-{high}" for low, high in runs]
    if len(parts) > _MOST_RANGES:
        parts[_MOST_RANGES:] = [f"... ({len(ordered)} in all)"]
    return f"{noun}{'s' * (len(ordered) != 1)} {', '.join(parts)}"


def rank_list(numbers: Iterable[int]) -> str:
    return numbered("rank", numbers)


def subject(numbers: Iterable[int], singular: str = "", plural: str = "") -> str:
    """The start of a sentence, with the verb that agrees: "Ranks 0, 2 wait"."""
    ranks = set(numbers)
    return f"{numbered('Rank', ranks)} {singular if len(ranks) == 1 else plural}".rstrip()


def headline(rank: int, host: str, what: str, likely: bool = False) -> str:
    return f"Root cause: rank {rank} on {host} {'(likely) ' if likely else ''}{what}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def how_it_ended(status: int) -> str:
    """Of a process. A negative status is a signal's."""
    return f"was killed by {signal_name(-status)}" if status < 0 else f"exited with status {status}"


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def shortened(lines: Sequence[str], most: int) -> list[str]:
    """At most `most` lines. The last ones say the most, so more of them are kept."""
    lines = [line if len(line) <= 1000 else f"{line[:1000]}..." for line in lines]
    if len(lines) <= most:
        return lines
    head = (most - 1) // 3
    tail = most - 1 - head
    return [*lines[:head], f"  ... {len(lines) - head - tail} more lines", *lines[-tail:]]


def printable(text: str) -> str:
    """Undecodable file names and arguments leave surrogates, which cannot be sent."""
    return text.encode(errors="backslashreplace").decode()


def visible(name: str) -> str:
    """The name with control characters spelt out, so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def as_text(value: object) -> str:
    """An option's value, where a list has commas."""
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def say(text: str) -> None:
    """Print one of torchcrew's own lines. It goes to stderr, so that stdout is the ranks' alone."""
    # One write, so that the lines of several ranks do not tear each other.
    print(f"torchcrew: {text}\n", end="", file=sys.stderr, flush=True)


@functools.cache
def say_once(text: str) -> None:
    say(text)


GO_ON = "To go on from its last checkpoint, run the same command again"


def stopped_early(number: int, go_on: str = GO_ON) -> str:
    return f"the run was stopped by {signal_name(number)} before its end. {go_on}"
