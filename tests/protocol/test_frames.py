import struct
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import HostStartError, ProtocolError
from torchcrew.protocol.frames import MAGIC, MAX_FRAME, PROTOCOL, FrameParser, encode


def header(size, version=PROTOCOL):
    return struct.pack("!2sHI", MAGIC, version, size)


@given(st.lists(st.binary(max_size=200), max_size=6), st.integers(1, 64))
def test_messages_survive_any_splitting_of_the_stream(bodies, step):
    sent = [m.Output(rank, 1, body) for rank, body in enumerate(bodies)]
    stream, parser = b"".join(map(encode, sent)), FrameParser(m.HubToClient)
    pieces = (stream[at : at + step] for at in range(0, len(stream), step))
    assert [message for piece in pieces for message in parser.feed(piece)] == sent
    parser.finish()


@pytest.mark.parametrize(
    ("data", "refusal"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "expected a torchcrew frame, got b'GET"),
        (header(MAX_FRAME + 1), "over the limit"),
        (header(0, version=PROTOCOL + 1), "install the same version"),
        (encode(m.KillAll()), "no valid message"),  # It belongs on another link.
        (header(3) + b"abc", "no valid message"),
        (header(5) + b"\xdd\xff\xff\xff\xff", "no valid message"),  # An array of four billion.
        (header(200_003) + b"\x81\xa1x" + b"\x91" * 200_000, "no valid message"),
        (encode(m.Wanted(["hello"]))[:-2], "ended .* bytes into a frame"),
        (header(MAX_FRAME) + b"only this", "ended .* bytes into a frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_clearly_in_bounded_memory(data, refusal):
    parser = FrameParser(m.HubToClient)
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match=refusal):
            list(parser.feed(data))
            parser.finish()
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "error",
    [
        TorchcrewError("no port"),
        UsageError("no such folder", "make it"),
        HostStartError(["node1"], ["ssh: no route"], "Check the name", "ssh exited"),
    ],
)
def test_an_error_arrives_with_its_type_and_its_fields(error):
    [refusal] = FrameParser(m.HubToClient).feed(encode(m.Refusal(error)))
    arrived = refusal.error
    assert (type(arrived), str(arrived), vars(arrived)) == (type(error), str(error), vars(error))


@given(st.binary(max_size=64), st.integers(0, 40))
def test_a_damaged_frame_gives_a_message_or_a_refusal_and_nothing_else(noise, at):
    frame = encode(m.Output(1, 2, b"some output of a rank"))
    try:
        messages = list(
            FrameParser(m.HubToClient).feed(frame[:at] + noise + frame[at + len(noise) :])
        )
    except ProtocolError as refusal:
        assert str(refusal)
    else:
        assert all(isinstance(message, m.Message) for message in messages)
