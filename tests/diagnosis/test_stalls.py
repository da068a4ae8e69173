import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchcrew.diagnosis.observations import Call, Snapshot
from torchcrew.diagnosis.stalls import diagnose, is_deadlock


def waiting(operation="all_reduce", number=412, tensors="float[4]", group="0", members=(), **more):
    return {"calls": (Call(group, operation, number, members, tensors, waited=20.0, **more),)}


BEHIND = {"calls": (Call("0", "all_reduce", 411, (), "float[4]"),)}
PAIR = {"group": "1", "members": (1, 2)}


def snapshots(states):
    return [Snapshot(rank=rank, host="node2", **state) for rank, state in enumerate(states)]


@pytest.mark.parametrize(
    ("states", "headline"),
    [
        ([waiting(), BEHIND, waiting()], "1 on node2 has not entered all_reduce #412 for 20 s"),
        (
            [waiting(), waiting(**PAIR), BEHIND],
            "2 on node2 has not entered all_reduce #412 (group of ranks 1-2) for 20 s",
        ),
        (
            [waiting(), waiting(), waiting("barrier", tensors="")],
            "2 on node2 called barrier #412 where ranks 0-1 called all_reduce #412 of float[4]",
        ),
        (
            [waiting(tensors="float[5]"), waiting(), waiting()],
            "0 on node2 called all_reduce #412 of float[5] where ranks 1-2 called",
        ),
        (
            [waiting(), waiting(tensors="half[4]"), waiting()],
            "1 on node2 called all_reduce #412 of half[4] where ranks 0, 2 called",
        ),
        ([waiting(), waiting("broadcast")], "0 on node2 (likely) called all_reduce #412"),
        (
            [waiting(started=True), waiting(), waiting(started=True)],
            "1 on node2 has queued all_reduce #412, but its device has been busy with earlier work",
        ),
        ([waiting(), {"state": "exited"}], "1 on node2 exited with status 0, and other ranks"),
        # Rank 1 may have done its part, so the run is not to be ended for it.
        ([waiting("gather"), {"state": "exited"}, BEHIND], "2 on node2 has not entered gather"),
        (
            [waiting(number=414), waiting("broadcast"), BEHIND],
            "2 on node2 has not entered broadcast #412",
        ),
        ([waiting(), {"state": "busy"}, BEHIND], "2 on node2 has not entered"),
    ],
)
def test_verdicts(states, headline):
    assert diagnose(snapshots(states), 20).report.text.startswith(f"Root cause: rank {headline}")


@pytest.mark.parametrize(
    "states",
    [[BEHIND, BEHIND], [BEHIND, {**waiting(), "excused": True}], [waiting(), {"excused": True}]],
    ids=["a long step", "an expected wait", "an expected absence"],
)
def test_what_is_no_stall(states):
    assert diagnose(snapshots(states), 20) is None


@pytest.mark.parametrize("started", [False, True])
def test_no_rank_is_blamed_for_a_call_that_all_have_entered(started):
    report = diagnose(snapshots([waiting(started=started)] * 3), 20).report
    assert (report.rank, report.host, report.status) == (None, None, 124)
    assert report.headline == (
        "Root cause: unknown: all_reduce #412 has not finished for 20 s, "
        "although every rank has entered it"
    )


def test_a_rank_that_holds_the_gil_waits_if_its_recorder_says_so():
    report = diagnose(snapshots([{**waiting(), "state": "busy"}, BEHIND]), 20).report
    assert report.rank == 1
    assert "Rank 0 waits in all_reduce #412 of float[4] with the GIL held." in report.details
    assert diagnose(snapshots([{**BEHIND, "state": "busy"}] * 2), 20) is None


STATES = [BEHIND, waiting(), waiting("barrier"), waiting(**PAIR), {"state": "stopped"}]


@given(st.data(), st.lists(st.sampled_from(STATES), min_size=3, max_size=9))
def test_any_order_of_arrival_gives_the_same_verdict(data, states):
    ranks = snapshots(states)
    assert diagnose(data.draw(st.permutations(ranks)), 20) == diagnose(ranks, 20)


@given(st.integers(2, 64), st.data())
def test_the_one_rank_that_is_behind_is_blamed(size, data):
    culprit = data.draw(st.integers(0, size - 1))
    states = [BEHIND if rank == culprit else waiting() for rank in range(size)]
    report = diagnose(snapshots(states), 20).report
    assert (report.rank, report.likely, len(report.text.splitlines())) == (culprit, False, 3)


def transfer(kind, peer):
    return waiting(kind, 0, "", "", (peer,), kind=kind, peer=peer)


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([waiting(), {"state": "exited"}], True),
        ([{**waiting(), "excused": True}, {"state": "exited"}], True),
        ([waiting(), waiting("broadcast")], True),
        ([transfer("recv", 1), transfer("recv", 0)], True),
        ([transfer("recv", 1), waiting()], True),
        ([waiting("init_process_group", 0)] * 2, True),
        ([waiting(), BEHIND], False),
        ([waiting(), {"state": "unwatched"}], False),
        ([waiting(), waiting()], False),
        ([transfer("send", 1), transfer("recv", 0), {"state": "exited"}], False),
        ([transfer("unknown", 1), transfer("unknown", 0)], False),
        ([{"state": "exited"}, waiting(**PAIR), waiting(**PAIR)], False),
    ],
)
def test_a_deadlock_is_a_wait_of_all_ranks_in_which_no_call_can_be_at_work(states, expected):
    assert is_deadlock(snapshots(states), 2) is expected
    assert not is_deadlock(snapshots(states), 21)


def test_a_wait_for_any_rank_is_not_hopeless_while_others_work_in_a_call_of_their_own():
    anyone = waiting("recv", 0, "", "", kind="unknown")
    pair = waiting(group="1", members=(2, 3))
    stall = diagnose(snapshots([anyone, {"state": "exited"}, pair, pair]), 20)
    assert (stall.report.rank, stall.report.likely, stall.permanent) == (2, True, False)
    assert diagnose(snapshots([anyone, {"state": "exited"}]), 20).permanent
