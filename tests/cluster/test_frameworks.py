"""Other people's frameworks train on two hosts as they do under torchrun."""

import pytest

from tests.frameworks.test_frameworks import SCRIPTS, losses
from tests.support.commands import QUICK_EXIT, TORCHRUN

SALLOC = ["salloc", "-Q", "-N2"]
ONE_THREAD = {"OMP_NUM_THREADS": 1}  # The hosts share their cores.


@pytest.mark.timeout(400)
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_the_losses_are_torchruns(login, script):
    rendezvous = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400"]
    torchrun = [*SALLOC, "srun", *TORCHRUN, *rendezvous, QUICK_EXIT, script]
    theirs = login.execute(torchrun, env=ONE_THREAD, timeout=190)
    assert theirs.returncode == 0, theirs.stderr
    ours = login.run("launch", script, inside=SALLOC, env=ONE_THREAD, timeout=190)
    # Accelerate prints the same line on each host.
    found, expected = (losses("\n".join({*done.stdout.splitlines()})) for done in (ours, theirs))
    assert found == pytest.approx(expected, rel=1e-6)
    assert found[-1] < found[0]
