"""Messages as bytes: two magic bytes, the protocol version, a length, then msgpack."""

import struct
from collections.abc import Iterator
from functools import cache
from types import UnionType
from typing import Any

import msgspec

from torchcrew.protocol.errors import ProtocolError, VersionMismatch, from_fields, to_fields
from torchcrew.protocol.messages import Message

PROTOCOL = 2
MAX_FRAME = 64 << 20
MAGIC = b"\xc1t"  # 0xC1 occurs in no UTF-8 text, so a shell's greeting is never taken for a frame.
_HEADER = struct.Struct("!2sHI")
_encoder = msgspec.msgpack.Encoder(enc_hook=to_fields)
_decoder = cache(msgspec.msgpack.Decoder)


def encode(message: Message) -> bytes:
    body = _encoder.encode(message)
    if len(body) > MAX_FRAME:
        raise ProtocolError(_too_large(len(body)))
    return _HEADER.pack(MAGIC, PROTOCOL, len(body)) + body


def _too_large(size: int) -> str:
    return f"a frame of {size} bytes is over the limit of {MAX_FRAME}"


class FrameParser:
    """Turns a stream of bytes into messages, of the kinds in the union `incoming` alone."""

    def __init__(self, incoming: UnionType | type[Message]) -> None:
        self.expect(incoming)
        self._buffer = bytearray()

    def expect(self, incoming: UnionType | type[Message]) -> None:
        """From the next frame on."""
        self._decoder = _decoder(incoming, dec_hook=from_fields)

    def feed(self, data: bytes) -> Iterator[Any]:
        """The messages that `data` completes. A bad header is refused before its body is kept."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER.size:
            magic, version, size = _HEADER.unpack_from(buffer)
            if magic != MAGIC:
                raise ProtocolError(f"expected a torchcrew frame, got {bytes(buffer[:40])!r}")
            if version != PROTOCOL:
                raise VersionMismatch(version, PROTOCOL)
            if size > MAX_FRAME:
                raise ProtocolError(_too_large(size))
            end = _HEADER.size + size
            if len(buffer) < end:
                return
            body = buffer[_HEADER.size : end]
            del buffer[:end]
            try:
                message = self._decoder.decode(body)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ProtocolError(f"a frame holds no valid message: {error}") from None
            yield message

    def finish(self) -> None:
        """Call at the end of the stream."""
        if self._buffer:
            raise ProtocolError(f"the stream ended {len(self._buffer)} bytes into a frame")
