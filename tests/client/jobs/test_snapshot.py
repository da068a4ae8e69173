"""submit --snapshot, with an sbatch that keeps the script so that a test can run it at will."""

import os
import re
import sys

import pytest

from tests.support.commands import Workplace

PYTHON = ["env", sys.executable]  # As a program, it costs no import of torch.
SBATCH = """
#!/bin/bash
cat > "$(dirname "$0")/script"; export -p > "$(dirname "$0")/env"; echo 7
"""
TRAIN = """
import os, sys, helper
from pathlib import Path
print("saw", "old", helper.VALUE, *(Path(name).read_text() for name in sys.argv[1:]))
os.makedirs("runs/a", exist_ok=True)
with open("runs/a/steps", "a") as file:
    file.write("x")
"""


class Site(Workplace):
    def __init__(self, folder):
        super().__init__(folder / "home" / "project")
        self.tools = folder / "tools"
        self.write(self.tools / "sbatch", SBATCH).chmod(0o755)
        self.write(self.tools / "squeue", "#!/bin/sh\necho 'CANCELLED|n/a|None'\n").chmod(0o755)
        self.write("train.py", TRAIN)
        self.write("helper.py", "VALUE = 'old'")

    def environment(self, env=None):
        return super().environment({"PATH": f"{self.tools}:{os.environ['PATH']}", **(env or {})})

    def git(self, *words):
        who = "-c", "user.name=me", "-c", "user.email=me@example.org"
        return self.execute(["git", *who, *words], check=True).stdout.strip()

    def submit(self, *words, **options):
        return self.run("submit", "--scheduler=slurm", *words, **options)

    def job(self, status=0, **env):
        """The log of one start of the last job."""
        job = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "localhost", **env}
        script = f". {self.tools}/env; exec bash {self.tools}/script 2>&1"
        done = self.execute(["bash", "-c", script], env=job)
        assert done.returncode == status, done.stdout
        return done.stdout

    def edit(self, *names):
        for path in (self.folder / name for name in names):
            path.write_text(path.read_text().replace("old", "new"))

    def read(self, name):
        return (self.folder / name).read_text()


@pytest.fixture
def site(tmp_path):
    place = Site(tmp_path)
    yield place
    place.close()


@pytest.mark.parametrize("repository", [True, pytest.param(False, marks=pytest.mark.long)])
def test_each_start_runs_the_old_code_on_the_present_data(site, repository):
    small = ["settings.json", "conf/a.yaml", "caf\udce9.txt"]
    data = ["ignored/x", "large/x", "../beside/x"]
    for name in small + data:
        site.write(name, "old")
    site.write("large/weights", "").write_bytes(bytes(21 << 20))
    for job in range(1001):
        site.write(f"train-{job}.log", "")
    site.write(".gitignore", "ignored/")
    (site.folder / "link.yaml").symlink_to(site.folder / "conf/a.yaml")
    site.write("train.py", TRAIN + 'print(open("caf\\udce9.txt").read(), "too")')
    if repository:
        site.git("init")
        site.git("add", "train.py")
    names = [*small[:2], "link.yaml", site.folder / "conf/a.yaml", *data]
    said = site.submit("--snapshot", *PYTHON, site.folder / "train.py", *names).stderr
    assert "uses ignored/, large/ in place" in said
    site.edit("train.py", *small, *data)
    (site.folder / "helper.py").unlink()
    for steps in ("x", "xx"):
        assert "saw old old old old old old new new new\nold too" in site.job()
        assert site.read("runs/a/steps") == steps and not (site.folder / "runs").is_symlink()
    assert '"new"' in site.read("train.py") and not (site.folder / "helper.py").exists()
    assert not list(site.folder.glob(".torchcrew/submitted/*/work*"))


def test_git_tells_the_job_the_commit_that_was_submitted(site):
    site.write("weights", "").write_bytes(bytes(2 << 20))
    for words in (["init"], ["add", "."], ["commit", "-m1"]):
        site.git(*words)
    first = site.git("rev-parse", "HEAD")
    site.submit("--snapshot", "sh", "-c", "git rev-parse HEAD; git status -s -uno; echo end")
    site.edit("train.py")
    site.git("commit", "-am2")
    assert f"{first}\nend\n" in site.job()


HOOK = """
import sys, importlib.util
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "hooked":
            return importlib.util.spec_from_file_location(name, {!r})
sys.meta_path.append(Finder)
"""


def test_editable_installs_and_pythonpath_lead_to_the_snapshot(site):
    files = ["src/listed/__init__.py", "lib/hooked/__init__.py", "more/added.py"]
    for name in files:
        site.write(name, "print('old')")
    hook = HOOK.format(str(site.folder / files[1])) + f"sys.path.append('{site.folder}/src')"
    site.write(site.tools / "sitecustomize.py", hook)
    setup = f"export PYTHONPATH={site.tools}:$PWD/more"
    site.submit("--snapshot", "--setup", setup, *PYTHON, "-c", "import listed, hooked, added")
    site.edit(*files)
    assert "old\nold\nold\n" in site.job()


def test_outputs_replace_only_what_nobody_else_has_changed(site):
    for name in ("count", "notes", "last.log"):
        site.write(name, "old")
    script = "printf + >> count; printf job > notes; mv last.log prev.log; printf job > last.log"
    site.submit("--snapshot", "sh", "-c", f'{script}; ln -sf "$PWD/count" latest; exit 3')
    site.edit("notes")
    assert "the job's is kept as notes.1" in site.job(status=3)
    found = [site.read(name) for name in "count notes notes.1 prev.log last.log latest".split()]
    assert found == ["old+", "new", "job", "old", "job", "old+"]
    site.job(status=3)
    assert site.read("count") == "old++"


def test_a_killed_jobs_outputs_return_and_old_snapshots_go(site):
    kill = "kill -9 $(cat launch.pid)"
    words = "--snapshot", "--setup", "echo $$ > launch.pid", "sh", "-c", f"printf x >> out; {kill}"
    site.submit(*words)
    site.job(status=-9)
    site.job(status=-9)
    site.submit(*words)
    assert site.read("out") == "xx"
    folders = list(site.folder.glob(".torchcrew/submitted/*"))
    for folder in folders:
        os.utime(folder, (0, 0))
    site.submit(*words)
    assert len(folders) == 2 and not any(folder.exists() for folder in folders)


def test_a_launch_that_is_handed_over_returns_its_outputs_too(site):
    site.write(site.tools / "srun", "#!/bin/sh\nprintf x > out; exit 5\n").chmod(0o755)
    site.submit("--snapshot", "--direct", "-n", 1, "true")
    site.job(status=5)
    assert site.read("out") == "x"


def test_without_it_the_log_names_what_has_changed(site):
    site.submit(*PYTHON, "train.py")
    (site.folder / "helper.py").touch()
    assert "has changed" not in site.job() + site.job()
    site.edit("helper.py")
    assert re.search(r"has changed since .*\(helper\.py\).*\nsaw old new", site.job())


def test_what_cannot_be_copied_is_refused_before_queueing(site):
    site.write("../other.py", "")
    assert "../other.py is outside" in site.submit("--snapshot", "../other.py", status=2).stderr
    os.truncate(site.write("huge.py", ""), 201 << 20)
    assert "limit of 200 MB" in site.submit("--snapshot", "train.py", status=2).stderr
    assert not (site.tools / "script").exists() and not (site.folder / ".torchcrew").exists()


OUTPUTS = """
import os, shutil
shutil.rmtree("out")
os.makedirs("archive/empty")
os.removedirs("archive/empty")
assert os.path.islink("archive")
os.mkdir("out")
shutil.move("best", "archive/best")
os.mkdir("best")
os.replace("last.pt", "archive/last.pt")
for name in ("out/new", "best/model.pt", "last.pt"):
    open(name, "w").write("job")
"""


def test_a_script_removes_and_moves_earlier_outputs_as_it_would_in_the_project(site):
    for name in ("out/stale", "best/model.pt", "last.pt", "archive/first.pt"):
        site.write(name, "old")
    site.write(".gitignore", "out/")
    site.write("train.py", OUTPUTS)
    site.submit("--snapshot", "--no-fork", "-n", 1, "train.py")
    site.job()
    assert os.listdir(site.folder / "out") == ["new"]
    names = "best/model.pt last.pt archive/best/model.pt archive/last.pt".split()
    assert list(map(site.read, names)) == ["job", "job", "old", "old"]


def test_a_folder_that_a_shell_makes_anew_is_not_mixed_with_the_old(site):
    site.write("out/stale.pt", "old")
    site.submit("--snapshot", "sh", "-c", "rm -rf out; mkdir out; printf job > out/new")
    site.job()
    assert os.listdir(site.folder / "out") == ["new"] and site.read("out.1/stale.pt") == "old"


def test_a_job_resumes_from_the_small_checkpoint_that_is_there_when_it_starts(site):
    names = "out/last.pt", "out/state.json", "last.ckpt"
    for name in names:
        site.write(name, "old")
    site.submit("--snapshot", "sh", "-c", "cat out/* last.ckpt")
    site.edit(*names)
    assert "newnewnew" in site.job()


def test_runs_returns_the_outputs_of_a_job_that_was_killed(site):
    script = "printf x > out; kill -9 $(cat launch.pid)"
    site.submit("--snapshot", "--setup", "echo $$ > launch.pid", "sh", "-c", script)
    site.job(status=-9)
    site.run("runs")
    assert site.read("out") == "x"


KILLED = """
set -e
arrives() { until [ "$(cat "$PROJECT/$1" 2> /dev/null)" = "$2" ]; do sleep 0.1; done; }
mkdir -p out/a draft
printf 1 > out/a/model.pt; printf x > draft/x; printf + >> count
printf job > next; mv next last.pt
mv best.pt second.pt; printf job > best.pt
arrives out/a/model.pt 1; arrives draft/x x
rm -r draft; printf 2 > next; mv next out/a/model.pt
arrives out/a/model.pt 2
while [ -e "$PROJECT/draft" ]; do sleep 0.1; done
printf + >> count
$END $(cat launch.pid)
"""


@pytest.mark.parametrize("killed", [True, pytest.param(False, marks=pytest.mark.long)])
def test_what_a_job_writes_is_in_the_project_even_if_it_is_killed(site, killed):
    for name in ("count", "last.pt", "best.pt"):
        site.write(name, "old")
    site.submit("--snapshot", "--setup", "echo $$ > launch.pid", "sh", "-c", KILLED)
    site.job(status=-9 * killed, PROJECT=site.folder, END="kill -9" if killed else "true")
    names = "out/a/model.pt count last.pt".split()
    assert list(map(site.read, names)) == ["2", "old++", "job"]
    site.run("runs")
    assert list(map(site.read, [*names, "best.pt", "second.pt"])) == "2 old++ job job old".split()
    assert not list(site.folder.rglob("*.1")) and not (site.folder / "next").exists()
