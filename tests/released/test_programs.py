"""The examples and the manual's programs of 0.1.0 run unchanged, and give what they gave."""

import json
import pkgutil
import re
import signal
import sys
import tarfile

import pytest

from tests.examples.running import EXAMPLES
from tests.released import archives, programs
from tests.test_interface import flags_of, signature

LONG = pytest.mark.long
NUMBER = re.compile(r"(\d+\.?\d*(?:e-?\d+)?)")
# Ranks now draw their own noise and dropout, so these agree only statistically.
WITH_NOISE = {"diffusion": "samples/distance", "finetune": "val/loss"}


def sample(names, *quick):
    return [pytest.param(name, marks=() if name in quick else LONG) for name in names]


@pytest.fixture
def checkout(tmp_path):
    for top in "examples", "docs":
        archives.unpack("manual", top, tmp_path)
    return tmp_path


def test_the_archive_is_of_the_released_commit():
    with tarfile.open(archives.FOLDER / "manual.tar.gz") as tar:
        assert tar.pax_headers["comment"].startswith("935835a")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", sample(programs.EXAMPLES, "digits"))
def test_an_example_gives_the_metrics_that_it_gave(warm, checkout, name):
    done = warm.run("run", *f"examples/{programs.EXAMPLES[name]} --out out".split(), timeout=500)
    assert "torchcrew:0:" not in done.stderr  # The checks' warnings begin so.
    ours, released = programs.means(checkout / "out"), archives.numbers("examples")[name]
    assert {key: len(ours[key]) for key in ours} == {key: len(released[key]) for key in released}
    for key in [WITH_NOISE[name]] if name in WITH_NOISE else released:
        # Another processor may round one held-out image into another class.
        tolerance = 0.05 if name in WITH_NOISE else 0.01 if "accuracy" in key else 0.002
        assert ours[key] == pytest.approx(released[key], rel=tolerance), key


@LONG
def test_the_digits_example_stops_at_a_signal_and_goes_on(work, checkout):
    words = ["launch", "-n", 2, "examples/digits.py", "--width", 8, "--epochs"]
    run = work.start(*words, 10000)
    run.expect("epoch  2", timeout=120)
    run.process.send_signal(signal.SIGUSR1)
    assert run.wait() == 128 + signal.SIGUSR1
    done = int(re.search(r"Stopped after epoch (\d+)", run.out)[1])
    assert f"after epoch {done}" in work.run(*words, done + 1).stdout
    losses = programs.means(checkout / "runs/digits")["train/loss"]
    released = archives.numbers("examples")["digits"]["train/loss"]
    assert len(losses) == 23 * (done + 1) and losses[:46] == pytest.approx(released, rel=0.002)


@LONG
@pytest.mark.parametrize(
    ("words", "runs"), [("parallelize.py --lr 1e-3 --epochs 8", 1), ("serve.py --epochs 1", 2)]
)
def test_an_example_that_starts_its_own_ranks_learns(work, checkout, words, runs):
    done = work.execute([sys.executable, *f"examples/{words}".split()], timeout=170)
    accuracies = re.findall(r"([\d.]+)% held-out accuracy", done.stdout)
    assert (done.returncode, len(accuracies)) == (0, runs), done.stderr
    assert min(map(float, accuracies)) > 80


@pytest.mark.parametrize("name", ["slurm.sh", "pbs.sh", "parallelize.ipynb"])
def test_the_other_examples_have_the_code_that_their_own_tests_run(checkout, name):
    def code(path):
        if path.suffix == ".sh":
            return re.findall(r"(?m)^(?!# |#$).+", path.read_text())
        cells = json.loads(path.read_text())["cells"]
        return [cell["source"] for cell in cells if cell["cell_type"] == "code"]

    assert code(checkout / "examples" / name) == code(EXAMPLES / name)


def words_and_numbers(line):
    parts = NUMBER.split(" ".join(line.split()))
    return parts[::2], [float(part) for part in parts[1::2]]


@pytest.mark.parametrize("name", sample(archives.python_blocks(), "README-0", "recipes-2"))
def test_a_program_of_the_manual_prints_what_it_printed(warm, name):
    done = warm.run("run", warm.write("block.py", archives.python_blocks()[name]))
    assert "Traceback" not in done.stderr
    printed = [words_and_numbers(line) for line in done.stdout.splitlines()]
    for line in filter(str.isascii, archives.numbers("blocks")[name]):  # The others are plots.
        words, numbers = words_and_numbers(line)
        assert (words, pytest.approx(numbers, rel=0.002)) in printed, (line, done.stdout)


def test_every_released_flag_and_parameter_is_still_taken():
    def parameters(text):
        return text.strip("()").split(", ") if text != "()" else []

    for line in archives.files("manual")["tests/interface.txt"].decode().splitlines():
        if line.startswith("torchcrew "):
            _, command, *flags = line.split()
            assert set(flags) <= set(flags_of(command)), command
        elif line.startswith("torchcrew."):
            name, released = re.fullmatch(r"([\w.]+)(.*)", line).groups()
            found = pkgutil.resolve_name(name)
            if released:
                wanted, taken = parameters(released), parameters(signature(found))
                assert taken[: len(wanted)] == wanted, name
                assert all("=" in each or "*" in each for each in taken[len(wanted) :]), name
