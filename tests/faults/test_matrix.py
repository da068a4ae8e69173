"""The whole fault matrix, on cold launches with default flags."""

import sys

import pytest

from tests.faults import matrix
from tests.support.commands import TORCHCREW

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("case", matrix.CASES, ids=lambda case: case.name)
def test_the_case_passes(work, case):
    launcher = [*TORCHCREW, "launch", "-n", 3]
    done = work.execute([sys.executable, matrix.__file__, "--only", case.name, "--", *launcher])
    assert done.stdout.endswith("1 of 1 cases pass\n"), done.stdout
    work.assert_nothing_is_left()
