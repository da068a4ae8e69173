"""A script written for torchrun, with torchrun's flags and environment."""

import json
import re
import socket

import pytest

from tests.support.commands import BOTH_WAYS, QUICK_EXIT, TORCHRUN, free_port

TRAIN = """
    import json, os, torch, torch.distributed as dist

    def main():
        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(10, 1))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        losses = []
        for _ in range(5):
            loss = model(torch.randn(4, 10)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        prefixes = ("RANK", "WORLD", "LOCAL_", "GROUP", "ROLE", "MASTER", "TORCHEL", "TORCH_NCCL")
        env = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
        with open(f"rank{dist.get_rank()}.json", "w") as file:
            json.dump({"losses": losses, "env": env}, file)
        dist.barrier()
        dist.destroy_process_group()

    main()
"""
ALL_REDUCE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    print(int(total))
"""


def test_losses_and_variables_are_those_under_torchrun(work):
    work.write("train.py", TRAIN)
    flags = ["--nproc_per_node=2", "--master-port", free_port(), "--rdzv-id=j", "--role", "t"]

    def results():
        ranks = [json.loads((work.folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]
        for each in ranks:
            assert each["env"].pop("TORCHELASTIC_ERROR_FILE")
            each["env"].pop("TORCHELASTIC_SIGNALS_TO_HANDLE", None)  # Its agent's own note.
        return ranks

    assert work.execute([*TORCHRUN, *flags, QUICK_EXIT, "train.py"]).returncode == 0
    expected = results()
    for way in ([], ["--no-fork"]):
        done = work.run("launch", *way, *flags, "train.py")
        assert (results(), done.stdout, done.stderr) == (expected, "", "")
    work.assert_nothing_is_left()


def test_pet_variables_are_defaults_that_flags_override(work):
    echo = ["sh", "-c", "echo $WORLD_SIZE $TORCHELASTIC_MAX_RESTARTS"]
    env = {"PET_NPROC_PER_NODE": 3, "PET_MAX_RESTARTS": 2, "PET_STANDALONE": "true"}
    assert work.run("launch", *echo, env=env).stdout == "3 2\n" * 3
    assert work.run("launch", "-n", 1, "--max_restarts=0", *echo, env=env).stdout == "1 0\n"
    refusal = work.run("launch", *echo, env={"PET_NNODES": "two"}, status=2).stderr
    assert "PET_NNODES: 'two'" in refusal


def test_without_accelerators_the_default_is_one_rank_even_in_a_lone_slurm_task(work):
    echo = ["sh", "-c", "echo $RANK $WORLD_SIZE"]
    env = {"TORCHCREW_DEVICE": "cpu", "RANK": 7, "WORLD_SIZE": 8, "LOCAL_RANK": 3}
    assert work.run("launch", *echo, env=env).stdout == "0 1\n"
    shell = {"SLURM_PROCID": 0, "SLURM_NTASKS": 1, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1}
    assert sorted(work.run("launch", "-n2", *echo, env=shell).stdout.split("\n")) == [
        "",
        "0 2",
        "1 2",
    ]


def test_flags_that_only_torchrun_needs_are_named(work):
    flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--monitor-interval=1"]
    done = work.run("launch", *flags, "true")
    assert done.stderr.startswith("torchcrew: --rdzv-backend, --rdzv-endpoint, --monitor-interval:")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--nnodes 1:4 --rdzv-backend etcd", "--rdzv-backend etcd is torchrun's own"),
        ("--rdzv_conf store_type=file", "--rdzv-conf store_type=file is torchrun's own"),
        ("--numa-binding node", "--numa-binding is torchrun's own"),
    ],
)
def test_some_forms_are_handed_to_torchrun_and_one_line_says_so(work, flags, reason):
    work.write("t.py", "")
    done = work.run("launch", "--dry-run", *flags.split(), "t.py")
    assert done.stderr == f"torchcrew: {reason}, so torchrun runs this launch\n"
    passed = re.sub(r" (?!-)", "=", flags.replace("rdzv_", "rdzv-"))
    assert f"-m torch.distributed.run {passed} --no-python" in done.stdout
    assert "no --prefix" in work.run("launch", "--prefix", *flags.split(), "t.py", status=2).stderr


def test_a_launch_that_is_handed_over_really_runs_under_torchrun(work):
    work.write("t.py", "import os, sys; print(os.environ['TORCHELASTIC_RUN_ID'], sys.argv[1:])")
    flags = (
        "--torchrun --nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv-id elastic"
    )
    done = work.run("launch", *flags.split(), "--rdzv-conf=last_call_timeout=1", "t.py", "--r", 16)
    assert done.stdout == "elastic ['--r', '16']\n"


def test_two_launches_at_once_need_no_fixed_port_and_no_name_that_resolves(work):
    work.write("sum.py", ALL_REDUCE)
    work.write(
        "site/sitecustomize.py",
        """
        import socket
        socket.gethostname = socket.getfqdn = lambda name="": "no-such-host.invalid"
        """,
    )
    with socket.socket() as squatter:
        squatter.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        squatter.bind(("127.0.0.1", 29500))
        squatter.listen()
        env = {"PYTHONPATH": work.folder / "site"}
        runs = [work.start("launch", "-n", 2, "--standalone", "sum.py", env=env) for _ in range(2)]
        assert [(run.wait(120), run.out, run.err) for run in runs] == [(0, "2\n2\n", "")] * 2


@BOTH_WAYS
def test_a_script_that_sets_its_own_port_hosts_its_own_store(warm, way):
    own = f"import os; os.environ.update(MASTER_ADDR='localhost', MASTER_PORT='{free_port()}')"
    warm.write("sum.py", f"    {own}{ALL_REDUCE}")
    assert warm.run("run", *way, "sum.py").stdout == "2\n2\n"


@pytest.mark.parametrize("launches", [6, pytest.param(60, marks=pytest.mark.integration)])
def test_returning_from_main_after_destroying_the_group_never_deadlocks(warm, launches):
    warm.write("train.py", TRAIN.replace("dist.barrier()", ""))
    for _ in range(launches):
        assert warm.run("run", "-n", 4, "train.py", timeout=60).stderr == ""


@BOTH_WAYS
def test_a_restart_has_a_new_store_and_a_report_for_each_failed_attempt(warm, way):
    warm.write(
        "r.py",
        """
        import os, time, datetime, torch.distributed as d
        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
        if attempt == "1" and rank == "0":
            time.sleep(1)
        d.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
        d.barrier()
        if attempt == "0" and rank == "1":
            os._exit(9)
        d.barrier()
        print("finished attempt", attempt)
        """,
    )
    done = warm.run("run", *way, "--max-restarts", 1, "--log-dir", "logs", "r.py")
    assert done.stdout == "finished attempt 1\n" * 2
    assert done.stderr.count("Root cause: rank 1") == done.stderr.count("restart 1 of 1") == 1
    assert [path.parent.name for path in warm.folder.glob("logs/*/*/report.json")] == ["attempt_0"]


def test_restarts_run_out(warm):
    done = warm.run("run", "--max-restarts", 2, "python", "-c", "exit(6)", status=6)
    assert done.stderr.count("Root cause") == 3
