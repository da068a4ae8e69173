"""Automatic preloading, on small installed packages that note each time they are imported."""

import json
import sys
from collections import Counter

import pytest

from tests.support.commands import Workplace

pytestmark = pytest.mark.linux

# Each imports a package of its own first, which can be shared, and then does this.
UNSHARED = {
    "fails": ("raise ImportError('no driver')", "raises ImportError"),
    "crashes": (
        "if 'template' in ' '.join(sys.orig_argv) and not os.path.exists('train.py'):\n"
        "    os._exit(3)",
        "ends or blocks",
    ),
    "ranked": ("VALUE = os.environ.get('RANK')", "RANK"),
    "walks": ("VALUE = dict(os.environ).get('RANK')", "RANK"),
    "copies": ("ENV = os.environ.copy()", "a copy of the environment"),
    "threaded": (
        "import threading, time\n"
        "thread = threading.Thread(target=time.sleep, args=(60,), daemon=True)\n"
        "thread.start()",
        "starts a thread",
    ),
    "gpu": ("import torch; torch.cuda.is_initialized = lambda: True", "starts the accelerator"),
    "opens": ("FILE = open(__file__)", "keeps a file"),
    "maps": ("import mmap; MEMORY = mmap.mmap(-1, 8)", "shared memory"),
    "locks": ("import multiprocessing; LOCK = multiprocessing.Lock()", "locks"),
    "prints": ("os.write(1, b'hello\\n')", "prints"),
    "arguments": ("VALUE = sys.argv[1:]", "reads sys.argv"),
    "seeds": ("import torch; torch.manual_seed(7)", "random generator"),
    "doubles": ("import torch; torch.set_default_dtype(torch.float64)", "setting of torch"),
    "patches": (
        "from json import dumps; import json\n"
        "json.dumps = lambda value, **more: 'patched' if value == 1 else dumps(value, **more)",
        "replaces json.dumps",
    ),
    "plugin": ("import editable", "your own code"),
}
PACKAGES = {
    **{name: f"import {name}_base\n{code}" for name, (code, _) in UNSHARED.items()},
    **dict.fromkeys((f"{name}_base" for name in UNSHARED), ""),
    **dict.fromkeys(("top", "in_main", "by_helper", "by_editable", "by_name", "in_call"), ""),
    "lazy": "def __getattr__(name):\n"
    "    if name != 'Trainer':\n"
    "        raise AttributeError(name)\n"
    "    import lazy_part\n"
    "    return lazy_part.__name__",
    "lazy_part": "",
    "copies_rank": "from ranked import VALUE",
    "zero": "def only(): pass\ndef _rank(): return int(os.environ.get('RANK', 0))\n"
    "only.rank = getattr(only, 'rank', _rank())\nLOCAL = int(os.getenv('LOCAL_RANK', -1))",
    "uses_later": "import zero\ndef rank(): return zero.only.rank",
    "uses_now": "import zero\nIS_FIRST = not zero.only.rank",
    "copies_now": "from zero import LOCAL",
    "uses_own": "RANK = int(os.getenv('RANK', 0))\nIS_FIRST = RANK == 0",
    "acts": "seen = []\ndef note():\n    seen.append(os.getenv('RANK'))\n    return 0\nN = note()",
    "formats": "import warnings\nold = warnings.formatwarning\n"
    "warnings.formatwarning = lambda *args: f'<{old(*args)}>'",
    "sleeps": "import time; time.sleep(600)",
    "edited": "VALUE = 1",
    "logs": "import logging\nlog = logging.getLogger('logs')",
    "locates": "import __main__\nSCRIPT = getattr(__main__, '__file__', None)",
    "victim": "def name(): return 'plain'\nclass Model:\n    def name(self): return 'plain'",
    "patcher": "import victim\nvictim.name = victim.Model.name = lambda *_: 'patched'",
    "borrower": "from victim import name",
    "exporter": "os.environ['SPEED'] = 'fast'",
    "speed": "VALUE = os.environ.get('SPEED')",
    "early_pace": "VALUE = os.environ.get('PACE')",
    "late_exporter": "os.environ['PACE'] = 'fast'",
    "guarded": "import atexit\nstate = {'pid': os.getpid()}\n"
    "atexit.register(lambda: state['pid'] == os.getpid() and print('flushed'))",
    "named": "class Log:\n    def __init__(self): self.file = f'log-{os.getpid()}'\nlog = Log()",
    "rooted": "def where(folder=os.path.abspath('out')): return folder",
    "c_seeded": "import ctypes\nlibc = ctypes.CDLL(None)\nlibc.srand(os.getpid())",
    "configured": "try:\n    with open('configured.txt') as file: VALUE = file.read()\n"
    "except OSError:\n    VALUE = 'default'",
}


class Site(Workplace):
    """A workplace with PACKAGES installed, and the package `editable` beside them."""

    def __init__(self, folder):
        super().__init__(folder)
        self.log = self.folder / "imports.log"
        for name, code in PACKAGES.items():
            self.module(f"site-packages/{name}.py", code)
        self.module("source/editable.py", "import by_editable")

    def module(self, path, code):
        note = f"with open({str(self.log)!r}, 'a') as log: log.write(__name__ + ' ')"
        self.write(path, f"import os, sys\n{note}\n{code}\n")

    def environment(self, env=None):
        ours = {
            "PYTHONPATH": f"{self.folder / 'site-packages'}:{self.folder / 'source'}",
            "XDG_STATE_HOME": self.folder / "state",
        }
        return super().environment(ours | (env or {}))

    def count(self, *words, **options):
        """A command's result, and how often it has imported each module."""
        self.log.write_text("")
        return self.run(*words, **options), Counter(self.log.read_text().split())


@pytest.fixture
def site(tmp_path):
    place = Site(tmp_path)
    yield place
    place.close()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    place = Site(tmp_path_factory.mktemp("preload"))
    place.run("serve", "-n", 2)
    yield place
    place.close()


def test_the_first_launch_shares_what_the_text_shows_and_the_next_what_the_run_did(site):
    site.module("helper.py", "import by_helper")
    site.write(
        "train.py",
        """
        import importlib, os
        import top, helper, editable, ranked
        from lazy import Trainer
        os.environ["API_TOKEN"] = "sesame"
        def main():
            import in_main
            importlib.import_module("by_" + "name")
            print(Trainer, ranked.VALUE)
        if __name__ == "__main__":
            main()
        """,
    )
    shared = "top by_helper by_editable lazy lazy_part in_main".split()
    own = {"helper": 3, "editable": 3}
    done, first = site.count("launch", "-n", 3, "train.py")
    assert sorted(done.stdout.splitlines()) == [f"lazy_part {rank}" for rank in range(3)]
    assert {name: first[name] for name in (*own, "by_name")} == own | {"by_name": 3}
    assert all(first[name] <= 2 for name in (*shared, "ranked_base")), first  # One trial failed.

    again, second = site.count("launch", "-n", 3, "train.py")
    assert sorted(again.stdout.splitlines()) == sorted(done.stdout.splitlines())
    assert second == dict.fromkeys((*shared, "ranked_base", "by_name"), 1) | own | {"ranked": 3}
    assert done.stderr == again.stderr == ""

    plan, imported = site.count("launch", "--dry-run", "train.py")
    (line,) = (line for line in plan.stdout.splitlines() if line.startswith("preload:"))
    assert set(line.replace(",", "").split()[1:]) >= {*shared, "by_name"} and not imported
    assert "not helper: it is your own code" in plan.stdout
    assert "not ranked: ranked reads RANK" in plan.stdout

    (record,) = site.folder.glob("state/torchcrew/imports/*")
    assert "sesame" not in record.read_text()
    site.assert_nothing_is_left()


def test_no_preload_leaves_all_but_torch_to_the_ranks(site):
    site.write("train.py", "import top")
    assert site.count("launch", "-n", 2, "--no-preload", "train.py")[1] == {"top": 2}


def test_a_module_that_cannot_be_shared_runs_in_each_rank_and_its_imports_do_not(served):
    served.write(
        "train.py",
        """
        import os, json, torch
        try:
            import fails
        except ImportError as error:
            said = str(error)
        import crashes, ranked, copies_rank, threaded, gpu, opens, prints, arguments, seeds
        import doubles, patches, plugin, walks, copies, maps, locks
        assert walks.VALUE == copies.ENV["RANK"] == os.environ["RANK"]
        assert copies_rank.VALUE == ranked.VALUE == os.environ["RANK"]
        assert opens.FILE.read(6) == "import"
        print(said, threaded.thread.is_alive(), arguments.VALUE, torch.initial_seed(),
              torch.get_default_dtype(), json.dumps(1))
        """,
    )
    expected = ["hello", "no driver True ['--fast'] 7 torch.float64 patched"] * 2
    for _ in range(2):
        done, counts = served.count("run", "train.py", "--fast")
        assert (sorted(done.stdout.splitlines()), done.stderr) == (sorted(expected), "")
    del counts["crashes_base"], counts["by_editable"]  # Only the first run's ranks got that far.
    assert counts == dict.fromkeys((*UNSHARED, "copies_rank", "editable"), 2)

    plan = served.run("run", "--dry-run", "train.py").stdout
    reasons = dict(line[6:].split(": ", 1) for line in plan.splitlines() if "  not " in line)
    assert [name for name, (_, why) in UNSHARED.items() if why not in reasons[name]] == []
    assert reasons["copies_rank"] == reasons["ranked"]

    served.write("other.py", "import json, torch; print(torch.get_default_dtype(), json.dumps(1))")
    assert served.run("run", "other.py").stdout == "torch.float32 1\n" * 2


def test_a_module_that_only_keeps_its_rank_is_shared_and_one_that_uses_it_is_not(served):
    served.write(
        "ranks.py",
        """
        import zero, uses_later, uses_now, copies_now, uses_own, acts
        numbers = (zero.only.rank, zero.LOCAL, uses_later.rank(), copies_now.LOCAL)
        assert set(map(type, numbers)) == {int}
        print(*numbers, *acts.seen, uses_now.IS_FIRST, uses_own.IS_FIRST)
        """,
    )
    for _ in range(2):
        done, counts = served.count("run", "ranks.py")
        assert sorted(done.stdout.splitlines()) == ["0 0 0 0 0 True True", "1 1 1 1 1 False False"]
    assert counts == dict.fromkeys(("uses_now", "copies_now", "uses_own", "acts"), 2)


def test_a_format_for_warnings_comes_with_its_package_and_builds_on_an_earlier_one(served):
    show = "print(repr(warnings.formatwarning('old', Warning, 'none.py', 1)))"
    served.write("formatted.py", f"import warnings\n{show}\nimport formats\n{show}")
    done, counts = served.count("run", "formatted.py")
    plain = "none.py:1: Warning: old\n"
    assert Counter(done.stdout.splitlines()) == {repr(plain): 2, repr(f"<{plain}>"): 2}
    assert counts == {"formats": 1}
    own = "exec('warnings.formatwarning = lambda *_: 7')"
    served.write("formatted.py", f"import warnings\n{own}\nimport formats\n{show}")
    assert served.run("run", "-n", 1, "formatted.py").stdout == "'<7>'\n"


def test_a_patch_comes_with_the_package_that_makes_it(served):
    served.write(
        "optional.py",
        """
        import sys, victim
        print(victim.name())
        import patcher, borrower
        print(victim.name(), victim.Model().name(), borrower.name())
        """,
    )
    done, counts = served.count("run", "-n", 1, "optional.py")
    assert done.stdout == "plain\npatched patched patched\n" and counts["patcher"] == 1
    code = "import victim, borrower; print(victim.name(), victim.Model().name(), borrower.name())"
    served.write("optional.py", code)
    assert served.run("run", "-n", 1, "optional.py").stdout == "plain plain plain\n"


def test_a_variable_that_a_package_sets_reaches_only_what_is_imported_after_it(served):
    def printed(source):
        return served.run("run", "-n", 1, served.write("variables.py", source)).stdout

    assert printed("import exporter, speed, early_pace; print(speed.VALUE)") == "fast\n"
    code = "import speed, late_exporter, early_pace; print(speed.VALUE, early_pace.VALUE)"
    assert printed(code) == "None fast\n"


def test_what_a_package_keeps_of_its_process_is_each_ranks_own(served):
    served.write(
        "keeps.py",
        """
        import os, guarded, named, rooted, c_seeded
        assert named.log.file == f"log-{os.getpid()}"
        assert rooted.where() == os.path.abspath("out")
        first = c_seeded.libc.rand()
        c_seeded.libc.srand(os.getpid())
        assert first == c_seeded.libc.rand()
        """,
    )
    assert served.run("run", "keeps.py").stdout == "flushed\n" * 2


def test_a_package_finds_its_file_in_the_working_directory(served):
    file = served.write("configured.txt", "mine")
    served.write("reads.py", "import configured; print(configured.VALUE)")
    printed = served.run("run", "-n", 1, "reads.py").stdout
    file.unlink()
    assert printed == "mine\n"


def test_an_extension_that_another_has_imported_comes_with_all_its_parts(work):
    work.write(
        "parts.py",
        """
        from torchcrew.template.journal import Journal
        journal = Journal({}, lambda *_: None)
        with journal.recording("xml.etree.ElementTree"):
            import xml.etree.ElementTree  # _elementtree imports pyexpat as it initialises.
        journal.hide()
        journal.hidden.enter_rank(lambda *_: True, lambda: None)
        from pyexpat import *
        print(errors.__name__, model.__name__)
        """,
    )
    done = work.execute([sys.executable, "parts.py"])
    assert (done.stdout, done.stderr) == ("pyexpat.errors pyexpat.model\n", "")


@pytest.mark.integration  # It needs dill.
def test_a_package_knows_the_script_as_main(served):
    served.write(
        "pickles.py",
        """
        import dill, locates
        class Row: pass
        print(type(dill.loads(dill.dumps(Row()))) is Row, locates.SCRIPT == __file__)
        """,
    )
    assert served.run("run", "-n", 1, "pickles.py").stdout == "True True\n"


def test_a_configuration_of_logging_disables_no_logger_of_a_later_import(served):
    served.write(
        "configures.py",
        """
        import logging.config
        logging.config.dictConfig({"version": 1})
        import logs
        logs.log.warning("shown")
        """,
    )
    assert served.run("run", "-n", 1, "configures.py").stderr == "shown\n"


def test_a_stale_record_costs_only_time(served):
    served.write("stale.py", "import top, json, torch; print(torch.get_default_dtype())")
    before = set(served.folder.glob("state/torchcrew/imports/*"))
    served.run("run", "stale.py")
    (path,) = set(served.folder.glob("state/torchcrew/imports/*")) - before
    stale = ["gone", "", ".", "a b", "top.gone.deeper", "doubles", "fails", "editable", "sleeps"]
    path.write_text(json.dumps({"version": 1, "modules": stale}))
    done, counts = served.count("run", "--stall-after", 1, "--stall-timeout", 60, "stale.py")
    assert done.stdout == "torch.float32\n" * 2 and "editable" not in counts
    assert "sleeps" in done.stderr
    assert not set(json.loads(path.read_text())["modules"]) & set(stale)


def test_a_restart_shares_what_the_first_attempt_imported(served):
    served.write(
        "restarts.py",
        """
        import os, torch.distributed as dist
        __import__("by_name")
        dist.init_process_group("gloo")
        dist.barrier()
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "2"
        """,
    )
    assert served.count("run", "--max-restarts", 2, "restarts.py")[1] == {"by_name": 2 + 1}


def test_a_function_from_a_notebook_shares_its_imports(served):
    cell = (
        "import torchcrew as tc\n"
        "def work():\n"
        "    import in_call\n"
        "    return in_call.__name__\n"
        "print(tc.parallelize(job=tc.job_load('.torchcrew/job.json'))(work)())"
    )
    served.log.write_text("")
    assert served.execute([sys.executable, "-c", cell]).stdout == "in_call\n"
    assert served.log.read_text().split() == ["in_call"]


def test_a_served_job_sees_an_edit_of_an_installed_module(served):
    served.write("edit.py", "import edited; print(edited.VALUE)")
    assert served.run("run", "edit.py").stdout == "1\n1\n"
    served.module("site-packages/edited.py", "VALUE = 22")
    assert served.run("run", "edit.py").stdout == "22\n22\n"


@pytest.mark.parametrize(
    ("options", "source"), [(["--preload", "sleeps"], ""), ([], "import sleeps")]
)
def test_an_import_that_hangs_is_named_and_ends_the_run(site, options, source):
    site.write("train.py", source)
    limits = "--stall-after", 1, "--stall-timeout", 3
    done = site.run("launch", "-n", 1, *limits, *options, "train.py", status=124)
    *_, notice, end = done.stderr.splitlines()
    assert "the import of sleeps on " in notice and "the import of sleeps on " in end
    site.assert_nothing_is_left()


COUNTING = """
    import sys
    if "torchcrew.template.main" in " ".join(sys.orig_argv):
        import os, time, types
        sys.modules["torch"] = torch = types.ModuleType("torch")
        torch.cuda = types.SimpleNamespace(device_count=lambda: {count})
    else:
        from torchcrew.system import resources
        resources.may_have_accelerators = lambda: True
    """


@pytest.mark.parametrize(
    ("count", "status", "said"),
    [("time.sleep(600)", 124, "has not moved"), ("os.kill(os.getpid(), 9)", 1, "SIGKILL")],
)
def test_a_device_count_that_hangs_or_crashes_is_named(site, count, status, said):
    site.write("site-packages/sitecustomize.py", COUNTING.format(count=count))
    words = "launch", "--no-fork", "--stall-timeout", 2, "true"
    done = site.run(*words, env={"TORCHCREW_DEVICE": None}, status=status)
    assert "the count of the accelerators" in done.stderr and said in done.stderr
    site.assert_nothing_is_left()
