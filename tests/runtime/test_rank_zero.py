import io
import os
import random
import threading
import time
from datetime import timedelta

import numpy as np
import pytest
import torch

import torchcrew as tc
from tests.runtime.bare import Died, by_hand, in_processes
from torchcrew.errors import PeerLost, UsageError
from torchcrew.runtime import activity


@pytest.fixture
def become(monkeypatch):
    def become(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "4")

    return become


def test_log_prints_on_rank_zero_or_with_each_ranks_number(become, capsys):
    for rank in (0, 1):
        become(rank)
        tc.log("loss", 0.5, sep="=")
        tc.log("two\nlines", all_ranks=True)
    assert capsys.readouterr().out == (
        "loss=0.5\n[rank 0] two\n[rank 0] lines\n[rank 1] two\n[rank 1] lines\n"
    )
    tc.log("a", end="!", file=(file := io.StringIO()), all_ranks=True)
    assert file.getvalue() == "[rank 1] a!"


def test_rank_zero_only_decides_at_call_time(become):
    double = tc.rank_zero_only(lambda number: 2 * number)
    assert double(2) == 4
    become(1)
    assert double(2) is None


def test_rank_zero_goes_first_and_outlasts_the_timeout(tmp_path):
    limit = timedelta(seconds=0.2)

    def note_excuse():
        while not activity.expected_waits:
            time.sleep(0.01)
        (tmp_path / f"excused{tc.get_rank()}").touch()

    def download():
        tc.setup()
        # Only now, so that a slow start cannot run into it.
        torch.distributed.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(limit)
        threading.Thread(target=note_excuse, daemon=True).start()
        with tc.rank_zero_first(), tc.rank_zero_first():
            found = (tmp_path / "data").exists()
            if tc.is_main():
                while not (tmp_path / "excused1").exists():
                    time.sleep(0.01)
                time.sleep(0.6)
                (tmp_path / "data").touch()
        return found, activity.expected_waits

    assert in_processes(by_hand(3), download) == [(False, 0), (True, 0), (True, 0)]


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_error_in_the_block_reaches_every_rank(culprit):
    def download():
        rank = tc.setup()
        with pytest.raises((OSError, PeerLost)) as caught, tc.rank_zero_first():
            if rank == culprit:
                raise OSError("disk full")
        with tc.rank_zero_first():
            pass
        return str(caught.value), tc.all_reduce(1)

    expected = [(f"inside rank_zero_first(), rank {culprit} raised OSError: disk full", 3)] * 3
    expected[culprit] = ("disk full", 3)
    assert in_processes(by_hand(3), download) == expected


def test_nobody_waits_for_a_rank_zero_that_has_died():
    def download():
        tc.setup()
        with tc.rank_zero_first():
            os._exit(7)

    first, second = in_processes(by_hand(2), download)
    assert first == Died(7)
    assert isinstance(second, RuntimeError)


def draws(seed, **options):
    tc.seed_everything(seed, **options)
    return random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()


def test_one_seed_gives_all_ranks_the_same_streams(become):
    alone = draws(3)
    become(2)
    assert draws(np.int64(3)) == alone


def test_per_rank_streams_repeat_but_never_coincide(become):
    seen = []
    for rank in range(4):
        become(rank)
        for seed in (0, 1, 2):
            assert draws(seed, per_rank=True) == draws(seed, per_rank=True)
            seen.append(draws(seed, per_rank=True))
    assert all(len(set(stream)) == 12 for stream in zip(*seen, strict=True))


def test_setup_seeds():
    def seeded():
        tc.setup(seed=3)
        return torch.rand(1, dtype=torch.float64).item()

    assert in_processes(by_hand(2), seeded) == [draws(3)[2]] * 2


@pytest.mark.parametrize("seed", [None, 1.5, "1", -1, 2**64, True])
def test_bad_seeds_are_refused(seed):
    with pytest.raises(UsageError, match="must be a whole number"):
        tc.seed_everything(seed)
