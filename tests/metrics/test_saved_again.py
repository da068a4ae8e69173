"""A run's files after an editor has saved them."""

import json
import shutil
from pathlib import Path

import pytest

from torchcrew.cli.main import main
from torchcrew.metrics.run import load

FIXTURE = Path(__file__).parent / "fixtures" / "version1"
SAVED = [("utf-8-sig", "\n"), ("utf-8", "\r"), ("utf-8", "\r\n"), ("utf-16", "\r\n")]


def save_again(directory, encoding, newline):
    for path in (directory / "run.json", directory / "metrics.jsonl"):
        path.write_bytes(path.read_text().replace("\n", newline).encode(encoding))


@pytest.mark.parametrize(("encoding", "newline"), SAVED)
def test_they_give_the_same_run(tmp_path, encoding, newline):
    save_again(shutil.copytree(FIXTURE, tmp_path / "run"), encoding, newline)
    run, clean = load(tmp_path / "run"), load(FIXTURE)
    assert run.info == clean.info and run.info.attempts
    assert str(run.means("train/loss")) == "{0: 2.5, 1: nan, 2: inf, 3: 0.5}"


@pytest.mark.parametrize(("encoding", "newline"), SAVED)
def test_a_resume_keeps_their_rows(tmp_path, encoding, newline):
    import torchcrew as tc

    first, resumed = tc.History(tmp_path), tc.History(tmp_path)
    first.update({"pr\xe9cision": 1.0})
    first.flush()
    resumed.load_state_dict(first.state_dict())
    save_again(tmp_path, encoding, newline)
    resumed.update({"pr\xe9cision": 2.0})
    resumed.flush()
    assert load(tmp_path).means("pr\xe9cision") == {0: 1.0, 1: 2.0}


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("run.json", lambda data: data[:50], "cannot read"),
        ("run.json", lambda data: b"{}", "cannot read"),
        ("run.json", lambda data: b'{"version": 9}', "upgrade torchcrew"),
        ("run.json", lambda data: b'{"version": 1, "x":' + b"[" * 100_000, "cannot read"),
        ("metrics.jsonl", lambda data: data.replace(b"train", b"tr\xe9", 1), "encoding UTF-8"),
        ("metrics.jsonl", lambda data: b"step,loss", "not written by a History"),
    ],
)
def test_one_that_cannot_be_read_is_an_error_and_the_page_stays(
    tmp_path, capsys, name, spoil, cause
):
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    (run / name).write_bytes(spoil((run / name).read_bytes()))
    (run / "report.html").write_text("the old page")
    assert main(["report", str(run)]) == 2
    error = capsys.readouterr().err
    assert name in error and cause in error
    assert (run / "report.html").read_text() == "the old page"


def test_a_secret_that_an_earlier_release_stored_stays_off_the_page(tmp_path):
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    info = json.loads((run / "run.json").read_text())
    info["attempts"][0]["config"] = {"db_pwd": "s3cr3t", "note": "<b>kept</b>"}
    info["attempts"][0]["environment"]["command"] = ["t.py", "--cfg", '{"token": "s3cr3t"}']
    (run / "run.json").write_text(json.dumps(info))
    assert main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    assert "s3cr3t" not in page and "&lt;b&gt;kept" in page
