import importlib.util
import json
import math
import os
import sqlite3
import sys
import threading
from contextlib import closing, suppress

import pytest

import torchcrew as tc
from tests.metrics.writing import log, saved
from tests.support.ranks import on_ranks
from torchcrew.errors import UsageError
from torchcrew.metrics import trackers as tracking


class Recorder:
    def __init__(self):
        self.calls = []

    def log(self, metrics, step):
        self.calls.append((step, metrics))

    def close(self):
        self.calls.append("closed")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Local files only, no telemetry, and nothing from the account of whoever runs the tests."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
    }
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def track_with_an_object():
    recorder = Recorder()
    log(tc.History(trackers=[recorder]), tc.get_rank(), 4).finalize()
    return recorder.calls


def test_an_object_gets_the_merged_means_on_rank_0_alone():
    expected = [(0, {"loss": 0.5}), (1, {"loss": 4}), "closed"]
    assert on_ranks(2, track_with_an_object) == [expected, []]


def test_a_failing_tracker_is_reported_once_and_gets_later_steps(capsys):
    class Flaky(Recorder):
        def log(self, metrics, step):
            if step < 2:
                raise ConnectionError("no route")
            super().log(metrics, step)

    flaky, sound = Flaky(), Recorder()
    log(tc.History(trackers=[flaky, sound]), 5, 6, 7).finalize()
    assert flaky.calls == [(2, {"loss": 7}), "closed"] and len(sound.calls) == 4
    (line,) = capsys.readouterr().err.splitlines()
    assert "Flaky failed" in line and "no route" in line


def test_a_blocked_tracker_holds_up_nothing_and_its_backlog_is_bounded(monkeypatch, capsys):
    release, closed = threading.Event(), threading.Event()

    class Stuck(Recorder):
        def log(self, metrics, step):
            release.wait()
            super().log(metrics, step)

        def close(self):
            closed.set()

    monkeypatch.setattr(tracking, "BACKLOG", 3)
    monkeypatch.setattr(tracking, "CLOSE_SECONDS", 0.05)
    stuck = Stuck()
    history = tc.History(trackers=stuck)
    for value in range(10):
        log(history, value)
    history.finalize()
    assert len(history["loss"]) == 10 and stuck.calls == []
    errors = capsys.readouterr().err
    assert errors.count("fallen behind") == 1 and "did not finish" in errors
    release.set()
    assert closed.wait(60) and len(stuck.calls) == 3


@pytest.mark.parametrize("name", ["wandb", "tensorboard", "mlflow"])
def test_a_missing_package_names_its_extra_at_construction(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UsageError, match=rf'pip install "torchcrew\[{name}\]"'):
        tc.History(trackers=[name])


@pytest.mark.parametrize("trackers", [["comet"], "wand", [object()], 3])
def test_an_unknown_tracker_is_refused(trackers):
    with pytest.raises(UsageError, match="not a tracker: choose from 'wandb'"):
        tc.History(trackers=trackers)


def needs(name):
    missing = importlib.util.find_spec(name) is None
    return lambda test: pytest.mark.integration(pytest.mark.skipif(missing, reason=name)(test))


def track(directory, name, then=None):
    """Two steps and a checkpoint, a step that is abandoned, and a resumption."""
    os.chdir(directory.parent)
    tracking.CLOSE_SECONDS = 150  # A first start is slow on a loaded machine.
    config = {"model": {"width": 8}, "token": "s3cr3t"}
    history = tc.History(directory, trackers=[name], config=config)
    history.update({"val/acc (%)": 50, "bad": math.nan})
    state = saved(log(history, tc.get_rank(), 2))
    log(history, 99).finalize()
    history = tc.History(directory, trackers=[name], config=config)
    history.load_state_dict(state)
    log(history, 3, 4).finalize()
    return then() if then and tc.is_main() else None


@needs("tensorboard")
def test_tensorboard_holds_the_means_without_the_abandoned_step(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    on_ranks(2, track, tmp_path / "run", "tensorboard")
    assert len(list((tmp_path / "run/tensorboard").iterdir())) == 2  # One for each attempt.
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("loss")] == [(0, 0.5), (1, 2), (2, 3), (3, 4)]
    assert events.Scalars("val/acc (%)")[0].value == 50
    assert math.isnan(events.Scalars("bad")[0].value)


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    # A LevelDB log: after a 7-byte header, each piece has a checksum, a length and a kind.
    data, position, pending, records = path.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = (
            int.from_bytes(data[position + 4 : position + 6], "little"),
            data[position + 6],
        )
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # Whole, or the last piece.
            records.append(Record.FromString(pending))
            pending = b""
    return records


def read_wandb(path):
    records = wandb_records(path)

    def unpack(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    config = unpack(item for record in records for item in record.config.update)
    return config, [unpack(r.history.item) for r in records if r.HasField("history")]


@needs("wandb")
def test_wandb_holds_the_means_under_one_run_id(tmp_path):
    on_ranks(2, track, tmp_path / "run", "wandb")
    first, second = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    config, rows = read_wandb(first)
    assert config == {"model": {"width": 8}, "token": "[hidden]"}
    assert rows[0]["val/acc (%)"] == 50 and math.isnan(rows[0]["bad"])
    steps = [(row["global_step"], row["loss"]) for row in rows + read_wandb(second)[1]]
    assert steps == [(0, 0.5), (1, 2), (2, 99), (2, 3), (3, 4)]


def read_mlflow():
    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs(["0"])
    losses = sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss"))
    mlflow.set_experiment("mine")
    with mlflow.start_run() as own:
        log(tc.History(trackers=["mlflow"]), 8).finalize()
        own = client.get_run(own.info.run_id)
    return run.to_dictionary(), losses, (own.info.status, own.data.metrics)


def track_with_mlflow(directory):
    return track(directory, "mlflow", read_mlflow)


@needs("mlflow")
def test_mlflow_holds_the_means_in_one_run_and_joins_a_run_that_is_active(tmp_path):
    ((run, losses, own),) = on_ranks(1, track_with_mlflow, tmp_path / "run")
    assert losses == [(0, 0), (1, 2), (2, 3), (2, 99), (3, 4)]
    assert (run["info"]["run_name"], run["info"]["status"]) == ("run", "FINISHED")
    assert run["data"]["params"] == {"model.width": "8", "token": "[hidden]"}
    assert run["data"]["metrics"]["val/acc ___"] == 50
    assert own == ("RUNNING", {"loss": 8})


CRASH = """
import os, sys
import mlflow, torchcrew as tc
from torchcrew.metrics import trackers

trackers.CLOSE_SECONDS = 150
os.environ["MLFLOW_RUN_ID"] = mlflow.MlflowClient().create_run("0").info.run_id
history = tc.History(trackers=["mlflow"])
history.update({"loss": 1.0})
history.flush()
raise ValueError("bad batch")
"""


@needs("mlflow")
def test_mlflow_logs_to_the_run_that_is_named_and_records_a_crash(work):
    assert "bad batch" in work.execute([sys.executable, "-c", CRASH], timeout=170).stderr
    with closing(sqlite3.connect(work.folder / "mlflow.db")) as database:
        runs = "SELECT status, key, value FROM runs LEFT JOIN metrics USING (run_uuid)"
        assert database.execute(runs).fetchall() == [("FAILED", "loss", 1.0)]


EXIT = """
import sys, time
import torchcrew as tc
from torchcrew.metrics import trackers

def main():
    trackers.CLOSE_SECONDS = 150
    history = tc.History("run", trackers=["wandb"])
    history.update({"loss": 1.0})
    history.flush()
    while not history._feeds._feeds[0]._taken:
        time.sleep(0.05)
    return 3

sys.exit(main())
"""


@needs("wandb")
def test_wandb_records_an_exit_with_a_status_and_no_secret_of_the_command(work, monkeypatch):
    monkeypatch.delenv("WANDB_X_DISABLE_META")
    monkeypatch.delenv("WANDB_X_DISABLE_MACHINE_INFO")
    work.write("exits.py", EXIT)
    done = work.run("launch", "--no-fork", "-n", 1, "exits.py", "--token=made-up", status=3)
    assert "the tracker wandb failed" not in done.stderr
    (path,) = work.folder.glob("run/wandb/offline-run-*/*.wandb")
    assert [r.exit.exit_code for r in wandb_records(path) if r.HasField("exit")] == [1]
    assert b"made-up" not in path.read_bytes()


@needs("wandb")
def test_wandb_records_an_exit_with_a_status_under_plain_python(work):
    assert work.execute([sys.executable, work.write("exits.py", EXIT)]).returncode == 3
    (path,) = work.folder.glob("run/wandb/offline-run-*/*.wandb")
    assert [r.exit.exit_code for r in wandb_records(path) if r.HasField("exit")] == [1]


def crash_with_wandb(directory):
    tracking.CLOSE_SECONDS = 150
    history = log(tc.History(directory, trackers=["wandb"]), 1)
    with suppress(ValueError):
        try:
            raise ValueError("bad batch")
        finally:
            history.finalize()


@needs("wandb")
def test_wandb_records_a_crash(tmp_path):
    on_ranks(1, crash_with_wandb, tmp_path / "run")
    (path,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert [r.exit.exit_code for r in wandb_records(path) if r.HasField("exit")] == [1]
