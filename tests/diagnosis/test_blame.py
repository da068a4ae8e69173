import signal

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchcrew.diagnosis.blame import explain
from torchcrew.diagnosis.observations import Category, Frame, Raised, RankExit, Snapshot
from torchcrew.diagnosis.report import Report

RESET = Raised(
    "RuntimeError",
    "[gloo/transport/tcp/pair.cc:547] Connection closed by peer",
    category=Category.CONNECTION_LOST,
)
WAYS = {
    "lost": {"lost": "its host is silent"},
    "killed": {"status": -signal.SIGKILL},
    "raised": {"status": 1, "raised": Raised("ValueError", "bad batch")},
    "own socket": {
        "status": 1,
        "raised": Raised("ConnectionResetError", "Connection reset by peer"),
    },
    "exit 7": {"status": 7},
    "exit 0": {"status": 0},
    "victim": {"status": 1, "raised": RESET},
    "wrapped victim": {
        "status": 1,
        "raised": Raised(
            "TrainingError",
            "step failed",
            (f"RuntimeError: {RESET.message}",),
            category=RESET.category,
        ),
    },
    "watchdog": {
        "status": -signal.SIGABRT,
        "stderr": "[E1229 19:04:25 ProcessGroupNCCL.cpp:741] "
        "Watchdog caught collective operation timeout",
    },
    "stopped": {"status": -signal.SIGTERM, "stopped": True},
}
INNOCENT = ("victim", "wrapped victim", "watchdog", "stopped")


def ending(rank, way, time=0.0, **more):
    return RankExit(rank=rank, host=f"node{rank // 4}", time=time, **{**WAYS[way], **more})


@pytest.mark.parametrize(
    ("ways", "rank", "status", "said"),
    [
        (["victim", "raised"], 1, 1, "raised ValueError: bad batch"),
        (["raised", "killed"], 1, 137, "was killed by SIGKILL"),
        (["raised", "lost"], 1, 1, "was lost: its host is silent"),
        (["exit 0", "exit 7"], 1, 7, "exited with status 7"),
        (["victim", "exit 0"], 1, 1, "exited with status 0 while other ranks still needed it"),
        (["watchdog", "wrapped victim", "exit 7"], 2, 7, "exited with status 7"),
        (["exit 0", "own socket"], 1, 1, "raised ConnectionResetError: Connection reset by peer"),
        (["stopped", "victim"], 1, 1, f"(likely) raised RuntimeError: {RESET.message}"),
    ],
)
def test_kind_outranks_time(ways, rank, status, said):
    report = explain([ending(rank, way, time=rank) for rank, way in enumerate(ways)])
    assert report.text.splitlines()[0] == f"Root cause: rank {rank} on node0 {said}"
    assert (report.rank, report.status) == (rank, status)


def test_no_rank_is_blamed_when_the_watchdog_has_ended_them_all():
    report = explain([ending(rank, "watchdog", time=-rank) for rank in range(3)])
    assert (report.rank, report.host, report.status) == (None, None, 134)
    assert report.headline.startswith("Root cause: unknown: a collective timed out")
    asleep = Snapshot(rank=1, host="node0")
    assert explain([ending(0, "watchdog"), ending(1, "stopped")], [asleep]).rank == 1


def test_the_error_of_a_rank_that_needed_an_early_leaver_is_shown():
    report = explain([ending(0, "exit 0"), ending(1, "victim")])
    assert f"Rank 1 raised RuntimeError: {RESET.message}" in report.details.splitlines()


def test_a_report_crosses_a_socket_as_a_value():
    report = explain([ending(rank, way) for rank, way in enumerate(WAYS)], logs="logs")
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(report), type=Report) == report


def test_out_of_memory_is_said_only_on_evidence():
    assert "memory" not in explain([ending(0, "killed")]).text
    assert "SIGKILL: out of memory" in explain([ending(0, "killed", out_of_memory=True)]).text


def test_victims_take_one_line():
    endings = [ending(rank, "raised" if rank == 1 else "victim") for rank in range(8)]
    assert explain(endings, logs="runs/logs").text.splitlines()[1:] == [
        "Ranks 0, 2-7 then lost their connection to it. Logs: runs/logs"
    ]


TIMES = st.floats(0, 3)


@given(
    st.data(), st.lists(st.tuples(st.sampled_from(sorted(WAYS)), TIMES), min_size=1, max_size=12)
)
def test_any_order_of_arrival_gives_the_same_report(data, ways):
    endings = [ending(rank, way, time) for rank, (way, time) in enumerate(ways)]
    assert explain(data.draw(st.permutations(endings))).text == explain(endings).text


@given(
    st.sampled_from(sorted(set(WAYS) - set(INNOCENT))),
    TIMES,
    st.lists(st.tuples(st.sampled_from(INNOCENT), TIMES), max_size=12),
)
def test_the_only_guilty_rank_is_blamed_whenever_it_reports(way, time, others):
    endings = [ending(rank, *other) for rank, other in enumerate([*others, (way, time)])]
    report = explain(endings)
    assert (report.rank, report.likely) == (len(others), False)


def test_a_report_is_short_whatever_the_ranks_say():
    deep = tuple(Frame("a.py", line, "f", "f()") for line in range(200))
    endings = [
        ending(rank, "raised", raised=Raised(f"E{chr(65 + rank % 26)}", "long\n" * 500), stack=deep)
        for rank in range(8000)
    ]
    assert len(explain(endings).text.splitlines()) <= 25
