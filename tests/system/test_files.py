import io
import os

import pytest

from torchcrew.system import files
from torchcrew.system.import_record import ImportRecord, write_record


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "record"
    files.write_whole(path, b"old", mode=0o600)
    with pytest.raises(ZeroDivisionError), files.replacing(path) as draft:
        draft.write_bytes(b"half")
        raise ZeroDivisionError
    assert os.listdir(tmp_path) == ["record"]
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"old", 0o600)


def test_an_import_record_that_cannot_be_stored_leaves_no_draft(tmp_path):
    (tmp_path / "script.json").mkdir()
    write_record(str(tmp_path / "script.json"), ImportRecord())
    assert os.listdir(tmp_path) == ["script.json"]


def test_a_log_is_followed_as_it_grows_and_when_it_starts_again(tmp_path):
    log, shown, offset = tmp_path / "log", io.BytesIO(), 0
    for text in ("one ", "one two ", "new"):
        log.write_text(text)
        offset = files.copy_from(log, offset, shown)
    assert shown.getvalue() == b"one two new"
