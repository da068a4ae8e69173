"""The real command, on a machine that is healthy, and on one that is broken in several ways."""

import os
import shutil
import socket
import sys
import sysconfig
import venv
from pathlib import Path

import msgspec
import psutil
import pytest

import torchcrew
from tests.checks.reports import Report
from tests.support.commands import TORCHCREW, wait_for
from torchcrew.torch_private.features import missing

NAMES = """
    scheduler mpi rank-variables hosts python torch accelerators backends names interfaces settings
    shared-memory descriptors cpus working-directory temporary-folder fork trackers all-reduce
"""


def doctor(work, *words, program=TORCHCREW, **options):
    return Report(work.execute([*program, "doctor", "--json", *words], **options))


@pytest.fixture
def broken_torch(work):
    """It also makes a run cheap, so it is the setting for other faults."""
    work.write("site/torch/__init__.py", 'raise OSError("libcudnn.so.9: no such file")')
    return {"PYTHONPATH": "site"}


@pytest.fixture
def fake_ssh(work):
    """Every host is this machine, but those named dead* refuse."""
    script = """
        #!/bin/bash
        host=${@: -2:1}
        [[ $host != dead* ]] || { echo "ssh: connect to $host: Connection refused" >&2; exit 255; }
        exec bash -c "${@: -1}"
    """
    path = work.write("bin/ssh", script)
    path.chmod(0o755)
    return {"TORCHCREW_SSH": path}


def test_a_healthy_machine_passes_every_check_and_keeps_nothing(work):
    report = doctor(work, env={"TORCHCREW_DEVICE": "cpu"})
    assert (report["version"], report["passed"]) == (1, True)
    assert list(report.checks) == NAMES.split()
    assert set(report["checks"][0]) == {"name", "status", "message", "remedy", "hosts"}
    assert [*report["hosts"][0]["torch"]["missing_features"]] == [f.name for f in missing()]
    report.expect("all-reduce", "ok", "2 ranks on 1 host agree, on cpu with gloo")
    report.expect("fork", "ok" if sys.platform == "linux" else "skip", "fork")
    assert "ranks 0-1 on CPU" in report.checks["cpus"]["message"]
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1]
    assert report["hosts"][0]["executable"] == sys.executable
    assert not list(work.folder.iterdir())
    work.assert_nothing_is_left()


def test_settings_that_would_stop_a_launch_are_all_reported_at_once(work, broken_torch):
    work.write("site/sitecustomize.py", "import socket; socket.gethostname = lambda: 'no..name'")
    work.write("bin/mpiexec", "#!/bin/sh\necho Acme launcher 1.0").chmod(0o755)
    (long := work.folder / ("t" * 100)).mkdir()
    env = {
        **broken_torch,
        "GLOO_SOCKET_IFNAME": "^lo",
        "NCCL_SOCKET_IF_NAME": "ib0",
        "TORCHCREW_DEVICE": "tpu",
        "RANK": 1,
        "WORLD_SIZE": 4,
        "MASTER_PORT": 1234,
        "SLURM_JOB_ID": 7,
        "SLURM_JOB_NODELIST": "n[3-1]",
        "TORCHCREW_MPIEXEC": work.folder / "bin/mpiexec",
        "TMPDIR": long,
    }
    limited = ["bash", "-c", 'ulimit -Sn 128; exec "$@"', "-", *TORCHCREW]
    report = doctor(work, "--iface", "eth77", env=env, program=limited)
    report.expect("torch", "fail", "libcudnn.so.9", "--force-reinstall torch")
    report.expect("settings", "fail", 'GLOO_SOCKET_IFNAME="^lo"', "not NCCL's patterns")
    report.expect("settings", "fail", "nothing reads NCCL_SOCKET_IF_NAME", "Did you mean")
    report.expect("settings", "fail", 'TORCHCREW_DEVICE="tpu"', "Correct the variable")
    report.expect("interfaces", "fail", "--iface eth77 is not an interface", "use one of")
    report.expect("rank-variables", "fail", "rank 1 of 4", "unset RANK WORLD_SIZE MASTER_PORT")
    report.expect("scheduler", "fail", "n[3-1]", "unset its SLURM_")
    report.expect("mpi", "fail", "Acme launcher", "TORCHCREW_MPIEXEC")
    report.expect("names", "warn", "no..name, does not resolve", "/etc/hosts")
    report.expect("descriptors", "warn", "only 128 files", "ulimit -n")
    report.expect("temporary-folder", "warn", "too long", "Set TMPDIR")
    assert {"fork", "all-reduce"} <= set(report.named("skip"))
    work.assert_nothing_is_left()


def test_an_environment_with_neither_torch_nor_trackers(work):
    venv.create(work.folder / "bare", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(work.folder / "bare")}))
    for package in (torchcrew, msgspec, psutil):
        (site / package.__name__).symlink_to(Path(package.__file__).parent)
    python = work.folder / "bare/bin/python"
    env = {"WANDB_PROJECT": "x", "PYTHONPATH": None}
    done = work.execute([python, "-m", "torchcrew", "doctor"], env=env)
    assert (done.returncode, done.stderr) == (1, "")
    text = " ".join(done.stdout.split())
    assert f"FAIL torch torch is not installed -> Install it: {python} -m pip install torch" in text
    assert 'but wandb is not installed -> pip install "torchcrew[wandb]"' in text
    assert done.stdout.splitlines()[-1].startswith("1 failure, with ")


def test_a_torch_that_kills_the_interpreter(work):
    work.write("site/torch/__init__.py", "import os; os.kill(os.getpid(), 9)")
    report = doctor(work, env={"PYTHONPATH": "site"})
    report.expect("torch", "fail", "killed by SIGKILL", "reinstall")
    report.expect("working-directory", "ok", str(work.folder))


def test_hosts_that_answer_are_examined_without_those_that_do_not(work, broken_torch, fake_ssh):
    report = doctor(work, "--hosts", "dead1,127.0.0.2,dead2", env={**broken_torch, **fake_ssh})
    report.expect("hosts", "fail", "Connection refused", "that ssh reaches it")
    assert sorted(report.checks["hosts"]["hosts"]) == ["dead1", "dead2"]
    assert [host["name"] for host in report["hosts"]] == ["127.0.0.2"]
    report.expect("working-directory", "ok", "is shared")
    assert not list(work.folder.glob(".torchcrew*"))

    report = doctor(work, "--hosts", "dead1", env={**broken_torch, **fake_ssh})
    report.expect("hosts", "fail", "of this host alone", hosts=["dead1"])
    assert [host["name"] for host in report["hosts"]] == [socket.gethostname()]
    work.assert_nothing_is_left()


@pytest.mark.parametrize("number", [2, 15])
def test_a_signal_leaves_no_marker_and_no_process(work, fake_ssh, number):
    work.write(
        "site/torch/__init__.py", "import os, time; open(os.environ['SEEN'], 'w'); time.sleep(99)"
    )
    env = {**fake_ssh, "PYTHONPATH": "site", "SEEN": work.folder / "importing"}
    started = work.start("doctor", "--hosts", "127.0.0.2", env=env)
    wait_for(env["SEEN"].exists, "the import")
    started.process.send_signal(number)
    assert started.wait() == 128 + number
    assert not list(work.folder.glob(".torchcrew*"))
    work.assert_nothing_is_left()


@pytest.mark.linux
def test_a_small_shm_and_a_read_only_folder(work, broken_torch):
    mounts = 'mount -t tmpfs -o size=64m none /dev/shm && mount -o bind,ro "$PWD" "$PWD"'
    confined = ["unshare", "-rm", "bash", "-c", f'{mounts} && cd "$PWD" && exec "$@"', "-"]
    if not shutil.which("unshare") or work.execute([*confined, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    report = doctor(work, env=broken_torch, program=[*confined, *TORCHCREW])
    report.expect("shared-memory", "warn", "64 MiB free", "--shm-size")
    report.expect("working-directory", "warn", "cannot be written to", "that you can write to")


@pytest.mark.linux
def test_ranks_bound_to_one_cpu_and_a_backend_that_returns_a_wrong_sum(work):
    work.write(
        "site/sitecustomize.py",
        """
        import os, sys

        def corrupt():
            import torch.distributed as dist
            real = dist.all_reduce
            dist.all_reduce = lambda tensor, **more: (real(tensor, **more), tensor.add_(1))[0]

        os.register_at_fork(after_in_child=corrupt)
        """,
    )
    cpu = min(os.sched_getaffinity(0))
    bound = ["taskset", "-c", cpu, *TORCHCREW]
    report = doctor(work, env={"PYTHONPATH": "site", "TORCHCREW_DEVICE": "cpu"}, program=bound)
    report.expect("cpus", "warn", f"ranks 0-1 on CPU {cpu}: 2 ranks share 1 CPU", "taskset")
    report.expect("all-reduce", "fail", "the sum was 4 on cpu, not 3", "other hosts")


@pytest.mark.linux
@pytest.mark.integration
@pytest.mark.parametrize(
    ("site", "status", "message"),
    [
        ("threading.Thread(target=time.sleep, args=(99,), daemon=True).start()", "warn", "thread"),
        (
            "has_torch = lambda: 'libtorch' in open('/proc/self/maps').read()\n"
            "os.register_at_fork(after_in_child=lambda: has_torch() and os._exit(3))",
            "fail",
            "forked ranks failed",
        ),
    ],
)
def test_start_up_code_that_spoils_the_fork(work, site, status, message):
    work.write("site/sitecustomize.py", f"import os, sys, threading, time\n{site}")
    report = doctor(work, env={"PYTHONPATH": "site"})
    report.expect("fork", status, message, "sitecustomize.py")
    report.expect("all-reduce", "ok", "agree")


@pytest.mark.linux
def test_a_private_name_that_torch_lacks_is_listed_with_what_is_lost(work):
    work.write(
        "site/sitecustomize.py",
        """
        import os, sys

        def remove():  # In the host probe alone, since the installed torch itself needs the name.
            if "libtorch" in open("/proc/self/maps").read():
                sys.addaudithook(on_import)

        def on_import(event, arguments):
            if event == "import" and arguments[0] == "torchcrew.checks.host_probe":
                del type(__import__("torch").distributed.distributed_c10d._world).pg_map

        os.register_at_fork(after_in_child=remove)
        """,
    )
    report = doctor(work, env={"PYTHONPATH": "site", "TORCHCREW_DEVICE": "cpu"})
    report.expect("torch", "warn", "no group list, so process groups keep their sockets", "upgrade")
    report.expect("torch", "warn", "lacks torch.distributed.distributed_c10d:_world.pg_map")
    report.expect("all-reduce", "ok", "agree")


def test_an_all_reduce_that_cannot_connect(work):
    report = doctor(work, env={"GLOO_DEVICE_TRANSPORT": "pigeon"})
    report.expect("settings", "warn", 'GLOO_DEVICE_TRANSPORT="pigeon"', "TCP")
    report.expect("all-reduce", "fail", "Root cause: rank", "firewall")


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["doctor", "-n", "1"], "2 or more"),
        (["doctor", "--hostfile", "absent"], "cannot read the host file"),
        (["doctor", "--starter", "pigeon", "--hosts", "a"], "no starter 'pigeon'"),
        (["test", "-n", "3", "--nproc-per-node", "2"], "contradicts"),
        (["test", "train.py"], "unrecognized"),
    ],
)
def test_bad_usage_is_one_line_and_no_finding(work, words, error):
    done = work.run(*words, status=2)
    assert error in done.stderr and done.stderr.count("\n") == 1 and not done.stdout
