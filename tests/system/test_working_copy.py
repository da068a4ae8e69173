import shutil

import pytest

from torchcrew.system.working_copy import WorkingCopy


@pytest.fixture
def job(tmp_path):
    """A working copy whose job has written out/model.pt, and that file in the project."""
    project = tmp_path / "a/b/project"
    (snapshot := project / ".torchcrew/snapshot").mkdir(parents=True)
    copy = WorkingCopy(project / ".torchcrew/work", snapshot, project, {})
    (out := copy.build("slurm 7", project) / "out").mkdir()
    (out / "model.pt").write_text("weights")
    copy.show()
    return copy, project / "out/model.pt"


def test_a_file_that_the_job_removes_leaves_the_project(job):
    copy, model = job
    assert model.read_text() == "weights"
    shutil.rmtree(copy.root / "out")
    copy.show()
    assert not model.parent.exists()


@pytest.mark.parametrize("removed", [".torchcrew", ".torchcrew/work"])
def test_the_project_keeps_its_files_if_the_copy_is_removed(job, removed):
    copy, model = job
    shutil.rmtree(model.parent.parent / removed)
    copy.show()
    copy.hand_back()
    assert model.read_text() == "weights"
