"""The files that 0.1.0 wrote open whole, and its runs go on as they would have under it.

Its pickled models are tested in tests/models/test_pickles.py, and its failure reports, which only
users' own programs read, in tests/faults/test_reports.py.
"""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import torchcrew as tc
from tests.metrics.reading import stored_means
from tests.released import archives, programs
from tests.support.ranks import on_ranks
from torchcrew.client.jobs import job_file

LONG = pytest.mark.long


@pytest.fixture
def stored(tmp_path):
    return lambda top: archives.unpack("stored", top, tmp_path)


def assert_final_weights(weights):
    released = archives.numbers("weights")
    assert weights.keys() == released.keys()
    for name, values in released.items():
        ours = torch.as_tensor(weights[name])
        torch.testing.assert_close(ours, torch.tensor(values), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("saved", "layout", "ranks"),
    [
        ("ddp", "ddp", 2),
        ("fsdp", "ddp", 1),
        pytest.param("fsdp", "fsdp", 2, marks=LONG),
        pytest.param("ddp", "fsdp", 3, marks=LONG),
        pytest.param("alone", "alone", 1, marks=LONG),
        pytest.param("alone", "ddp", 2, marks=LONG),
        pytest.param("tensor-parallel", "tensor-parallel", 4, marks=LONG),
        pytest.param("tensor-parallel", "ddp", 2, marks=LONG),
        pytest.param("resumed", "ddp", 2, marks=LONG),
    ],
)
def test_an_interrupted_run_ends_with_the_weights_and_history_of_an_unbroken_one(
    stored, saved, layout, ranks
):
    folder = stored(saved)
    for step, weights in on_ranks(ranks, programs.train, folder, layout):
        assert step == programs.SAVED_STEP
        assert_final_weights(weights)
    steps, losses = zip(*stored_means(folder, "train/loss"), strict=True)
    assert steps == tuple(range(1, programs.LAST_STEP + 1))
    assert losses == pytest.approx(programs.means(stored("finished"))["train/loss"], rel=1e-4)
    attempts = json.loads((folder / "run.json").read_text())["attempts"]
    versions = [attempt["environment"]["torchcrew"] for attempt in attempts]
    assert (versions[0], versions[-1]) == ("0.1.0", tc.__version__)


def _go_on(folder, source):
    loaders = programs.loaders(seed=99)
    if tc.get_world_size() != 2:  # Their order depends on the number of ranks.
        del loaders["stream_by_rank"], loaders["stream_workers"], loaders["batches"]
    if source == "checkpoint":
        assert tc.Checkpointer(folder, **loaders).restore() == 1
    else:
        for name, loader in loaders.items():
            loader.load_state_dict(torch.load(folder / "states.pt")[name])
    draws = programs.draws()
    return draws, {
        name: [programs.steps(loader, loader) for _ in range(2)] for name, loader in loaders.items()
    }


@pytest.mark.parametrize(
    ("source", "ranks"),
    [
        ("checkpoint", 2),
        pytest.param("checkpoint", 3, marks=LONG),
        pytest.param("state_dict", 1, marks=LONG),
    ],
)
def test_each_kind_of_loader_and_each_generator_goes_on_from_its_place(stored, source, ranks):
    released = archives.numbers("places")
    for rank, (draws, passes) in enumerate(on_ranks(ranks, _go_on, stored("places"), source)):
        assert ranks != 2 or draws == released[rank]["draws"]
        for name, (first, second) in passes.items():
            rest, following = released[0][name]
            assert first == (rest or following), name
            if name == "stream_workers":  # In a new pass, workers take turns by the joined batch.
                assert sorted(sample for step in second for sample in step) == list(range(24))
            elif rest:
                assert second == following, name


@pytest.mark.parametrize("name", ["finished", "resumed", "resumed/earlier/1", "fsdp", "odd"])
def test_a_history_has_every_stored_value(stored, name):
    folder = stored(name)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    expected = {}
    for row in rows:
        for metric, values in row["metrics"].items():
            expected.setdefault(metric, {})[row["step"]] = float(values["mean"])
    history = tc.History.load(folder)
    assert len(expected) == 2 and set(history) == set(expected)
    for metric, means in expected.items():
        assert history[metric] == pytest.approx(means, nan_ok=True)


@pytest.mark.parametrize("name", ["odd", pytest.param("resumed", marks=LONG)])
def test_report_writes_the_same_csv_again(work, stored, name):
    table = stored(name) / "metrics.csv"
    released = table.read_bytes()
    table.unlink()
    assert f"{name} (finished)" in work.run("report", name).stdout
    assert table.read_bytes() == released
    page = table.with_name("report.html").read_text()
    assert "0.1.0" in page and (name == "odd" or re.search(r"model\.width.*?>8<", page, re.DOTALL))


def test_exported_weights_load_into_the_bare_model(stored):
    folder = stored("finished")
    for state in torch.load(folder / "weights.pt"), load_file(folder / "weights.safetensors"):
        model = programs.network()
        tc.load_state_dict(model, state)
        assert_final_weights(model.state_dict())


def test_pickled_settings_and_results_open(stored):
    released = torch.load(stored("values") / "values.pt", weights_only=False)
    assert released == programs.public_values()
    assert str(released[-1]) == "step 0  loss=2"


@pytest.mark.parametrize("name", ["ended", "queued"])
def test_a_job_file_keeps_every_field(stored, name):
    path = stored("jobs") / name / "job.json"
    released = json.loads(path.read_text())
    job_file.write(str(path), job_file.read(str(path)))
    assert json.loads(path.read_text()) == released


def test_a_job_that_has_ended_says_why_and_stop_clears_it_away(work, stored):
    folder = stored("jobs") / "ended"
    path, (log,) = folder / "job.json", folder.glob("*.log")
    here = {"host": "localhost", "sockets": str(work.sockets), "log": str(log)}
    path.write_text(json.dumps(json.loads(path.read_text()) | here))
    status = json.loads(work.run("status", "--json", "--job", path, status=1).stdout)
    assert (status["state"], f"torchcrew: {status['detail']}\n") == ("ended", log.read_text())
    work.run("stop", "--job", path)
    assert not path.exists() and not log.exists()
