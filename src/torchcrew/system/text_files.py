"""Reads the text files that people write or save again.

They are UTF-8, or what their byte-order mark says. Any kind of line end is read as a newline.
"""

import io
import itertools
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import webencodings

from torchcrew.errors import UsageError

_BLOCK = 1 << 16


def read_text(file: BinaryIO, limit_mb: int) -> str:
    """The whole text. Bytes that do not decode stay as surrogates, for `check_encoding`."""
    blocks, size = [], 0
    for block in _blocks(file):
        blocks.append(block)
        if (size := size + len(block)) > limit_mb << 20:
            raise UsageError(
                f"{file.name} is over the limit of {limit_mb} MB; is it the right file?"
            )
    return "".join(blocks)


def read_json(file: BinaryIO, limit_mb: int) -> str:
    """The text of a JSON file, which has no comments and so must decode throughout."""
    text = read_text(file, limit_mb).rstrip("\x1a")
    check_encoding(text, file.name)
    return text


def read_lines(file: BinaryIO, limit_mb: int) -> Iterator[str]:
    """The lines with their ends, of a file of any size. The limit is for one line."""
    pending: list[str] = []
    for block in _blocks(file):
        *ended, rest = block.split("\n")
        for part in ended:
            yield "".join([*pending, part, "\n"])
            pending = []
        pending.append(rest)
        if len(pending) * _BLOCK > limit_mb << 20:
            raise UsageError(f"{file.name} has a line over the limit of {limit_mb} MB")
    if last := "".join(pending):
        yield last


def check_encoding(text: str, where: object) -> None:
    if "\0" in text or not (text.isascii() or text.encode(errors="replace").decode() == text):
        raise _wrong_encoding(where)


def _blocks(file: BinaryIO) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    data = iter(partial(file.read, _BLOCK), b"")
    try:
        blocks, _ = webencodings.iter_decode(data, "utf-8", errors="surrogateescape")
        for block in itertools.chain(blocks, [""]):
            yield newlines.decode(block, final=not block)
    except UnicodeError:
        raise _wrong_encoding(file.name) from None


def _wrong_encoding(where: object) -> UsageError:
    return UsageError(
        f"{where} is not text in the encoding UTF-8, or UTF-16 with a byte-order mark",
        "save the file as UTF-8",
    )
