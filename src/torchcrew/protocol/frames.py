"""Messages as bytes: two magic bytes, the protocol version, a length, then msgpack."""

import struct
from collections.abc import Iterator
from typing import Union

import msgspec

from torchcrew.errors import TorchcrewError
from torchcrew.protocol.messages import KINDS, Message

PROTOCOL = 1
MAX_FRAME = 64 << 20
MAGIC = b"\xc1t"  # 0xC1 occurs in no UTF-8 text, so a shell's greeting is never taken for a frame.
_HEADER = struct.Struct("!2sHI")
_encoder = msgspec.msgpack.Encoder()
_decoder: "msgspec.msgpack.Decoder[Message]" = msgspec.msgpack.Decoder(Union[KINDS])  # noqa: UP007


class ProtocolError(TorchcrewError):
    """The peer sent something that is no frame of ours."""


def encode(message: Message) -> bytes:
    body = _encoder.encode(message)
    if len(body) > MAX_FRAME:
        raise ProtocolError(_too_large(len(body)))
    return _HEADER.pack(MAGIC, PROTOCOL, len(body)) + body


def _too_large(size: int) -> str:
    return f"a frame of {size} bytes is over the limit of {MAX_FRAME}"


class FrameParser:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        """The messages that `data` completes. A bad header is refused before its body is kept."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER.size:
            magic, version, size = _HEADER.unpack_from(buffer)
            if magic != MAGIC:
                raise ProtocolError(f"expected a torchcrew frame, got {bytes(buffer[:40])!r}")
            if version != PROTOCOL:
                raise ProtocolError(
                    f"the peer speaks protocol {version} and this torchcrew speaks {PROTOCOL}; "
                    "install the same version on both sides"
                )
            if size > MAX_FRAME:
                raise ProtocolError(_too_large(size))
            end = _HEADER.size + size
            if len(buffer) < end:
                return
            body = buffer[_HEADER.size : end]
            del buffer[:end]
            try:
                message = _decoder.decode(body)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ProtocolError(f"a frame holds no valid message: {error}") from None
            yield message

    def finish(self) -> None:
        """Call at the end of the stream."""
        if self._buffer:
            raise ProtocolError(f"the stream ended {len(self._buffer)} bytes into a frame")
