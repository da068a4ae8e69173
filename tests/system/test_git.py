from torchcrew.system.git import git, revision


def repository(folder):
    folder.mkdir()
    (folder / "train.py").write_text(f"print({folder.name!r})")
    author = "-c", "user.name=Ada", "-c", "user.email=ada@example.org"
    for words in (["init"], ["add", "."], [*author, "commit", "--message=First"]):
        assert git(str(folder), *words) is not None
    return git(str(folder), "rev-parse", "HEAD").strip()


def test_a_run_from_another_repositorys_hook_has_its_own_commit(tmp_path, monkeypatch):
    commit, _ = repository(tmp_path / "project"), repository(tmp_path / "other")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "other" / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / "other" / ".git" / "index"))
    assert revision("train.py", str(tmp_path / "project")) == (commit, False)


def test_a_script_has_the_commit_of_its_own_repository(tmp_path):
    commit, _ = repository(tmp_path / "ml-packages"), repository(tmp_path / "other")
    assert revision("../ml-packages/train.py", str(tmp_path / "other")) == (commit, False)
