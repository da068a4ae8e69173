from hypothesis import given
from hypothesis import strategies as st

from torchcrew.client.terminal.console import Console

LINES = st.lists(st.binary(max_size=12).map(lambda x: x.replace(b"\n", b"").replace(b"\r", b"")))


def numbered(source):
    return b"[%d] " % source[0]


@given(st.lists(LINES, min_size=2, max_size=3), st.randoms(use_true_random=False))
def test_lines_come_out_whole_and_in_order_however_they_were_cut(ranks, random):
    unread = {r: b"".join(b"." + line + b"\n" for line in lines) for r, lines in enumerate(ranks)}
    console, out = Console(numbered, terminal=False, eager=False), b""
    while unread := {rank: data for rank, data in unread.items() if data}:
        rank, size = random.choice(sorted(unread)), random.randint(1, 20)
        out += console.feed((rank, 1), unread[rank][:size])
        unread[rank] = unread[rank][size:]
    shown = (out + console.finish()).split(b"\n")
    for rank, lines in enumerate(ranks):
        assert [line[5:] for line in shown if line.startswith(b"[%d] ." % rank)] == lines


def test_on_a_terminal_another_ranks_line_goes_above_the_bar():
    console = Console(lambda source: b"", terminal=True, eager=True)
    assert console.feed((0, 2), b"\r10%") == b"\r10%"
    assert console.feed((1, 2), b"hello\n") == b"\r\x1b[Khello\n\r10%"


def test_each_redraw_of_a_bar_keeps_its_prefix():
    console = Console(numbered, terminal=False, eager=False)
    assert console.feed((3, 2), b"\r1") + console.feed((3, 2), b"\r2") == b"\r[3] 1\r[3] 2"


def test_a_very_long_line_stays_whole_beside_another_ranks():
    console, piece = Console(numbered, terminal=False, eager=False), b"x" * 65536
    out = [console.feed((0, 1), piece) + console.feed((1, 1), b"y\n") for _ in range(300)]
    lines = b"".join([*out, console.feed((0, 1), b"\n")]).splitlines()
    assert lines == [b"[1] y"] * 300 + [b"[0] " + piece * 300]
