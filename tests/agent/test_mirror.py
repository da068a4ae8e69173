from torchcrew.agent.mirror import Mirror
from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import Command, Project, RunSpec


def test_a_copied_file_that_a_run_has_changed_is_never_lost(tmp_path):
    mirror = Mirror(Project(root="/project", marker="", parent=str(tmp_path)), "job")
    [folder] = tmp_path.iterdir()
    for name in ("train.py", "kept.csv", "sent.csv", "deleted.csv"):
        mirror.write(m.FileChunk(name, 0o644, b"old", True))
        if name != "train.py":
            (folder / name).write_text("the run's")
    for name in ("train.py", "sent.csv"):
        mirror.write(m.FileChunk(name, 0o644, b"new", True))
    mirror.commit(["deleted.csv"])
    assert (folder / "sent.csv").read_text() == "new"
    mirror.remove()
    left = {path.name: path.read_text() for path in folder.iterdir()}
    assert left == dict.fromkeys(("kept.csv", "sent.csv.1", "deleted.csv"), "the run's")


def test_a_run_moves_into_the_copy_and_its_environment_stays_where_it_is(tmp_path):
    root = "/home/ml-packages/project"
    mirror = Mirror(Project(root=root, marker="", parent=str(tmp_path)), "job")
    [folder] = tmp_path.resolve().iterdir()
    installed = f"{root}/.venv/lib/python3.12/site-packages"
    spec = RunSpec(command=Command("script", f"{root}/train.py"), cwd=root, env={}, run_id="")
    moved, env = mirror.relocate(spec, {"PYTHONPATH": f"{root}/src:{installed}"})
    assert (moved.cwd, moved.command.target) == (str(folder), f"{folder}/train.py")
    assert env["PYTHONPATH"] == f"{folder}/src:{installed}"
