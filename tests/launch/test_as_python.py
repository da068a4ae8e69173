"""A script must not be able to tell a rank, forked or not, from `python script.py`."""

import json
import os
import sys

import pytest
import torch

from tests.support.commands import BOTH_WAYS, TORCHCREW

SELF_PORTRAIT = """
    import builtins, gc, json, multiprocessing, os, pickle, signal, sys, threading
    import sibling

    class Own:
        pass

    process = multiprocessing.current_process()
    print(json.dumps({
        "name": __name__,
        "file": __file__,
        "spec": __spec__ and __spec__.name,
        "package": __package__,
        "argv": sys.argv,
        "path": sys.path[0],
        "is_main": sys.modules["__main__"].__dict__ is globals(),
        "builtins": __builtins__ is builtins,
        "pickles": type(pickle.loads(pickle.dumps(Own()))) is Own,
        "collector": gc.isenabled(),
        "threads": [thread.name for thread in threading.enumerate()],
        "handlers": [str(signal.getsignal(number)).split(" at ")[0] for number in range(1, 20)],
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "start_method": multiprocessing.get_start_method(allow_none=True),
        "process": [process.name, process.daemon],
        "cwd": os.getcwd(),
        "stdin": [sys.stdin.name, sys.stdin.read()],
    }))
"""


@BOTH_WAYS
@pytest.mark.parametrize(
    "command",
    [["code/show.py", "a b", "--n", "", "--log", "-m"], ["-m", "code_package.show", "--r", "16"]],
    ids=["script", "module"],
)
def test_main_argv_path_and_handlers_are_pythons_own(warm, way, command):
    for name in ("code/show.py", "code_package/show.py"):
        warm.write(name, SELF_PORTRAIT)
    for name in ("code/sibling.py", "sibling.py", "code_package/__init__.py"):
        warm.write(name, "")
    plain = warm.execute([sys.executable, *command])
    ranks = warm.run("run", *way, *command).stdout.splitlines()
    assert [json.loads(line) for line in ranks] == [json.loads(plain.stdout)] * 2


@BOTH_WAYS
def test_exit_joins_threads_runs_atexit_and_flushes_everything(warm, way):
    warm.write(
        "leave.py",
        """
        import atexit, bz2, csv, ctypes, os, tempfile, threading, time
        rank = os.environ["RANK"]
        unclosed = open(f"unclosed{rank}", "w")
        unclosed.write("kept")
        zipped = bz2.open(f"zipped{rank}.bz2", "wt")
        zipped.write("kept")
        scratch = tempfile.TemporaryDirectory(dir=".", prefix="scratch")
        named = tempfile.NamedTemporaryFile(dir=".", prefix="scratch")
        class Finalized:
            def __del__(self):
                print("finalized")
        keep = Finalized()
        ctypes.CDLL(None).printf(b"from C\\n")
        atexit.register(print, "atexit")
        threading.Thread(target=lambda: (time.sleep(0.2), print("thread"))).start()
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        """,
    )
    lines = warm.run("run", "-n", 1, *way, "leave.py").stdout.splitlines()
    assert {"from C", "thread", "atexit"} <= set(lines)
    assert lines.index("thread") < lines.index("atexit")
    assert (warm.folder / "unclosed0").read_text() == "kept"
    assert not list(warm.folder.glob("scratch*"))
    if not way:  # Python itself finalizes nothing while a daemon thread holds the globals.
        import bz2

        assert bz2.decompress((warm.folder / "zipped0.bz2").read_bytes()) == b"kept"
        assert "finalized" in lines


@BOTH_WAYS
@pytest.mark.parametrize(
    ("code", "status", "said"),
    [
        ("raise SystemExit", 0, ""),
        ("raise SystemExit(3)", 3, "exited with status 3"),
        ("raise SystemExit('no data')", 1, "exited with status 1: no data"),
        ("import os; os._exit(5)", 5, "exited with status 5"),
        ("import os; os.abort()", 134, "SIGABRT"),
        ("raise KeyboardInterrupt", 130, "raised KeyboardInterrupt"),
    ],
)
def test_the_exit_status_is_the_scripts(warm, way, code, status, said):
    done = warm.run("run", *way, "python", "-c", code, status=status)
    assert said in done.stderr
    assert done.stderr.count("Root cause") == bool(status)


def test_objects_are_finalized_once_even_after_the_script_froze_them(warm):
    warm.write("owner.py", "class Owner:\n    def __del__(self, print=print): print('finalized')")
    warm.write(
        "frozen.py",
        """
        import gc
        from owner import Owner
        owner = Owner()
        owner.part = Owner()
        unclosed = open("unclosed", "w")
        unclosed.write("kept")
        gc.freeze()
        """,
    )
    assert warm.run("run", "-n", 1, "frozen.py").stdout == "finalized\n" * 2
    assert (warm.folder / "unclosed").read_text() == "kept"


@pytest.mark.parametrize("holder", ["", "torch.held = lambda: None"], ids=["freed", "held"])
def test_native_objects_are_closed_and_a_finalizers_error_shows(warm, holder):
    warm.write(
        "native.py",
        f"""
        import sqlite3, sys, torch
        class Saver:
            def __del__(self):
                raise OSError(f"could not save {{name}}")
        name, saver = "this", Saver()
        unclosed = sqlite3.connect("data")
        unclosed.executescript("pragma journal_mode=wal; create table rows(a)")
        {holder}
        sys.exit(3)
        """,
    )
    done = warm.run("run", "-n", 1, "native.py", status=3)
    assert done.stderr.count("OSError: could not save this") == 1
    assert [path.name for path in warm.folder.glob("data*")] == ["data"]


@pytest.mark.linux
def test_a_native_librarys_exit_handler_runs(warm):
    code = """if True:
        import ctypes, torch
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"from C")), None)
    """
    assert warm.run("run", "python", "-c", code).stdout == "from C\n" * 2


@pytest.mark.skipif(torch.__version__ >= "2.11", reason="it has no folder for such modules")
def test_each_run_can_have_torch_generate_a_module(warm):
    warm.write(
        "remote.py",
        """
        import torch, torch._dynamo
        from torch.distributed.nn.jit import instantiator

        @torch.jit.interface
        class Twice:
            def forward(self, x: torch.Tensor) -> torch.Tensor: pass

        print(instantiator.instantiate_scriptable_remote_module_template(Twice, False).__name__)
        """,
    )
    for _ in range(2):
        assert warm.run("run", "remote.py").stdout == "_remote_module___torch___Twice\n" * 2


@pytest.mark.linux
def test_only_the_exit_functions_of_a_ranks_own_extensions_run(work):
    register = "import ctypes; ctypes.pythonapi.Py_AtExit(ctypes.CDLL(None).{})"
    work.write("site-packages/checks_leaks.py", register.format("abort"))
    work.write("own.py", "import torch, checks_leaks\n" + register.format("malloc_stats"))
    words = "launch", "--preload", "checks_leaks", "own.py"
    done = work.run(*words, env={"PYTHONPATH": work.folder / "site-packages"})
    assert "in use bytes" in done.stderr


@pytest.mark.linux
@BOTH_WAYS
def test_a_child_that_reads_from_a_rank_may_finish(warm, way):
    warm.write(
        "pipe.py",
        """
        import subprocess
        command = "sort -n > sorted; sleep 1; mv sorted log"
        child = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, text=True)
        for step in range(1000):
            print(step, file=child.stdin)
        """,
    )
    warm.run("run", "-n", 1, *way, "pipe.py")
    assert (warm.folder / "log").read_text().split() == list(map(str, range(1000)))


def test_a_redirected_log_that_is_cut_is_named(work):
    work.write("talk.py", "for _ in range(20_000): print('x' * 100)")
    launch = [*TORCHCREW, "launch", "--no-fork", "--log-dir", "logs", "-r", 3, "talk.py"]
    done = work.execute(["sh", "-c", 'ulimit -f 1024; exec "$@"', "sh", *launch])
    assert "stdout.log ends here: File too large" in done.stderr


def test_a_relative_path_that_torch_opens_at_import_is_the_users(work):
    env = {"TORCH_LOGS": "dynamo", "TORCH_LOGS_OUT": "torch.log"}
    work.run("launch", "python", "-c", "import torch", env=env)
    assert (work.folder / "torch.log").exists()


def test_ranks_have_the_umask_of_whoever_starts_the_run(warm):
    assert warm.run("run", "-n", 1, "sh", "-c", "umask", umask=0o027).stdout == "0027\n"


def test_every_rank_of_every_run_has_its_own_random_state(warm):
    warm.write(
        "draw.py",
        """
        import random, uuid, numpy, torch
        print(random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item())
        """,
    )
    draws = [word for _ in range(2) for word in warm.run("run", "draw.py").stdout.split()]
    assert len(set(draws)) == len(draws) == 12


@pytest.mark.parametrize(
    ("way", "method"),
    [
        ([], None),
        ([], "spawn"),
        pytest.param([], "forkserver", marks=pytest.mark.long),
        pytest.param(["--no-fork"], None, marks=pytest.mark.long),
        pytest.param(["--no-fork"], "spawn", marks=pytest.mark.integration),
    ],
)
def test_loader_workers_run_under_each_start_method(warm, way, method):
    warm.write(
        "load.py",
        f"""
        import torch
        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 6
            def __getitem__(self, index):
                return index * index
        if __name__ == "__main__":
            torch.ones(300, 300) @ torch.ones(300, 300)
            loader = torch.utils.data.DataLoader(
                Squares(), batch_size=3, num_workers=1, multiprocessing_context={method!r}
            )
            print([batch.tolist() for batch in loader])
        """,
    )
    assert warm.run("run", "-n", 1, *way, "load.py").stdout == "[[0, 1, 4], [9, 16, 25]]\n"


@pytest.mark.linux
def test_sys_modules_follows_the_scripts_imports(warm):
    warm.write(
        "look.py",
        """
        import sys
        names = "torch", "torch._dynamo", "sympy"
        print([name in sys.modules for name in names])
        import torch
        print([name in sys.modules for name in names])
        torch.optim.SGD([torch.ones(1)], 0.1)
        print([name in sys.modules for name in names])
        """,
    )
    lines = warm.run("run", "-n", 1, "look.py").stdout.splitlines()
    assert lines == ["[False, False, False]", "[True, False, False]", "[True, True, True]"]


@pytest.mark.linux
def test_ranks_are_forks_of_a_template_with_torch_and_its_compiler(warm):
    code = "import os, torch._dynamo as d; print(id(d), open('/proc/self/comm').read()[:11])"
    first, second = warm.run("run", "python3", "-c", code).stdout.splitlines()
    assert first == second and first.endswith("torchcrew-r")


def test_interpreter_flags_and_other_programs_are_run_as_given(warm):
    done = warm.run("run", "python", "-O", "-W", "error", "-c", "print(__debug__)")
    assert done.stdout == "False\n" * 2
    done = warm.run("run", "sh", "-c", 'echo "$RANK/$WORLD_SIZE $0"', "local=${local_rank}")
    assert sorted(done.stdout.splitlines()) == ["0/2 local=0", "1/2 local=1"]
    script = warm.write("job.sh", "#!/bin/sh\nexit 4\n")
    assert "bash job.sh" in warm.run("run", "job.sh", status=2).stderr
    script.chmod(0o755)
    assert "exited with status 4" in warm.run("run", "--no-python", "job.sh", status=4).stderr


def test_a_module_of_the_scripts_own_is_not_hidden_by_a_preloaded_one(warm):
    warm.write("sympy.py", "origin = 'mine'")
    warm.write("use.py", "import sympy; print(sympy.origin)")
    assert warm.run("run", "use.py").stdout == "mine\n" * 2


THREADS = (
    "import torch; print(torch.get_num_threads(), (torch.ones(500, 500) @ torch.ones(500)).sum())"
)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_are_the_usable_cpus_divided_by_the_ranks(warm):
    from torchcrew.system.resources import usable_cpus

    for ranks in (1, 2, 3):
        lines = warm.run("run", "-n", ranks, "python", "-c", THREADS).stdout.splitlines()
        assert lines == [f"{max(1, usable_cpus() // ranks)} tensor(250000.)"] * ranks


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_an_inherited_binding_counts_and_the_users_thread_count_wins(work):
    code = "import os; print(os.environ['OMP_NUM_THREADS'])"
    launch = ["launch", "--no-fork", "python", "-c", code]
    one_cpu = {min(os.sched_getaffinity(0))}
    assert work.run(*launch, preexec_fn=lambda: os.sched_setaffinity(0, one_cpu)).stdout == "1\n"
    assert work.run(*launch, env={"OMP_NUM_THREADS": 3}).stdout == "3\n"
    pbs = {"PBS_JOBID": "1.server", "NCPUS": 2, "OMP_NUM_THREADS": 2}  # Its value, not the user's.
    assert work.run("launch", "-n", 2, *launch[1:], env=pbs).stdout == "1\n1\n"


@pytest.mark.parametrize(
    "setting",
    ['os.environ["TORCH_LOGS"] = "+dynamo"', "os.environ.update(settings)"],
    ids=["a constant", "at run time"],
)
def test_a_variable_set_above_import_torch_takes_effect(work, setting):
    work.write(
        "early.py",
        f"""
        import logging, os
        print("once")
        settings = dict(TORCH_LOGS="+dynamo")
        {setting}
        import torch
        print(logging.getLogger("torch._dynamo").level)
        """,
    )
    done = work.run("launch", "early.py")
    assert done.stdout == "once\n10\n"
    is_forked = "imports torch by itself" not in done.stderr
    assert is_forked == ("update" not in setting) or sys.platform != "linux"


def test_the_compilers_variable_takes_effect_below_import_torch(work):
    work.write(
        "below.py",
        """
        import os, torch
        print("once")
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        print(bool(torch._dynamo.config.disable))
        """,
    )
    assert work.run("launch", "below.py").stdout == "once\nTrue\n"


@pytest.mark.linux
def test_a_variable_that_surprises_torch_stops_one_launch_and_the_next_is_right(work):
    work.write(
        "hidden.py",
        """
        import logging, os
        print("once")
        getattr(os, "environ")["TORCH_LOGS"] = "+dynamo"
        try:
            import torch
        except BaseException:
            print("caught")
        print(logging.getLogger("torch._dynamo").level)
        """,
    )
    first = work.run("launch", "hidden.py", status=1)
    assert first.stdout == "once\n"
    assert "has set TORCH_LOGS, too late for the preloaded torch" in first.stderr
    assert work.run("launch", "hidden.py").stdout == "once\n10\n"


@pytest.mark.linux
def test_only_a_change_that_matters_at_import_costs_a_new_template(work):
    code = "import os, torch._dynamo as d; print(os.getppid(), bool(d.config.disable))"

    def run(**env):
        return work.run("run", "python", "-c", code, env=env).stdout.split()

    work.run("serve", "-n", 1)
    template, _ = run()
    assert run(TERM="other", COLUMNS=50, MY_SETTING=1, CUDA_VISIBLE_DEVICES="") == [
        template,
        "False",
    ]
    other, disabled = run(TORCH_COMPILE_DISABLE=1)
    assert (other != template, disabled) == (True, "True")


def test_a_quick_edit_of_the_same_size_is_not_hidden_by_its_bytecode(warm):
    warm.write("use.py", "import value; print(value.x)")
    for number in range(4):
        module = warm.write("value.py", f"x = {number}")
        os.utime(module, (1e9, 1e9))
        done = warm.run("run", "-n", 1, "use.py", env={"PYTHONDONTWRITEBYTECODE": None})
        assert done.stdout == f"{number}\n"


def test_a_variable_set_below_import_torch_keeps_the_fork(warm):
    code = "import os, torch; os.environ['TORCH_CUDA_ARCH_LIST'] = '8.0'"
    assert warm.run("run", "-n", 1, "python", "-c", code).stderr == ""
