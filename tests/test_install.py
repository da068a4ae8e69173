"""The package as a stranger gets it: outside the checkout, with only what it says that it needs.

Those dependencies are links into this environment, so torch is not downloaded again.
"""

import email
import importlib.metadata
import re
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import torchcrew as tc
from tests.metrics.reading import stored_means

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[1]
RELEASE = f"torchcrew-{tc.__version__}"
CACHES = {"__pycache__", ".ruff_cache"}
OUTSIDE = {"PYTHONPATH": None, "VIRTUAL_ENV": None}


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *words], check=True, timeout=600)


def content(folder):
    files = {each.relative_to(folder): each for each in folder.rglob("*") if each.is_file()}
    return {
        name: each.read_bytes() for name, each in files.items() if CACHES.isdisjoint(name.parts)
    }


def needed(requirements, extras=()):
    parsed = map(Requirement, requirements or ())
    asked = [{"extra": extra} for extra in ("", *extras)]
    return [each for each in parsed if not each.marker or any(map(each.marker.evaluate, asked))]


def link(requirements, packages):
    """Put these distributions, and those that they need, into a site-packages folder."""
    for requirement in requirements:
        found = importlib.metadata.distribution(requirement.name)
        tops = {file.parts[0] for file in found.files} - {"..", "__pycache__"}
        new = [top for top in tops if not (packages / top).exists()]
        for top in new:
            (packages / top).symlink_to(found.locate_file(top))
        if new or requirement.extras:
            link(needed(found.requires, requirement.extras), packages)


def install(prefix, linked, *words):
    """Returns the installed package's folder."""
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    link(linked, packages)
    pip("--python", prefix / "bin/python", "install", "--no-compile", *words)
    return packages / "torchcrew"


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """A folder with the sdist, its content, and the wheel that was built from that."""
    folder = tmp_path_factory.mktemp("dist")
    pip("install", "--no-compile", "--target", folder / "tools", "hatchling")

    def build(kind, source):
        command = [sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", folder]
        subprocess.run(command, cwd=source, env={"PYTHONPATH": folder / "tools"}, check=True)

    build("sdist", ROOT)
    subprocess.run(["tar", "xf", f"{RELEASE}.tar.gz"], cwd=folder, check=True)
    build("wheel", folder / RELEASE)
    return folder


@pytest.fixture(scope="module")
def wheel(dist):
    return dist / f"{RELEASE}-py3-none-any.whl"


@pytest.fixture(scope="module")
def metadata(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return email.message_from_bytes(archive.read(f"{RELEASE}.dist-info/METADATA"))


@pytest.fixture(scope="module")
def dependencies(metadata):
    return needed(metadata.get_all("Requires-Dist"))


def check_quick_start(work, prefix):
    """Its script gives the same losses alone and on two ranks, and a report with plots."""
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/quickstart.md").read_text())
    (script,) = [code for code in blocks if "tc.History" in code]
    env = {**OUTSIDE, "PATH": f"{prefix}/bin:/usr/bin:/bin"}

    def run(program, *words, cwd=work.folder):
        done = work.execute([prefix / "bin" / program, *words], env=env, cwd=cwd, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert run("torchcrew", "--version") == f"torchcrew {tc.__version__}\n"
    losses = []
    for starter in ["python"], ["torchcrew", "launch", "-n", 2]:
        folder = work.write(f"{starter[0]}/train.py", script).parent
        run(*starter, "train.py", cwd=folder)
        (page,) = folder.glob("runs/*/report.html")
        assert list(page.parent.glob("metric-plots/*.png"))
        losses.append([mean for _, mean in stored_means(page.parent)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3) and losses[0][-1] < losses[0][0] / 2
    return run


def test_the_archives_hold_the_licence_and_no_more_than_they_should(dist, wheel, metadata):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.partition("/")[0] for name in names} == {"torchcrew", f"{RELEASE}.dist-info"}
    assert {"torchcrew/py.typed", f"{RELEASE}.dist-info/licenses/LICENSE"} <= set(names)
    assert (metadata["Version"], metadata["License-Expression"]) == (tc.__version__, "MIT")
    assert f"\n## {tc.__version__}\n" in (dist / RELEASE / "CHANGELOG.md").read_text()
    assert content(dist / RELEASE / "tests") == content(ROOT / "tests")
    with tarfile.open(dist / f"{RELEASE}.tar.gz") as archive:
        assert sum(member.size for member in archive) < 10e6


def test_the_quick_start_runs_from_the_wheel(work, wheel, dependencies):
    prefix = work.folder / "env"
    package = install(prefix, dependencies, "--no-index", wheel)
    assert content(package) == content(ROOT / "src/torchcrew")
    check_quick_start(work, prefix)


def test_the_quick_start_runs_from_a_git_url(work, dist, dependencies):
    git = ["git", "-c", "user.name=ada", "-c", "user.email=ada@example.org"]
    git += [f"--git-dir={work.folder}/torchcrew.git", f"--work-tree={dist / RELEASE}"]
    for words in "init", "add --all -- . :!PKG-INFO", "commit --no-gpg-sign -m release":
        subprocess.run([*git, *words.split()], cwd=dist / RELEASE, check=True, capture_output=True)
    prefix = work.folder / "env"
    package = install(prefix, dependencies, f"git+file://{work.folder}/torchcrew.git")
    assert content(package) == content(ROOT / "src/torchcrew")
    check_quick_start(work, prefix)


@pytest.mark.long
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="they have no wheels for this Python")
def test_the_quick_start_runs_with_the_oldest_dependencies(work, wheel, dependencies):
    (torch,) = [each for each in dependencies if each.name == "torch"]
    oldest = [str(each).replace(">=", "==") for each in dependencies if each is not torch]
    install(work.folder / "env", [torch], wheel, *oldest)
    run = check_quick_start(work, work.folder / "env")
    for command in "test", "doctor", "runs", "serve -n 2 python/train.py", "run", "stop":
        run("torchcrew", *command.split())
