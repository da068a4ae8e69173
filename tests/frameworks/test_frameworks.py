"""Other people's frameworks train under a forked launch as they do under torchrun."""

import json
from pathlib import Path

import pytest

from tests.support.commands import QUICK_EXIT, TORCHRUN

pytestmark = pytest.mark.integration
SCRIPTS = [
    Path(__file__).with_name(f"{name}.py")
    for name in ("trainer", "lightning_fit", "accelerate_loop")
]


def losses(output):
    (line,) = [line for line in output.splitlines() if line.startswith("losses:")]
    return json.loads(line.removeprefix("losses:"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_the_losses_are_torchruns(work, script):
    theirs = work.execute([*TORCHRUN, "--standalone", "--nproc-per-node=2", QUICK_EXIT, script])
    assert theirs.returncode == 0, theirs.stderr
    ours = work.run("launch", "-n", 2, script)
    assert "torchcrew:" not in ours.stderr  # It would have said so, had it not forked.
    assert losses(ours.stdout) == pytest.approx(losses(theirs.stdout), rel=1e-6)
    assert losses(ours.stdout)[-1] < losses(ours.stdout)[0]
