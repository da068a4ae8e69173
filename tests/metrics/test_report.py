import base64
import csv
import io
import math
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib.image
import numpy as np
import pytest

import torchcrew as tc
from tests.metrics.reading import contents
from tests.metrics.writing import FIXTURE, die_after_a_flush, log
from tests.support.ranks import on_ranks
from torchcrew.cli.main import main
from torchcrew.metrics import run
from torchcrew.metrics.report import export, plots


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.images, self.texts = set(), [], {}, []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        self.tags.add(tag)
        self.links += [found[key] for key in ("src", "href") if key in found]
        if tag == "img":
            self.images[found["alt"]] = base64.b64decode(found["src"].partition(",")[2])

    def handle_data(self, text):
        self.texts.append(text)


def share_of(colour, png, alpha=1.0):
    """How much of the image has this colour, laid on white with this opacity."""
    pixels = matplotlib.image.imread(io.BytesIO(png))[..., :3]
    wanted = 1 - alpha * (1 - np.array(matplotlib.colors.to_rgb(colour)))
    return np.all(abs(pixels - wanted) < 0.02, axis=-1).mean()


def read_csv(directory):
    with (directory / "metrics.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "first")


def finalize_on_ranks(directory):
    history = tc.History(directory, config={"lr": 0.125})
    for step in range(4):
        history.update({"train/loss": 4 - step + 2 * tc.get_rank(), "val/same": step})
    report = history.finalize()
    return report, report.exists()


def test_finalize_leaves_a_csv_plots_with_a_band_and_a_page_that_needs_no_other_file(tmp_path):
    assert on_ranks(2, finalize_on_ranks, tmp_path) == [(tmp_path / "report.html", True)] * 2
    first = read_csv(tmp_path)[0]
    assert first.pop("metric") == "train/loss" and float(first.pop("time")) > 0
    expected = {"step": 0, "mean": 5, "min": 4, "max": 6, "std": 1, "weight": 2, "ranks": 2}
    assert {key: float(value) for key, value in first.items()} == expected
    images = contents(tmp_path / "metric-plots")
    assert share_of(plots.colour(0), images["train-loss.png"], alpha=0.18) > 0.1
    assert share_of(plots.colour(0), images["val-same.png"], alpha=0.18) < 0.005
    page = Page(tmp_path / "report.html")
    assert page.images["train/loss by step"] == images["train-loss.png"]
    assert all(link.startswith("data:") for link in page.links)
    assert {"train", "val", "finished", "lr", "0.125"} <= set(page.texts)


def test_finalize_ends_with_a_plot_and_the_path_and_can_be_repeated(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = log(tc.History("run"), 3, 2, 1)
    history.finalize()
    output = capsys.readouterr().out
    assert output.endswith("\nReport: run/report.html\n")
    assert re.search("3┤[⠁-⣿].*[⠁-⣿]│\n +└", output, re.DOTALL) and "\x1b" not in output
    log(history, 0).finalize()
    assert [row["mean"] for row in read_csv(tmp_path / "run")] == ["3.0", "2.0", "1.0", "0.0"]
    assert not (tmp_path / "run/earlier").exists()


def test_without_a_directory_finalize_only_prints(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert log(tc.History(), 3, 2).finalize() is None
    assert "loss" in capsys.readouterr().out and not list(tmp_path.iterdir())


def test_a_terminal_without_unicode_gets_a_plot_in_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    history = tc.History()
    for value in (2, 1):
        history.update({"précision": value})
    history.finalize()
    output = sys.stdout.buffer.getvalue().decode()
    assert "pr\\xe9cision" in output and "2+*" in output and "\\u" not in output


def test_names_stay_text_everywhere(tmp_path, capsys):
    names = ["../../up", "<script>alert(1)</script>", "=1+1", "[red]$\\x$\x1b[2J\n損", "a" * 300]
    history = tc.History(tmp_path / "a/b/run", config={"<b>": "<img src=x>"})
    for value in (1, 2):
        history.update(dict.fromkeys(names, value))
    assert "\x1b" not in str(history.flush())
    directory = history.finalize().parent
    assert list(tc.History.load(directory)) == names
    assert [path.parent for path in tmp_path.rglob("*.png")] == [directory / "metric-plots"] * 5
    assert [row["metric"] for row in read_csv(directory)][::2] == [*names[:2], "'=1+1", *names[3:]]
    page = Page(directory / "report.html")
    assert not {"script", "b"} & page.tags and {names[1], "<img src=x>"} <= set(page.texts)
    output = capsys.readouterr().out
    assert "\x1b" not in output and "[red]$" in output


def test_names_that_look_alike_get_files_of_their_own():
    names = ["a/b", "a-b", "A/B", "a.b", "a_b", "..", "-", "損", "失"]
    assert len({name.lower() for name in export.file_names(names).values()}) == len(names)


@pytest.mark.filterwarnings("error")
def test_awkward_values_can_be_drawn(tmp_path, capsys):
    series = {
        "never finite": [math.nan, math.inf],
        "vast": [-1.7e308, 1.7e308],
        "tiny": [1e-320, 2e-320],
        "flat": [0, 0],
        "wide": [1e30, 1e-3, 1e-9],
    }
    history = tc.History(tmp_path)
    for name, values in series.items():
        for step, value in enumerate(values):
            history.update({name: value}, step=step)
    history.flush()
    assert "'never finite' is nan at step 0, on rank 0" in capsys.readouterr().err
    assert main(["report", str(tmp_path), "--metric", "*"]) == 0
    assert "wide (log scale)" in capsys.readouterr().out
    assert len(Page(tmp_path / "report.html").images) == len(series)


def test_thinning_a_long_run_keeps_its_spike():
    ones, values = np.ones(10_000), np.ones(10_000)
    values[4321] = 101
    thinned = plots.thin(run.Series(np.arange(10_000), ones, *[values] * 3, ones, ones, ones), 100)
    assert (len(thinned.step), thinned.high.max(), thinned.mean.max()) == (
        100,
        101,
        pytest.approx(2),
    )


def test_the_report_shows_pace_straggler_and_bad_values(stored, capsys):
    assert main(["report", str(stored)]) == 0
    output, page = capsys.readouterr().out, Page(stored / "report.html")
    for text in (
        "500 ms",
        "8 items/s",
        "rank 1 on node2 takes 3.0 times as long as the other ranks in forward",
        "train/loss is not finite at 2 steps, first at step 1 on rank 1",
    ):
        assert text in output and text in page.texts
    assert share_of("#dc2626", page.images["forward by rank"], alpha=0.85) > 0.05
    assert (stored / "metrics.jsonl").read_bytes() == (FIXTURE / "metrics.jsonl").read_bytes()


def test_the_report_tells_live_from_crashed(tmp_path, capsys):
    with pytest.raises(tc.RunFailed):
        on_ranks(2, die_after_a_flush, tmp_path / "crashed")
    live = log(tc.History(tmp_path / "live"), 1)
    for name, status in (("crashed", "stopped before its end"), ("live", "running")):
        assert main(["report", str(tmp_path / name)]) == 0
        assert f"{name} ({status})" in capsys.readouterr().out
    assert log(live, 2)["loss"] == {0: 1, 1: 2}


def test_a_script_that_ends_without_finalize_is_not_said_to_have_stopped(tmp_path, capsys):
    script = "import torchcrew as tc; h = tc.History('out'); h.update({'loss': 1}); h.flush()"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
    assert main(["report", str(tmp_path / "out")]) == 0
    text = capsys.readouterr().out
    assert "out (ended without finalize())" in text and "ended early" not in text


def test_runs_are_overlaid_and_left_as_they_were(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log(tc.History("all/a/run", config={"lr": 0.25}), 3, 2, 1)
    log(tc.History("all/b/run", config={"lr": 0.125}), 1, 2)
    before = contents(tmp_path / "all")
    assert main(["report", "all/a/run", "all/b/run/metrics.jsonl"]) == 0
    assert "loss   * a/run   o b/run" in capsys.readouterr().out
    page = Page(tmp_path / "torchcrew-comparison.html")
    assert all(share_of(plots.colour(i), page.images["loss by step"]) > 0.002 for i in (0, 1))
    assert {"0.25", "0.125"} <= set(page.texts) and contents(tmp_path / "all") == before


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("", 2, "DIRECTORY"),
        ("nowhere", 2, "no metrics.jsonl in nowhere"),
        (".", 2, "try first"),
        ("first -m los", 2, "no metric matches 'los'; there are 'train/loss'"),
        ("first -o first/metrics.jsonl", 2, "--output takes a file such as report.html"),
        ("first -m val/* -o first/run.json/x.html", 1, "cannot write"),
    ],
)
def test_bad_usage_gets_one_line(stored, capsys, monkeypatch, words, status, message):
    monkeypatch.chdir(stored.parent)
    assert main(["report", *words.split()]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_command_loads_no_torch(stored):
    script = (
        "import sys; from torchcrew.cli.main import main; "
        "assert main(['report', sys.argv[1]]) == 0 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, stored], check=True, capture_output=True)
    assert len(read_csv(stored)) == 7
