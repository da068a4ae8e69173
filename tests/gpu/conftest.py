"""Every test here is a `gpu` test, and runs on NVIDIA's cards and on the stand-ins alike."""

import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.gpu.device")


def pytest_itemcollected(item):
    item.add_marker("gpu")
    if "share_gpus" not in sys.modules:
        item.add_marker(pytest.mark.skip(reason="needs make test-cuda or make test-card"))


@pytest.fixture(scope="session", autouse=True)
def _scripts_can_import_the_tests():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        yield
