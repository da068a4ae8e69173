"""The reading of torch's errors and flight recorder, on output that torch really gave."""

import json
import signal
from pathlib import Path

import msgspec
import pytest

from torchcrew.diagnosis.observations import Category, RankExit
from torchcrew.diagnosis.torch_output import categorize, category_of, recorded_calls
from torchcrew.torch_private.recorder import Entry

FIXTURES = Path(__file__).with_name("fixtures")
ERRORS = json.loads((FIXTURES / "torch_errors.json").read_text())
# Rank 0 of two: all_reduce, a batch of a send and a recv, a send, an uneven all_gather, two
# coalesced broadcasts, and last a batch that rank 1 has yet to answer.
ENTRIES = msgspec.json.decode((FIXTURES / "nccl_entries.json").read_text(), type=list[Entry])
NOW = ENTRIES[-1].last_change + 30
CATEGORIES = {
    "gloo_closed": Category.CONNECTION_LOST,
    "gloo_timeout": Category.TIMEOUT,
    "gloo_after_timeout": Category.TIMEOUT,
    "monitored_barrier": Category.TIMEOUT,
    "work_timeout": Category.TIMEOUT,
    "store_timeout": Category.TIMEOUT,
    "worker_killed": Category.WORKER_KILLED,
    "no_device": Category.NO_SUCH_DEVICE,
    "port_in_use": Category.OWN,
    "wrong_shape": Category.OWN,
}


@pytest.mark.parametrize("name", ERRORS["exceptions"])
def test_exceptions(name):
    error_type, message = ERRORS["exceptions"][name]
    assert categorize(error_type, message) is CATEGORIES[name]
    assert categorize("ValueError", message) is Category.OWN


@pytest.mark.parametrize(
    ("stderr", "category"),
    [
        (ERRORS["stderr"]["watchdog"], Category.TIMEOUT),
        (ERRORS["stderr"]["remote_error"], Category.CONNECTION_LOST),
        ("Timed out waiting for the data server: Connection reset by peer", Category.OWN),
        ("retrying after a DistNetworkError\nfree(): invalid pointer", Category.OWN),
        (
            "terminate called after throwing an instance of 'gloo::IoException'\n"
            "  what():  [gloo/transport/tcp/pair.cc:553] Connection closed by peer",
            Category.CONNECTION_LOST,
        ),
    ],
    ids=["watchdog", "remote error", "the script's own words", "its own log", "uncaught"],
)
def test_aborts(stderr, category):
    assert category_of(RankExit(rank=0, host="", status=-signal.SIGABRT, stderr=stderr)) is category
    assert category_of(RankExit(rank=0, host="", status=3, stderr=stderr)) is Category.OWN


def waits(entries, members=()):
    calls = recorded_calls(entries, {"0": members}, NOW)
    return [call for call in calls if call.waited is not None]


@pytest.mark.parametrize("count", [1, 4, 5, 8, 11])
def test_the_parts_of_a_finished_batch_are_no_wait(count):
    assert waits(ENTRIES[:count]) == []


def test_a_pending_batch_is_one_wait_for_its_peers_and_takes_no_collectives_number():
    (wait,) = waits(ENTRIES, members=(4, 6))
    assert (wait.operation, wait.members, wait.number) == ("batch_isend_irecv", (6,), 0)
    assert wait.waited == pytest.approx(30)


def test_a_pending_transfer_names_its_peer():
    send, recv = waits(ENTRIES[:-1], members=(4, 6))
    assert [(call.kind, call.peer) for call in (send, recv)] == [("send", 6), ("recv", 6)]


def test_a_wait_counts_from_the_last_call_that_completed():
    done = msgspec.structs.replace(ENTRIES[0], time_discovered_completed_ns=int((NOW - 2) * 1e9))
    assert waits([done, *ENTRIES[-3:]])[0].waited == pytest.approx(2, abs=0.01)


def test_a_group_that_has_ended_has_no_calls():
    assert recorded_calls(ENTRIES, {}, NOW) == []
