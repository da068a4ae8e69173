import os
import signal
import sys

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

from tests.support.commands import Workplace, wait_for  # noqa: E402

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

# `nohup make test &` ignores these, and the tests' commands would too. They inherit no handler.
for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_runtest_setup(item):
    # A lone rank would take an accelerator, if there is one, and most tests' models stay on CPU.
    os.environ["TORCHCREW_DEVICE"] = "cpu"
    if item.get_closest_marker("gpu") or item.get_closest_marker("cluster"):
        del os.environ["TORCHCREW_DEVICE"]
    if item.get_closest_marker("gpu"):
        import torch

        if not (torch.cuda.device_count() or torch.xpu.device_count() or torch.mps.device_count()):
            pytest.skip("needs an accelerator")
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("only Linux forks, adopts orphans, names processes and has /proc")


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """Keep what torchcrew records about runs out of the home folder."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    # Made-up jobs must reach no real Slurm. The bed resets it.
    os.environ["SLURM_CONF"] = os.devnull


@pytest.fixture
def work(tmp_path):
    """An empty folder in which to run the command. Whatever is started there ends with the test."""
    place = Workplace(tmp_path)
    yield place
    place.close()


@pytest.fixture(scope="session")
def _served(tmp_path_factory):
    place = Workplace(tmp_path_factory.mktemp("served"))
    place.run("serve", "-n", 2)
    yield place, place.folder / ".torchcrew"
    place.close()


@pytest.fixture
def warm(_served, tmp_path):
    """Like `work`, with a two-rank job served: `warm.run("run", "x.py")` imports no torch."""
    place, job_folder = _served
    (tmp_path / ".torchcrew").symlink_to(job_folder)
    place.folder = tmp_path
    yield place
    if place.end_commands():
        wait_for(lambda: "ready" in place.run("status").stdout, "the job to be free")
