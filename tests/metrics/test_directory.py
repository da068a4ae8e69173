import resource
import shutil

import pytest

import torchcrew as tc
from tests.metrics.reading import contents, stored_means, stored_rows, strict_json
from tests.metrics.writing import FIXTURE, die_after_a_flush, log, saved
from tests.support.ranks import on_ranks
from torchcrew.errors import UsageError


def restored(directory, state):
    history = tc.History(directory)
    history.load_state_dict(state)
    return history


def test_version_1_can_be_read():
    history = tc.History.load(FIXTURE)
    assert list(history) == ["train/loss", "forward", "val/accuracy"]
    assert str(history["train/loss"]) == "{0: 2.5, 1: nan, 2: inf, 3: 0.5}"
    assert history["val/accuracy"] == {3: 0.75}


def test_what_is_written_has_the_fields_of_version_1(tmp_path):
    history = tc.History(tmp_path)
    with history.timer("forward"):
        log(history, float("nan"), flush=False)
    history.flush()

    def fields(directory):
        rows = stored_rows(directory)
        parts = [
            p for r in rows for p in (r, *r["metrics"].values(), *r.get("timers", {}).values())
        ]
        manifest = strict_json((directory / "run.json").read_text())
        attempt = manifest["attempts"][0]
        parts += [manifest, attempt, attempt["environment"]]
        return {key for part in parts for key in part}, {row["version"] for row in rows}

    released, versions = fields(FIXTURE)
    assert fields(tmp_path) == (released | {"dirty"}, versions)  # Which a reader may pass over.


def test_a_line_torn_anywhere_still_loads(tmp_path, capsys):
    *whole, last = (FIXTURE / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    for length in range(len(last) - 1):
        (tmp_path / "metrics.jsonl").write_bytes(b"".join(whole) + last[:length])
        assert list(tc.History.load(tmp_path)["train/loss"]) == [0, 1, 2]
    assert capsys.readouterr().err == ""


def test_a_damaged_line_is_skipped_and_named(tmp_path, capsys):
    lines = (FIXTURE / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "metrics.jsonl").write_bytes(b"".join([lines[0], b"\0\xff\n", *lines[2:]]))
    assert list(tc.History.load(tmp_path)["train/loss"]) == [0, 2, 3]
    assert "line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2, "new": 1}\n', "version 2.*upgrade"),
        ('{"loss": 1}\n', "not written by a History"),
    ],
)
def test_another_format_is_refused(tmp_path, text, message):
    (tmp_path / "metrics.jsonl").write_text(text)
    with pytest.raises(UsageError, match=message):
        tc.History.load(tmp_path)


def test_a_loaded_history_is_for_reading():
    with pytest.raises(UsageError, match="Checkpointer"):
        tc.History.load(FIXTURE).update({"loss": 1})


def test_a_killed_run_keeps_every_flushed_row_and_frees_its_directory(tmp_path):
    with pytest.raises(tc.RunFailed):
        on_ranks(2, die_after_a_flush, tmp_path)
    assert tc.History.load(tmp_path)["loss"] == {0: 3, 1: 2}
    assert log(tc.History(tmp_path), 9)["loss"] == {0: 9}


def test_another_run_is_moved_aside_whole_and_only_once_there_is_something_to_write(
    tmp_path, capsys
):
    log(tc.History(tmp_path), 1, 2).finalize()
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    history = tc.History(tmp_path)
    history.flush()
    assert contents(tmp_path) == before
    log(history, 5)
    log(tc.History(tmp_path), 6)
    assert f"is now in {tmp_path}/earlier/1" in capsys.readouterr().err
    del before["notes.txt"], before[".history.lock"]
    assert contents(tmp_path / "earlier/1") == before
    assert (stored_means(tmp_path / "earlier/2"), stored_means(tmp_path)) == ([(0, 5)], [(0, 6)])
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_two_histories_of_one_process_never_mix_their_rows(tmp_path):
    first = log(tc.History(tmp_path), 1)
    second = log(tc.History(tmp_path), 2)
    assert (log(first, 1)["loss"], second["loss"]) == ({0: 1, 1: 1}, {0: 2})


def intrude(directory):
    with pytest.raises(UsageError, match="a live run is writing"):
        log(tc.History(directory), 7)


def test_the_directory_of_a_live_run_is_refused_on_every_rank(tmp_path):
    history = log(tc.History(tmp_path), 1)
    on_ranks(2, intrude, tmp_path)
    log(history, 2)
    assert stored_means(tmp_path) == [(0, 1), (1, 2)]


def test_a_file_in_place_of_the_directory_is_refused_at_once(tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(UsageError, match="taken is a file"):
        tc.History(tmp_path / "taken" / "run")


def fill_the_disk(directory):
    history = log(tc.History(directory), 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    with pytest.raises(tc.TorchcrewError, match=r"cannot write the metrics.*too large"):
        log(history, *range(1, 100))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    history.flush()


def test_a_failed_write_raises_on_every_rank_and_a_later_flush_loses_nothing(tmp_path):
    on_ranks(2, fill_the_disk, tmp_path)
    assert stored_means(tmp_path) == [(step, step) for step in range(100)]


def test_a_resumed_run_has_no_duplicate_step_and_keeps_the_abandoned_rows(tmp_path):
    history = log(log(tc.History(tmp_path), 0, 1), 2, flush=False)
    state = saved(history)
    log(history, 30, 40)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"version":1,"st')
    before = contents(tmp_path)
    history = restored(tmp_path, state)
    assert history["loss"] == {0: 0, 1: 1} and contents(tmp_path) == before
    log(history, 3, 4)
    assert stored_means(tmp_path) == [(step, step) for step in range(5)]
    assert tc.History.load(tmp_path / "earlier/1")["loss"] == {0: 0, 1: 1, 2: 2, 3: 30, 4: 40}
    assert len(strict_json((tmp_path / "run.json").read_text())["attempts"]) == 2


def test_a_run_that_stopped_at_its_checkpoint_goes_on_in_place(tmp_path):
    log(restored(tmp_path, saved(log(tc.History(tmp_path), 0))), 1)
    assert stored_means(tmp_path) == [(0, 0), (1, 1)]
    assert not (tmp_path / "earlier").exists()


def test_a_run_saved_before_its_first_flush_is_not_taken_for_another(tmp_path, capsys):
    history = log(tc.History(tmp_path), 0, flush=False)
    state = saved(history)
    log(history, 10)
    log(restored(tmp_path, state), 1)
    assert stored_means(tmp_path) == [(0, 0), (1, 1)]
    assert "continues from the checkpoint" in capsys.readouterr().err
    assert len(strict_json((tmp_path / "run.json").read_text())["attempts"]) == 2


@pytest.mark.parametrize("fate", ["displaced", "left behind", "renamed"])
def test_a_resumed_run_finds_its_rows(tmp_path, fate):
    old, new = tmp_path / "old", tmp_path / ("old" if fate == "displaced" else "new")
    state = saved(log(tc.History(old), 0, 1))
    if fate == "displaced":
        log(tc.History(old), 7, 8, 9)
    elif fate == "renamed":
        old.rename(new)
    log(restored(new, state), 2)
    assert stored_means(new) == [(0, 0), (1, 1), (2, 2)]


def test_a_resumed_run_whose_rows_are_gone_says_so_and_goes_on(tmp_path, capsys):
    state = saved(log(tc.History(tmp_path / "run"), 0, 1))
    shutil.rmtree(tmp_path / "run")
    assert log(restored(tmp_path / "run", state), 2)["loss"] == {2: 2}
    assert "earlier rows of this run are not in" in capsys.readouterr().err


@pytest.mark.parametrize("state", [{}, {"version": 2, "unflushed": {}}])
def test_a_foreign_state_is_refused(state):
    with pytest.raises(UsageError, match=r"state of a History|version 2"):
        tc.History().load_state_dict(state)


def train(directory, stop):
    history = tc.History(directory)
    checkpointer = tc.Checkpointer(directory / "checkpoints", history=history)
    for step in range(checkpointer.restore(), stop):
        history.update({"loss": step})
        if step % 2:
            history.flush()
        if step == 4:  # With that step not yet flushed.
            checkpointer.save(step + 1)


@pytest.mark.parametrize("ranks", [2, 3, 1])
def test_resuming_through_a_checkpointer_at_any_world_size(tmp_path, ranks):
    on_ranks(2, train, tmp_path, 2)  # Ends before the first checkpoint.
    on_ranks(2, train, tmp_path, 8)
    on_ranks(ranks, train, tmp_path, 10)
    assert stored_means(tmp_path) == [(step, step) for step in range(10)]
    assert stored_rows(tmp_path)[4]["metrics"]["loss"]["weight"] == ranks
    assert [len(stored_rows(tmp_path / f"earlier/{n}")) for n in (1, 2)] == [2, 8]
