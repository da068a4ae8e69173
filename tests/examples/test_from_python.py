import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.examples.running import EXAMPLES, PYTHON, run, values
from tests.metrics.reading import stored_rows

pytestmark = pytest.mark.integration


def test_the_parallelized_script_gets_a_trained_model_back(tmp_path):
    output = run(tmp_path, PYTHON, "parallelize.py", "--lr 1e-3 --epochs 8")
    (accuracy,) = re.findall(r"([\d.]+)% held-out accuracy, 2,114 weights", output)
    assert float(accuracy) > 90


def test_the_notebook_gets_a_trained_model_back_and_shows_its_plot(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(EXAMPLES / "parallelize.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", text)[1]) > 88
    assert "Report: runs/notebook/report.html" in text
    assert "image/png" in outputs[-1]["data"]
    assert stored_rows(tmp_path / "runs/notebook")[0]["metrics"]["loss"]["ranks"] > 1


def test_the_served_job_runs_the_edited_code(tmp_path):
    run(tmp_path, PYTHON, "serve.py", "--epochs 1")
    before, after = tmp_path / "runs/serve/relu", tmp_path / "runs/serve/tanh"
    assert min(values(before, "val/accuracy") + values(after, "val/accuracy")) > 0.8
    assert values(before, "train/loss") != pytest.approx(values(after, "train/loss"), rel=0.01)
