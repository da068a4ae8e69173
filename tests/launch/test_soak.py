"""Cold launches in a row, at four ranks."""

import pytest

from benchmarks.commands import FIVE_STEPS


@pytest.mark.long
@pytest.mark.parametrize("launch", range(200))
def test_a_cold_launch_trains_in_silence_and_leaves_nothing(work, launch):
    done = work.run("launch", "-n", 4, FIVE_STEPS, timeout=60)
    assert "loss" in done.stdout and not done.stderr
    work.assert_nothing_is_left(timeout=0)
