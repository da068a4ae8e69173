"""The example job scripts, submitted unchanged, with one thread since the nodes share cores."""

import json

import pytest

from tests.examples.running import EXAMPLES, values
from tests.support.commands import wait_for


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
    submit = "OMP_NUM_THREADS=1 sbatch --wait --output job.log examples/slurm.sh --epochs 2"
    assert_trained_on_both_nodes(cluster.run(submit, cwd=checkout, timeout=170), checkout)


def test_the_pbs_script_trains_on_both_nodes(pbs, checkout):
    submit = "qsub -W block=true -o job.log -v EPOCHS=2 -l select=2:ncpus=2:ompthreads=1"
    submit += " examples/pbs.sh"
    assert_trained_on_both_nodes(pbs.run(submit, cwd=checkout, timeout=170), checkout)


def test_the_slurm_script_stops_at_its_warning_signal_with_a_checkpoint(cluster, checkout):
    submit = "OMP_NUM_THREADS=1 sbatch --parsable -o job.log examples/slurm.sh --epochs 10000"
    job, log = cluster.run(submit, cwd=checkout).stdout.strip(), checkout / "job.log"
    wait_for(lambda: log.exists() and "epoch  1" in log.read_text(), "the first epoch", 120)
    cluster.run(["scancel", "--batch", "--signal=USR1", job])
    wait_for(lambda: job not in cluster.jobs(), "the job to end")
    assert "submit the same job" in log.read_text()
    assert list((checkout / "runs/digits/checkpoints").iterdir())
