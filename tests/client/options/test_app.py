"""What `serve` makes of command lists and AppDefs, and what it refuses before it starts a job."""

import io
import os
import sys
from contextlib import redirect_stderr
from types import SimpleNamespace

import pytest

import torchcrew as tc
from torchcrew.client.options import app

# What torchx's dist.ddp component gives for j="1x2".
DDP = (
    "torchrun --rdzv_backend c10d --rdzv_endpoint localhost:0 --rdzv_id '${app_id}' --nnodes 1 "
    "--nproc_per_node 2 --tee 3 --role '' train.py --lr 0.1"
)


def role(entrypoint="torchrun", args=("train.py",), **more):
    defaults = {"name": "trainer", "env": {}, "num_replicas": 1, "min_replicas": None}
    return SimpleNamespace(entrypoint=entrypoint, args=list(args), **{**defaults, **more})


def app_def(*roles):
    return SimpleNamespace(name="app", roles=list(roles))


def read(given):
    with redirect_stderr(io.StringIO()) as said:
        found = app.read_app(given, "JOB", "/project")
    return found, found.options, list(found.options.command), said.getvalue().splitlines()


@pytest.mark.parametrize(
    "start",
    [
        ["torchrun", "--nproc-per-node=4", "--standalone"],
        ["/env/bin/torchrun", "--nproc_per_node", 4],
        ["python3", "-m", "torch.distributed.run", "--nproc-per-node", "4"],
        ["torchcrew", "launch", "--nproc-per-node", "4"],
    ],
)
def test_a_command_list_gives_up_its_options_and_keeps_the_scripts(start):
    _, options, command, said = read([*start, "train.py", "--nnodes", "3"])
    assert (options.nproc_per_node, options.nnodes) == (4, None)
    assert (command, said) == (["train.py", "--nnodes", "3"], [])


def test_rendezvous_flags_are_dropped_and_named():
    flags = ["--rdzv_endpoint=$HEAD:29500", "--node_rank=$SLURM_NODEID", "--master_port=$PORT"]
    found, _, _, said = read(["torchrun", *flags, "train.py"])
    assert found.options.argv() == ["train.py"]
    assert said[0].startswith("torchcrew: --rdzv-endpoint, --node-rank, --master-port: not needed")


def test_an_appdef_gives_its_replicas_retries_resources_and_environment():
    trainer = role(
        args=["--nproc-per-node=8", "${img_root}/train.py", "--id=${app_id}", "$HOME"],
        num_replicas=2,
        max_retries=3,
        env={"OUT": "runs/${app_id}"},
        resource=SimpleNamespace(cpu=16, gpu=8, memMB=-1),
    )
    found, options, command, _ = read(app_def(trainer))
    assert (options.nnodes, options.nproc_per_node, options.max_restarts) == ("2", 8, 3)
    assert command == ["/project/train.py", "--id=JOB", "$HOME"]
    assert (found.env, found.cpus, found.gpus, found.memory_mb) == (
        {"OUT": "runs/JOB"},
        16,
        8,
        None,
    )


def test_an_entrypoint_that_is_not_run_is_named():
    _, _, command, said = read(app_def(role("prepare.sh", ["torchrun", "train.py"])))
    assert command == ["train.py"]
    assert "the entrypoint prepare.sh is not run" in said[0]


def test_an_appdef_of_torchxs_ddp_component_is_served_and_run(work):
    work.write("train.py", "import os, sys\nprint(os.environ['COLOUR'], *sys.argv)")
    given = app_def(role("bash", ["-c", DDP], env={"COLOUR": "red"}))
    source = (
        "from types import SimpleNamespace as namespace\nimport torchcrew as tc\n"
        f"with tc.serve({given!r}, scheduler='local_cwd') as job: job.run_spmd()"
    )
    done = work.execute([sys.executable, "-c", source], {"TMPDIR": work.folder})
    lines = [f"[{rank}]:red train.py --lr 0.1" for rank in (0, 1)]
    assert sorted(done.stdout.splitlines()) == lines, done.stderr
    work.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (app_def(role(), role(name="reader")), {}, r"2 roles \(trainer, reader\)"),
        (app_def(), {}, "0 roles"),
        (app_def(role(min_replicas=1, num_replicas=2)), {}, "the local scheduler has one host"),
        (app_def(role(args=["--nnodes=3", "train.py"], num_replicas=2)), {}, "contradicts"),
        (app_def(role(args=["--role=${replica_id}", "t.py"], num_replicas=2)), {}, "hosts share"),
        (app_def(role(num_replicas=2)), {}, "the local scheduler has one host"),
        ("torchrun train.py", {}, "must be a list of words"),
        (None, {}, "must be a list of words"),
        (["torchrun", "--numa-binding=node", "train.py"], {}, "which a served job cannot do"),
        (["--direct", "train.py"], {}, "drop --direct"),
        (["torchrun", "--nproc-per-node=0", "train.py"], {}, "must be at least 1"),
        (["torchrun", "--fast", "train.py"], {}, "--fast"),
        (["torchrun", "trian.py"], {}, "there is no script trian.py"),
        (["train.py"], {"scheduler": "kubernetes"}, "there is no scheduler 'kubernetes'"),
        (["train.py"], {"scheduler_cfg": {"partition": "gpu"}}, "no option 'partition'"),
        (["train.py"], {"idle_timeout": -1}, "idle_timeout=-1 must be a number above 0"),
        (["train.py"], {"preload": ["not a name"]}, "must name packages"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(
    tmp_path, monkeypatch, given, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    with pytest.raises(tc.TorchcrewError, match=message):
        tc.serve(given, **options)
    assert os.listdir() == ["train.py"]


def test_a_runs_own_options_and_command_replace_the_jobs():
    stored = ["--nproc-per-node=4", "--prefix", "--preload=scipy", "-m", "kit.train"]
    options = app.run_options(stored, app.read_command(["--stall-after=5"]))
    assert (options.nproc_per_node, options.module, options.stall_after) == (4, True, 5)
    assert options.command == ("kit.train",)
    options = app.run_options(stored, app.read_command(["-n", "2", "--preload=sympy", "other.py"]))
    assert (options.n, options.nproc_per_node, options.module) == (2, None, None)
    assert (options.prefix, options.preload) == (True, ("scipy", "sympy"))
    assert options.command == ("other.py",)
