"""The values of a launch's options: from their text, and back to it."""

import argparse
import math
import re
import shlex
import signal
from typing import Any

from torchcrew.cluster.hosts import MOST_HOSTS, MOST_PER_HOST


def whole_number(least: int, most: int = 10**7) -> Any:
    def convert(text: str) -> int:
        if text.isdecimal() and float(text) > most:
            raise argparse.ArgumentTypeError(f"{text:.40} is over the limit of {most:,}")
        if not (text.isdecimal() and float(text) >= least):
            raise argparse.ArgumentTypeError(f"{text!r} must be a whole number of at least {least}")
        return int(float(text))

    return convert


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = -1
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} must be a number of seconds, such as 20")
    return value


def per_host(text: str) -> int | str:
    if text in ("auto", "cpu", "gpu", "xpu"):
        return text
    if not text.isdecimal() or float(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} must be at least 1, or auto, cpu, gpu or xpu")
    return int(whole_number(1, MOST_PER_HOST)(text))


def nodes(text: str) -> str:
    found = re.fullmatch(r"(\d+)(?::(\d+))?", text)
    counts = (
        [whole_number(0, MOST_HOSTS)(each) for each in found.groups(found[1])] if found else [0, 0]
    )
    if not 0 < counts[0] <= counts[1]:
        raise argparse.ArgumentTypeError(f"{text!r} must be a count such as 2, or a range: 1:4")
    return text


def streams(text: str) -> dict[int, int]:
    if not re.fullmatch(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} must be 1 (stdout), 2 (stderr) or 3 (both), or by local rank, as in 0:1,1:3"
        )
    pairs = (part.rpartition(":") for part in text.split(","))
    return {int(rank or -1): int(mask) for rank, _, mask in pairs}


def local_ranks(text: str) -> tuple[int, ...] | None:
    if not re.fullmatch(r"(\d+(,\d+)*)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} must be local ranks, as in 0,1")
    return tuple(map(int, text.split(","))) if text else None


def signals(text: str) -> tuple[int, ...]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
            raise argparse.ArgumentTypeError(f"{name!r} is no signal that can be handled")
    return tuple(signal.Signals[name] for name in names)


def packages(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} must name packages, as in transformers,scipy")
    return names


def command_line(text: str) -> str:
    try:
        if shlex.split(text):
            return text
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be split into words: {error}") from None
    raise argparse.ArgumentTypeError("it is empty; give its words, or leave it out")


def starter_option(text: str) -> tuple[str]:
    starter_words(text)
    return (text,)


def starter_words(text: str) -> list[str]:
    """--name=value is one word, whatever its value holds. "-p 2222" is two."""
    return [text] if re.match(r"--[\w-]+=", text) else shlex.split(command_line(text))


def switch(text: str) -> bool | None:
    if text.lower() not in ("0", "1", "false", "true"):
        raise argparse.ArgumentTypeError(f"{text!r} must be 0 or 1")
    return text.lower() in ("1", "true") or None


def to_text(value: object) -> str:
    """The inverse of the functions above."""
    match value:
        case signal.Signals():
            return value.name
        case tuple():
            return ",".join(map(to_text, value))
        case dict():
            return ",".join(f"{k}:{v}" if k >= 0 else str(v) for k, v in value.items())
        case float():
            return str(value).removesuffix(".0")  # torchrun takes whole seconds only.
    return str(value)
