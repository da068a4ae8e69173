"""Scripts on other people's packages leave the same output, files and status as under torchrun.

Each is launched twice, since the second launch preloads what the first has learnt. What a script
keeps in the folder `cache` is named by chance or by the time, and is not compared.
"""

import gzip
import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.commands import TORCHCREW, TORCHRUN

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]
SCRIPTS = Path(__file__).with_name("scripts")
COVERAGE_RUN = ["-m", "coverage", "run", "-p", "--data-file=cache/data", "--source=."]


def case(name, words, *, status=0, forks=True, marks=pytest.mark.long):
    return pytest.param(words, status, forks, id=name, marks=marks)


NEEDS_TORCHVISION = pytest.mark.skipif(
    not importlib.util.find_spec("torchvision"), reason="make test-cuda installs torchvision"
)
CASES = [
    case("tables", ["tables.py", "strength=0.5"], marks=()),
    case("vision", ["vision.py"], marks=NEEDS_TORCHVISION),
    case("finetune", ["finetune.py"]),
    case("tracked", ["tracked.py"]),
    case("covered", ["covered.py", "fail"], status=1, forks=False),
    case("coverage run", [*COVERAGE_RUN, "tables.py"], forks=False),
]


def outcome(work, launcher, words):
    """The run itself, and what must be the same under each launcher."""
    shutil.rmtree(folder := work.folder / "run", ignore_errors=True)
    shutil.copytree(SCRIPTS, folder)
    env = {"OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1, "XDG_CACHE_HOME": work.folder / "cache"}
    options = ["--nproc-per-node=2", "--log-dir=cache/logs", "--redirects=1"]
    done = work.execute([*launcher, *options, *words], env, 280, cwd=folder)
    files = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        if not {"cache", "__pycache__"} & set(path.relative_to(folder).parts):
            data = path.read_bytes()
            files[path.relative_to(folder)] = (
                gzip.decompress(data) if path.suffix == ".gz" else data
            )
    printed = [
        [line for line in log.read_text().splitlines() if not line.startswith("[Gloo]")]
        for log in sorted(folder.glob("cache/logs/*/attempt_0/*/stdout.log"))
    ]
    return done, (done.returncode, printed, files, "Exception ignored" in done.stderr)


@pytest.mark.parametrize(("words", "status", "forks"), CASES)
def test_a_script_leaves_what_it_leaves_under_torchrun(work, words, status, forks):
    theirs, expected = outcome(work, [*TORCHRUN, "--standalone"], words)
    assert theirs.returncode == status and list(map(bool, expected[1])) == [True, True], (
        theirs.stderr
    )
    for launch in ("first", "second"):
        ours, found = outcome(work, [*TORCHCREW, "launch"], words)
        assert found == expected, f"at the {launch} launch:\n{ours.stderr}"
        if forks and sys.platform == "linux":
            assert "imports torch by itself" not in ours.stderr
            assert "imported again" not in ours.stderr
