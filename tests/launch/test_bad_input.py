"""One clear message, once and not once for each rank, with no traceback of ours."""

import socket
import sys

import pytest

from torchcrew.cli.main import COMMANDS


@pytest.mark.parametrize(
    ("words", "env", "cause"),
    [
        ("-n 2 trian.py", {}, "there is no script trian.py in"),
        ("-n 2 python3 trian.py", {}, "there is no script trian.py in"),
        ("-n 2 no-such-program", {}, "no script or program no-such-program"),
        ("-n 2 broken.py", {}, "broken.py cannot run: SyntaxError"),
        ("-n 2 -m broken", {}, "broken.py cannot run: SyntaxError"),
        ("-n 2", {}, "name what to run"),
        ("python", {}, "name a script"),
        ("-n 0 t.py", {}, "'0' must be a whole number of at least 1"),
        ("--nproc-per-node 0 t.py", {}, "'0' must be at least 1"),
        (
            "--nprocs-per-node 2 t.py",
            {},
            "unknown option --nprocs-per-node; did you mean --nproc-per-node?",
        ),
        ("--lr 0.2 t.py", {}, "unknown option --lr; a script's own options go after its name"),
        ("--tee 4 t.py", {}, "1 (stdout), 2 (stderr) or 3 (both)"),
        ("--stall-after soon t.py", {}, "'soon' must be a number of seconds"),
        ("--master-port 70000 t.py", {}, "over the limit of 65,535"),
        ("--nnodes 2 t.py", {}, "--nnodes 2 needs hosts"),
        ("--node-rank 1 t.py", {}, "--node-rank 1 needs --nnodes"),
        ("--standalone --nnodes 2 t.py", {}, "--standalone means one host"),
        ("-m --no-python t", {}, "give one of them"),
        ("--log-dir t.py/logs t.py", {}, "cannot make the log folder"),
        ("--no-fork -n 3 --nproc-per-node 2 t.py", {}, "-n 3 contradicts --nproc-per-node 2"),
        ("--no-fork --nproc-per-node xpu t.py", {"TORCHCREW_DEVICE": "cpu"}, "no such device"),
        ("--iface nope0 t.py", {}, "--iface nope0: no such interface"),
        ("-n 2 t.py", {"TORCHCREW_DEVICE": "tpu"}, 'TORCHCREW_DEVICE="tpu" is not a device'),
        ("-n 2 t.py", {"TORCHCREW_BACKEND": "nickel"}, '"nickel" is not a backend'),
        ("-n 2 t.py", {"GLOO_SOCKET_IFNAME": "^lo"}, "Gloo takes exact names"),
        ("t.py", {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}, "several copies of this launch"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(work, words, env, cause):
    work.write("t.py", "print('ran')")
    work.write("broken.py", "x = (1,\nprint(x")
    done = work.run("launch", *words.split(), env=env, status=2)
    assert done.stderr.count("torchcrew: ") == done.stderr.count(cause) == 1, done.stderr
    assert "Traceback" not in done.stderr
    assert done.stdout == ""
    work.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("content", "cause"),
    [("#!/bin/sh\r\necho ran\r\n", "Windows line ends"), ("\ufeff#!/bin/sh\n", "byte-order mark")],
)
def test_a_script_that_an_editor_has_spoiled_is_named(work, content, cause):
    work.write("c.sh", content).chmod(0o755)
    assert cause in work.run("launch", "./c.sh", status=2).stderr


def test_a_busy_port_is_named(work):
    work.write("t.py", "")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        done = work.run("launch", "-n", 2, "--master-port", port, "t.py", status=2)
    assert done.stderr.startswith(f"torchcrew: cannot listen on port {port}: ")
    assert done.stderr.count("\n") == 1


def test_a_missing_module_is_reported_once(warm):
    done = warm.run("run", "-m", "no_such_module", status=1)
    assert done.stderr.count("No module named no_such_module") == 1


@pytest.mark.linux
def test_a_preload_that_is_not_installed_is_named(work):
    work.write("t.py", "")
    done = work.run("launch", "--preload", "no_such_package", "t.py", status=2)
    assert done.stderr.startswith("torchcrew: cannot preload no_such_package: it is not installed")


def test_a_script_without_a_command_gets_a_hint(work):
    assert "torchcrew launch train.py" in work.run("train.py", status=2).stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(work, command):
    assert work.run(command, "--help").stdout.startswith(f"usage: torchcrew {command}")


@pytest.mark.parametrize(("command", "flag"), [("submit", "--hosts"), ("run", "--direct")])
def test_help_offers_no_option_that_the_command_refuses(work, command, flag):
    assert flag not in work.run(command, "--help").stdout


def test_the_package_and_the_launcher_load_no_torch(work):
    code = (
        "import sys, torchcrew; light = len(sys.modules); torchcrew.parallelize, torchcrew.serve;"
        "import torchcrew.cli.launch, torchcrew.hub.main, torchcrew.agent.main;"
        "print(light < 100, 'torch' in sys.modules, 'numpy' in sys.modules)"
    )
    assert work.execute([sys.executable, "-c", code]).stdout == "True False False\n"


@pytest.mark.linux
def test_a_torch_that_crashes_as_it_loads_is_no_bad_usage(work):
    work.write("broken/torch/__init__.py", "import os; os.abort()")
    work.write("t.py", "")
    done = work.run("launch", "t.py", env={"PYTHONPATH": work.folder / "broken"}, status=1)
    assert "was killed by SIGABRT while it imported torch" in done.stderr
