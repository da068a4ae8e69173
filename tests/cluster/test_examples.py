"""The example job scripts, submitted unchanged."""

import json

import pytest

from tests.examples.running import EXAMPLES, values


@pytest.fixture
def checkout(tmp_path):
    """A stand-in for the repository's root, so that the runs land outside it."""
    (tmp_path / "examples").symlink_to(EXAMPLES)
    return tmp_path


def assert_trained_on_both_nodes(done, checkout):
    log = (checkout / "job.log").read_text()
    assert done.returncode == 0, done.stderr + log
    assert "Report: runs/digits/report.html" in log
    directory = checkout / "runs/digits"
    (attempt,) = json.loads((directory / "run.json").read_text())["attempts"]
    assert sorted(attempt["hosts"]) == ["node1", "node2"]
    _, accuracy = values(directory, "val/accuracy")
    assert accuracy > 0.9


def test_the_slurm_script_trains_on_both_nodes(cluster, checkout):
    submit = "sbatch --wait --output job.log examples/slurm.sh --epochs 2"
    assert_trained_on_both_nodes(cluster.run(submit, cwd=checkout, timeout=170), checkout)


def test_the_pbs_script_trains_on_both_nodes(pbs, checkout):
    submit = "qsub -W block=true -o job.log -v EPOCHS=2 examples/pbs.sh"
    assert_trained_on_both_nodes(pbs.run(submit, cwd=checkout, timeout=170), checkout)
